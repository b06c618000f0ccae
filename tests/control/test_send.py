"""`run.send` takes any typed command to the ranks."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import pytest

import expkit as ek
from expkit.job.commands.base import Command
from expkit.job.commands.builtin import Pause, Resume, Save, Validate


@dataclass(frozen=True, kw_only=True)
class Dance(Command):
    """No run knows it, and its fields are named like the arguments of the functions on its way."""

    action = "dance"
    folder: str
    timeout: float


def test_send_returns_the_reply_and_raises_a_refusal():
    def train(job):
        job.on_validate(lambda: {"answer": 42})
        for _ in job.steps(10**9):
            pass

    run = ek.launch({"run": {"devices": "cpu"}}, train)
    try:
        assert list(run.send(Validate(), timeout=120)["results"].values()) == [42]
        assert "ticket" not in run.send(Pause(), timeout=60)
        assert run.send(Save(), timeout=60)["step"] == run.last.step
        with pytest.raises(ek.RunError, match=r"Cannot send `dance` to .* does not understand the command 'dance'"):
            run.send(Dance(folder="a", timeout=1), timeout=60)
        for wrong in (Resume, "resume", {"action": "resume"}):
            with pytest.raises(TypeError, match="an instance of a command"):
                run.send(wrong)
        run.send(Resume(), timeout=60)
    finally:
        run.stop()
    with pytest.raises(ek.RunError, match="it is stopped"):
        run.send(Save())


def test_no_result_of_a_command_costs_the_run():
    awkward = {"step": -1, "folder": 1, "request_id": 2, "commands": 3, "self": 4}
    awkward |= {"counter": Counter(a=1), "lists": defaultdict(list, a=[1])}

    def train(job):
        results = iter([awkward, {"weights": object()}, None, {}])
        Validate.execute = lambda self, target: next(results)
        for _ in job.steps(10**9):
            pass

    run = ek.launch({"run": {"devices": "cpu"}}, train)
    assert run.send(Validate(), timeout=120) == awkward
    for problem in ("object is not JSON serializable", "not NoneType"):
        with pytest.raises(ek.RunError, match=problem):
            run.send(Validate(), timeout=60)
    assert list(run.send(Validate(), timeout=60)) == ["step"]
    run.stop()
    assert run.status == "stopped"
