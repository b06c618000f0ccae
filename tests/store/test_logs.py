"""What the user's code says reaches the run's log and curves."""

import contextlib
import logging
from pathlib import Path

import jobs
import numpy as np
import pytest
import torch
from helpers import cli, curves, reach

import expkit as ek


def test_callers_logging_levels_hold_also_after_a_resume(caplog):
    def train(job):
        for step in job.steps(job.cfg.steps):
            for name in ("mine", "mine.details", "noisy"):
                logging.getLogger(name).debug("debug of %s in %d", name, step)
                logging.getLogger(name).info("info of %s in %d", name, step)

    with contextlib.ExitStack() as levels:
        for name, level in {None: "INFO", "mine.details": "DEBUG", "noisy": "ERROR"}.items():
            levels.enter_context(caplog.at_level(level, name))
        (run := ek.launch({"steps": 1}, train)).wait()
    run.resume("steps=2").wait()
    lines = [line.split(" rank0 ")[1] for line in run.logs(0).splitlines() if " of " in line]
    kept = ["INFO info of mine", "DEBUG debug of mine.details", "INFO info of mine.details"]
    assert lines == [f"{line} in {step}" for step in (1, 2) for line in kept]


def test_function_can_still_configure_logging_itself():
    def train(job):
        logging.basicConfig(level=logging.DEBUG, filename="own.log", format="own %(message)s")
        logging.getLogger("mine").debug("line")

    ek.launch({}, train).wait()
    assert Path("own.log").read_text() == "own line\n"


@pytest.mark.parametrize("leave", [True, False])
def test_nested_progress_bars_take_a_line_or_so(leave):
    def train(job):
        from tqdm.auto import tqdm

        for epoch in tqdm(range(3), desc="epochs", mininterval=0):
            for _ in tqdm(range(2), desc="folds", leave=leave, mininterval=0):
                for _ in tqdm(range(200), desc="batches", leave=False, mininterval=0, colour="green"):
                    pass
            tqdm.write(f"epoch {epoch} done")
        for percent in range(100):
            print("\b" * 4 + f"{percent:3d}%", end="", flush=True)

    (run := ek.launch({}, train)).wait()
    log = run.logs(0)
    assert len(log.splitlines()) <= (12 if leave else 6) and "WARNING" not in log and not set("\x1b\r\b") & set(log), (
        log
    )
    assert "epochs: 100%" in log and "epoch 2 done" in log and "INFO  99%" in log


def test_validate_takes_what_log_takes():
    values = {"tensor": torch.ones(1, 1), "numpy": np.float32(2), "array": np.array([3]), "bool": np.True_}

    def train(job):
        job.on_validate(lambda: values | {"text": "4", "many": torch.ones(2)})
        for _ in job.steps(None):
            pass

    reach(run := ek.launch({}, train), 1)
    assert run.validate() == {"tensor": 1, "numpy": 2, "array": 3, "bool": 1}


def with_writer(job):
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter("events")  # and never closed
    for step in job.steps(6) if job.cfg.loop else range(1, 7):
        jobs.fault(job)
        writer.add_scalar("loss", step / 2, step)
        writer.add_scalar("both", 0.1, step)
        writer.add_scalars("heads", {"a": step, "b": -step}, step)
        if job.cfg.loop:
            job.log(both=0.1)


@pytest.mark.parametrize("loop", [True, False])
def test_tensorboard_writer_in_the_function_gives_curves(loop):
    jobs.plant(5, "raise")
    (run := ek.launch({"loop": loop, "run": {"max_restarts": 1, "checkpoint": {"every": 3}}}, with_writer)).wait()
    both = 0.1 if loop else float(np.float32(0.1))
    expected = {s: {"both": both, "heads_a/heads": s, "heads_b/heads": -s, "loss": s / 2} for s in range(1, 7)}
    assert curves(run).to_dict("index") == expected


def test_plain_script_has_no_rank():
    Path("single.py").write_text("import os\nprint([name for name in os.environ if 'RANK' in name or 'WORLD' in name])")
    assert "INFO []" in cli("exec", "--plain", "single.py").stdout + ek.runs()[0].logs()
    with pytest.raises(ek.RunError, match="one process"):
        ek.exec("single.py", plain=True, nproc=2)
