"""A resume uses the saved config and code. What is changed on purpose is used and recorded, or refused."""

import math
import subprocess
import sys
from pathlib import Path

import jobs
import pytest
import torch
from helpers import assert_same, assert_same_run, curves, plain_environment, reach
from jobs import config, plant

import expkit as ek
from expkit.control.lifecycle.launch_warnings import outdated_function
from expkit.store.code import CodeSnapshot
from expkit.store.run_folder import RunFolder


def halted_at(step, cfg, fn=jobs.flat, nproc=2):
    plant(step + 1, "raise")
    with pytest.raises(ek.RunFailed, match="planted"):
        (run := ek.launch(cfg, fn, nproc=nproc)).wait()
    assert run.last.step == step
    return run


TRAINING = """
from pathlib import Path
VALUE = {value}
def train(job):
    from parts.late import LATE
    beside = float((Path(__file__).parent / "number.dat").read_text())
    for _ in job.batches(range(8), batch_size=2, steps=job.cfg.steps):
        job.log(value=VALUE, late=LATE, beside=beside, lr=job.cfg.lr)
"""


def write_project(value):
    Path("parts").mkdir(exist_ok=True)
    Path("parts/late.py").write_text(f"LATE = {value}")
    Path("training.py").write_text(TRAINING.format(value=value))
    Path("number.dat").write_text(str(value))
    Path("c.yaml").write_text(f"steps: 1\nlr: {value}\nrun: {{entry: 'training.py:train'}}")


def test_saved_code_and_config_unless_asked():
    write_project(1)
    (run := ek.launch("c.yaml", nproc=2)).wait()
    write_project(2)
    run.resume("steps=2").wait()
    run.resume("steps=3", code="current").wait()
    Path("parts/late.py").unlink()
    run.resume("steps=4").wait()
    expected = {"value": [1, 1, 2, 2], "late": [1, 1, 2, 2], "beside": [1, 2, 2, 2], "lr": [1, 1, 1, 1]}
    assert curves(run).to_dict("list") == expected
    assert [(e.step, e.key, e.old, e.new) for e in run.edits] == [(n, "steps", n - 1, n) for n in (2, 3, 4)]
    assert run.config.steps == ek.load_config(run.dir / "config.yaml").steps == 4


def test_project_moved_with_its_runs(project, monkeypatch):
    (old := project / "old").mkdir()
    (old / "settings.ini").touch()
    monkeypatch.chdir(old)
    write_project(1)
    (run := ek.launch("c.yaml")).wait()
    monkeypatch.chdir(project)
    moved = ek.open_run(old.rename(project / "new") / "runs" / run.name)
    moved.resume("steps=2").wait()
    assert list(moved.metrics()["beside"]) == [1, 1]


def test_new_rate_scales_the_schedule_and_keeps_the_moments():
    run = halted_at(8, config())
    before = run.last.load()["opt"]["state"]
    run.resume("lr=0.001", "momentum=1.0").wait()
    for step in (8, 9, 15):
        base = 0.01 if step <= 8 else 0.001
        assert run.metrics()["lr"][step] == pytest.approx(base * (1 + math.cos(math.pi * (step - 1) / 20)) / 2)
    after = run.checkpoints[8].load()
    assert after["opt"]["param_groups"][0]["momentum"] == 1.0
    # With a momentum of one, the buffer is the old one plus a gradient, and the last bias's gradient sums to zero.
    last = max(before)
    assert not torch.equal(after["opt"]["state"][last]["momentum_buffer"], before[last]["momentum_buffer"])
    fresh = after["opt"]["state"][0]["momentum_buffer"] - before[0]["momentum_buffer"]
    assert fresh.norm() < after["opt"]["state"][0]["momentum_buffer"].norm()


def test_rate_change_with_a_scheduler_made_after_tracking():
    run = halted_at(7, config(), jobs.by_epochs)
    run.resume("lr=0.1").wait()
    assert list(run.metrics()["lr"][[7, 8, 11, 16]]) == pytest.approx([0.007, 0.07, 0.049, 0.0343])


def test_longer_cosine_does_not_climb_back():
    (run := ek.launch(config("steps=10"), jobs.flat)).wait()
    run.resume("steps=20").wait()
    expected = [0.01 * (1 + math.cos(math.pi * done / 20)) / 2 for done in range(10, 20)]
    assert list(run.metrics()["lr"].loc[11:]) == pytest.approx(expected)


def test_changed_setting_survives_a_later_crash():
    run, reference = halted_at(4, config()), halted_at(4, config())
    reference.resume("lr=0.05").wait()
    plant(9, "raise")
    with pytest.raises(ek.RunFailed):
        run.resume("lr=0.05").wait()
    run.resume().wait()
    assert_same_run(run, reference)


def files_of(run):
    skip = ("logs", "status.json", "commands")
    return {
        p: p.read_bytes() for p in run.dir.rglob("*") if p.is_file() and p.relative_to(run.dir).parts[0] not in skip
    }


@pytest.mark.parametrize(
    ("override", "named"),
    [("width=32", r"`model.0.weight` was saved with shape \[16, 6\]"), ("batch=13", "Use 12 or 14"), ("lrr=1", "`lr`")],
)
def test_misfit_is_refused_and_changes_nothing(override, named):
    run = halted_at(10, config("run.checkpoint.every=5"))
    files = files_of(run)
    with pytest.raises((ek.RunError, ek.ConfigError), match=named):
        run.resume(override)
    assert (run.status, run.step, run.edits, files_of(run)) == ("failed", 10, [], files)
    assert run.resume().wait() == 20


def test_finished_run_needs_more_steps():
    (run := ek.launch(config("steps=3"), jobs.flat)).wait()
    for overrides in ((), ("lr=0.5",), ("steps=2",)):
        with pytest.raises(ek.RunError, match=r"give it more steps\."):
            run.resume(*overrides)
    assert run.wait() == 3 and run.config.lr == 0.01
    assert run.notes == ["A resume was refused: The run would end at step 3. To go on, give it more steps."]
    assert "Traceback" not in run.logs()


def test_function_of_the_launching_script_changes_through_the_entry_alone():
    script = """import expkit as ek
def train(job):
    for _ in job.batches(range(8), batch_size=2, steps=job.cfg.steps):
        job.log(version={})
if __name__ == "__main__":
    ek.launch(dict(steps=1), train, dir="r").wait()
"""
    Path("mine.py").write_text(script.format(1))
    subprocess.run([sys.executable, "mine.py"], env=plain_environment(), check=True)
    Path("mine.py").write_text(f"# a remark\n{script.format(1)}")
    assert not list(outdated_function(CodeSnapshot(RunFolder("r"), 0)))
    Path("mine.py").write_text(script.format(2))
    with pytest.warns(UserWarning, match=r"`run.entry=mine.py:train`"):
        (run := ek.open_run("r")).resume("steps=2", code="current").wait()
    run.resume("steps=3", "run.entry=mine.py:train").wait()
    assert list(run.metrics()["version"]) == [1, 1, 2]


def test_new_function():
    run = halted_at(4, config())
    state = run.last.load()["model"]

    def wrapped(job):
        return jobs.flat(job) * 2

    assert run.resume(fn=wrapped).wait() == 40
    assert_same(run.checkpoints[3].load()["model"], state)


def test_only_one_of_two_resumes_wins():
    reach(run := ek.launch({}, jobs.endless), 1)
    with pytest.raises(ek.RunError, match="already running"):
        run.resume()
    run.stop()
    script = f"import expkit as ek; run = ek.open_run({str(run.dir)!r}); print(flush=True); input(); run.resume()"
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    rivals = [subprocess.Popen([sys.executable, "-c", script], env=plain_environment(), **options) for _ in range(2)]
    for rival in rivals:
        rival.stdout.readline()
    for rival in rivals:
        print(file=rival.stdin, flush=True)
    errors = sorted(rival.communicate()[1] for rival in rivals)
    assert errors[0] == "" and "already running" in errors[1]
    reach(run, run.last.step + 1)


def untracked(job):
    model = job.wrap(torch.nn.Linear(1, 1))
    opt = torch.optim.Adam(model.parameters())
    for x in job.batches(torch.ones(4, 1), batch_size=2, steps=job.cfg.steps):
        model(x).sum().backward()
        opt.step()


def loopless(job):
    job.log(x=1)


@pytest.mark.parametrize(
    ("fn", "why"), [(untracked, "Adam optimizer stepped untracked"), (loopless, "no training loop")]
)
def test_what_cannot_be_restored_is_refused(fn, why):
    (run := ek.launch({"steps": 2}, fn)).wait()
    with pytest.raises(ek.RunError, match=why):
        run.resume("steps=4")


def test_optimizer_inside_a_tracked_object_counts():
    class Trainer:
        def __init__(self, model):
            self.opt = torch.optim.Adam(model.parameters())
            self.state_dict, self.load_state_dict = self.opt.state_dict, self.opt.load_state_dict

    def train(job):
        model = job.wrap(torch.nn.Linear(1, 1))
        job.track(trainer=(trainer := Trainer(model)))
        for x in job.batches(torch.ones(4, 1), batch_size=2, steps=job.cfg.steps):
            model(x).sum().backward()
            trainer.opt.step()

    (run := ek.launch({"steps": 2}, train)).wait()
    run.resume("steps=4").wait()
    assert run.last.load()["trainer"]["state"][0]["step"] == 4


def test_edited_module_that_git_ignores_is_named():
    write_project(1)
    Path(".gitignore").write_text("parts/")
    (run := ek.launch("c.yaml")).wait()
    assert run.notes == []
    write_project(22)
    run.resume("steps=2").wait()
    assert "late.py" in run.notes[0]


def test_optimizer_step_before_the_loop_does_not_block_a_resume():
    def train(job):
        torch.optim.SGD([torch.nn.Parameter(torch.ones(1))]).step()
        return jobs.flat(job)

    assert halted_at(3, config(), train, nproc=3).resume().wait() == 20
