"""Forks and reproductions, on two ranks."""

import json
import shutil
from pathlib import Path

import jobs
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same, assert_same_run, cli, curves, reach, status_of, until
from jobs import FIT, after, config, plant

import expkit as ek
from expkit.control.table import format_progress
from expkit.store.media import list_media
from expkit.store.run_folder import RunFolder


def finished(cfg, fn, nproc=2):
    (run := ek.launch(cfg, fn, nproc=nproc)).wait()
    return run


def forked(run, *overrides, **options):
    (other := run.fork(*overrides, **options)).wait()
    return other


@pytest.mark.parametrize(
    ("cfg", "fn", "steps"),
    [
        (config("workers=1"), jobs.flat, [0, 3, 8, 11, 20]),
        (config(), jobs.by_epochs, [5, 10, 12]),
        (FIT, jobs.fitted, [3, 10]),
    ],
    ids=["flat", "epochs", "fit"],
)
def test_fork_with_no_change_retraces_its_parent(cfg, fn, steps):
    parent = finished(ek.load_config(cfg, overrides=["run.checkpoint.every=8", "run.checkpoint.keep_best=0"]), fn)
    for step in steps:
        other = forked(parent, step=step)
        assert_same_run(other, parent)
        assert (other.parent, other.approximate, other.edits) == ((parent.name, step), None, [])


def test_fork_has_the_edits_up_to_its_step_and_none_after():
    requests = {4: "lr=0.5", 7: "batch=6", 12: "lr=0.3"}
    for step in requests:
        plant(step, "await")
    parent = ek.launch(config("run.checkpoint.every=null"), jobs.steered, nproc=2)
    for step, override in requests.items():
        after(step, lambda override=override: parent.set(override))
    parent.wait()
    shutil.rmtree(parent.checkpoints[0].path)
    other = forked(parent, "momentum=0.1", step=10)
    assert "replays 10 steps from the start" in other.logs() and not other.notes and other.approximate is None
    assert [(e.step, e.key) for e in other.edits] == [(5, "lr"), (8, "batch"), (11, "momentum")]
    pd.testing.assert_frame_equal(curves(other).loc[:11], curves(parent).loc[:11], check_exact=True)

    planned = [{"step": 5, "set": ["lr=0.5"]}, {"step": 8, "set": ["batch=6"]}, {"step": 11, "set": ["momentum=0.1"]}]
    assert_same_run(other, finished(ek.load_config(config(), {"run": {"edits": planned}}), jobs.steered))


def test_fork_outlives_its_parent_and_can_be_forked():
    def train(job):
        job.log_text("word", "before")
        return jobs.flat(job)

    parent = finished(config("run.checkpoint.every=5", "val_every=2"), train)
    history, (other, reference) = curves(parent), (parent.fork("lr=0.1", step=12) for _ in range(2))
    parent.delete()
    other.wait(), reference.wait()
    assert_same_run(forked(other, step=14), reference)
    assert (
        curves(other).loc[:12].equals(history.loc[:12])
        and other.best.metrics["val/loss"] == curves(other)["val/loss"].min()
    )
    assert [item.path.read_text() for item in list_media(RunFolder(other.dir))] == ["before"]
    assert forked(other, step=3).config.lr == 0.01 and other.reproduce().identical


def counting(add):
    def train(job):
        job.track(state=(state := {"total": 0}))
        for _ in job.batches(range(8), batch_size=2, steps=job.cfg.steps):
            state["total"] += add
            job.log(state)

    return train


def test_replay_uses_the_code_of_each_step():
    run = finished({"steps": 2}, counting(1))
    run.resume("steps=4", fn=counting(10)).wait()
    for checkpoint in run.checkpoints:
        shutil.rmtree(checkpoint.path)
    other = forked(run, "steps=5", step=3, fn=counting(100))
    assert list(other.metrics()["total"]) == [1, 2, 12, 112, 212] and other.reproduce().identical
    assert list(forked(run, step=1).metrics()["total"]) == [1, 2]
    assert ek.compare(run, other).config_diff() == {run.name: {"steps": 4}, other.name: {"steps": 5}}


def test_fork_of_a_live_run_shows_its_replay_and_survives_a_crash_in_it():
    plant(15, "await")
    parent = ek.launch(config("run.checkpoint.every=null"), jobs.flat, nproc=2)
    after(15, parent.pause)
    hold = plant(4, "hold")
    plant(6, "SIGKILL")
    other = parent.fork("lr=0.1", step=9)
    until(lambda: "replaying, step 3 of 9" in format_progress(status_of(other)))
    hold.unlink()
    with pytest.raises(ek.RunFailed):
        other.wait()
    other.resume().wait()
    assert_same_run(other, forked(parent, "lr=0.1", step=9))
    assert forked(parent).parent == (parent.name, 15) and parent.status == "paused"


@pytest.mark.parametrize("step", [3, 10, 12])
def test_misfit_is_refused_before_any_replay(step):
    parent = finished(config("run.checkpoint.every=10"), jobs.flat)
    with pytest.raises(ek.RunError, match="was saved with shape"):
        parent.fork("width=32", step=step)
    assert [path.name for path in Path("runs").glob("[!.]*")] == [parent.name]


def test_steps_that_cannot_be_forked():
    parent = finished(config("accumulate=4"), jobs.flat)
    for options, why in [
        ({"step": 21}, "0 to 20"),
        ({"step": -1}, "0 to 20"),
        ({"step": 6}, "4 or 8"),
        ({}, "more steps"),
    ]:
        with pytest.raises(ek.RunError, match=why):
            parent.fork("lr=0.1", **options)
    with pytest.raises(ek.RunError, match="already holds a run"):
        parent.fork(step=4, dir=parent.dir)
    assert ek.runs() == [parent] and forked(parent, "width=8", step=0).last.load()["model"]["0.bias"].shape == (8,)


def wild(job):
    for _ in job.batches(range(8), batch_size=2, steps=10):
        job.log(loss=np.random.default_rng().random() if job.step > 3 else 1.0)


def test_inexact_replay_is_marked():
    parent = finished({}, wild)
    assert forked(parent, step=3).approximate is None
    assert "at step 4" in forked(parent, step=5).approximate
    assert ek.runs().rows()[-1]["parent"].endswith("@5 (approximate)")


def test_old_checkpoints_are_thinned_unless_keep_is_given():
    cfg = ek.load_config({"steps": 60, "run": {"checkpoint": {"every": 1}}})
    steps = [c.step for c in finished(cfg, counting(1), nproc=1).checkpoints]
    assert len(steps) == 8 and steps[-3:] == [58, 59, 60] and max(np.diff([0, *steps])) <= 16
    cfg.run.checkpoint.keep = 2
    assert [c.step for c in finished(cfg, counting(1), nproc=1).checkpoints] == [59, 60]


def test_reproduce_uses_the_snapshot_and_leaves_nothing():
    Path("work.py").write_text("import jobs\ndef train(job): return jobs.flat(job)")
    run = finished(config("run.entry=work.py:train", "run.checkpoint.every=7", "steps=10"), None)
    run.resume("steps=14", "run.nproc=3").wait()
    Path("work.py").write_text("raise SystemExit")
    printed = cli("reproduce", run.name).stdout
    assert printed.startswith(
        "Identical: 14 steps, 42 logged values, and the weights of 3 checkpoints"
    ) and ek.runs() == [run]


def test_reproduce_names_the_first_difference_and_the_environment():
    run = finished({}, wild)
    stored = json.loads((path := run.dir / "environment.json").read_text())
    path.write_text(json.dumps({**stored, "packages": {**stored["packages"], "numpy": "0.1"}}))
    done = cli("reproduce", run.name, check=False)
    assert done.returncode == 1 and "Differs at step 4: `loss` was" in done.stdout
    assert f"packages.numpy: 0.1 then, {np.__version__} now" in done.stdout and len(ek.runs()) == 2


def test_reproduce_compares_weights_and_stops_where_the_run_did():
    def silent(job):
        model = job.wrap(jobs.network(4))
        for _ in job.batches(range(8), batch_size=2, steps=10**9):
            model[0].bias.data += float(Path("shift").read_text())

    Path("shift").write_text("1")
    reach(run := ek.launch({}, silent), 5)
    run.stop()
    kept = run.reproduce(keep=True)
    assert kept.identical and (kept.run.status, kept.run.step) == ("stopped", run.step)
    assert_same(kept.run.last.load(), run.last.load())
    Path("shift").write_text("2")
    assert (result := run.reproduce()).step == run.step and "`model.0.bias`" in result.finding


def test_load_into_warns_if_the_source_has_changed(recwarn):
    source = "import torch\nclass Net(torch.nn.Linear):\n    def forward(self, x): return x{}\n"
    Path("net.py").write_text(source.format(""))

    def train(job):
        job.wrap(__import__("net").Net(1, 1))
        list(job.batches(range(2), batch_size=2))

    last = finished({}, train).last
    for change in ("  # a remark", " + 1"):
        exec(source.format(change), scope := {"__name__": "cell"})
        last.load_into(scope["Net"](1, 1))
    assert [str(w.message)[:30] for w in recwarn] == ["The source of Net has changed "]
