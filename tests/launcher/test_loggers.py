"""The interface that all loggers share."""

import re
from pathlib import Path

import expkit as ek
from expkit.launcher import loggers
from expkit.launcher.loggers.base import Logger, StepReader


def test_new_logger_takes_one_line_in_the_registry(monkeypatch):
    copied = {}

    class ToyLogger(Logger):
        def finish(self, plan):
            for step, logged in StepReader(self.folder, 0).read(float("inf")):
                copied[step] = logged.scalars["value"]
            self.note("The toy has its copy.")

    def train(job):
        for _ in job.batches(list(range(3)), batch_size=1, epochs=1):
            job.log(value=float(job.step))

    monkeypatch.setattr(loggers, "LOGGERS", [*loggers.LOGGERS, ToyLogger])
    run = ek.launch({}, train, debug=True)  # in this process, where the registry is changed
    assert copied == {1: 1, 2: 2, 3: 3}
    assert "The toy has its copy." in run.notes


def test_only_the_registry_imports_a_logger():
    package = Path(ek.__file__).parent
    imports_logger = re.compile(r"^\s*(from|import) .*loggers(\.| import )(tensorboard|wandb)", re.M)
    outside = [path for path in package.rglob("*.py") if path.parent.name != "loggers"]
    assert [path for path in outside if imports_logger.search(path.read_text())] == []
