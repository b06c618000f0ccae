"""Queues, sweeps, the table of runs, and freeing the disk."""

import json
import os
import signal
import time
from pathlib import Path

import jobs
import pytest
from helpers import assert_same_run, cli, is_alive, reach, status_of, until
from jobs import config

import expkit as ek
from expkit.launcher.devices.placement import count_cores
from expkit.store.run_folder import RunFolder
from expkit.store.status import read_status

ALL_CORES = {"run": {"share": False, "threads": count_cores(), "devices": "cpu"}}


def gated(job):
    """Runs until `go` or `go-X` is there, and touches no tensor, so it uses none of its threads."""
    for _ in job.batches(range(4), batch_size=1, steps=10**9):
        time.sleep(0.002)
        if Path("go").exists() or Path(f"go-{job.cfg.get('x')}").exists():
            job.finish()
    return 1 / job.cfg.get("x", 1)


def test_launch_queues_behind_the_holder_in_order():
    reach(holder := ek.launch(ALL_CORES, gated, overrides=["+x=1"]), 1)
    first, stopped, last = (ek.launch(ALL_CORES, gated, overrides=[f"+x={x}"]) for x in (2, 3, 4))
    assert first.status == "queued" and f"{holder.dir} holds core 0" in repr(first)
    with pytest.raises(ek.RunError, match="queued"):
        first.set("x=5")
    reach(sharing := ek.launch(ALL_CORES, gated, overrides=["run.share=true"]), 1)
    until(lambda: all("Queued" in run.logs() for run in (first, stopped, last)))
    stopped.stop(), sharing.stop(), holder.pause()
    assert (first.status, stopped.status) == ("queued", "stopped")
    os.kill(status_of(holder).pid, signal.SIGKILL)
    until(lambda: first.step > 0)
    until(lambda: str(first.dir) in repr(last))
    assert last.status == "queued" and holder.resume().status == "queued"
    Path("go").touch()
    assert [run.wait() for run in (first, last, holder)] == [0.5, 0.25, 1]


def test_sweep_runs_every_point_with_its_code_and_outlives_a_failure():
    Path("work.py").write_text("def train(job):\n    return [job.cfg.a // job.cfg.b, job.world_size]")
    cfg = {"a": 0, "b": 1, "run": {"entry": "work.py:train"}}
    sweep = ek.sweep(cfg, grid={"a": [6, 12], "b": "0,3"}, nproc=2)
    Path("work.py").write_text("raise SystemExit")
    runs = sweep.wait()
    assert sweep.status == "finished" and [run.status for run in runs] == ["failed", "finished"] * 2
    assert [run.wait() for run in runs.where("b=3")] == [[2, 2], [4, 2]] and ek.runs() == runs
    assert list(runs.frame().columns[-2:]) == ["a", "b"] and ek.open_run(runs[1].name) == runs[1]
    until(lambda: read_status(RunFolder(sweep.dir)).state == "finished")
    cli("rm", sweep.name)
    assert not sweep.dir.exists()


def test_sweep_is_stopped_killed_and_resumed():
    sweep = ek.sweep({"x": 1}, gated, grid={"x": [1, 2, 4, 8]}, parallel=1)
    one, two, four, eight = sweep.runs
    until(lambda: one.step > 0)
    two.stop()
    assert [run.status for run in sweep.runs] == ["running", "stopped", "queued", "queued"]
    Path("go-1").touch()
    until(lambda: four.step > 0)
    assert "1 finished, 3 stopped" in cli("stop", sweep.name).stdout and sweep.status == "stopped"
    until(lambda: read_status(RunFolder(sweep.dir)).state == "finished")
    step = four.step

    sweep.resume()
    until(lambda: two.step > 0)
    os.kill(pid := until(lambda: read_status(RunFolder(sweep.dir)).pid), signal.SIGKILL)
    until(lambda: not is_alive(pid) and eight.status == "lost")
    Path("go").touch()
    assert [run.wait() for run in sweep.resume().wait()] == [1, 0.5, 0.25, 0.125]
    assert f"Starting at step {step + 1}" in four.logs()


def test_sweep_fills_the_cores_and_no_more():
    cores = len(os.sched_getaffinity(0))
    sweep = ek.sweep({"x": 1, "run": {"threads": -(-cores // 2)}}, gated, grid={"x": [1, 2, 3, 4]})
    fitting = cores // -(-cores // 2)
    until(lambda: "holds core" in repr(sweep.runs[fitting]) and all(run.step for run in sweep.runs[:fitting]))
    assert [run.status for run in sweep.runs] == ["running"] * fitting + ["queued"] * (4 - fitting)
    sweep.stop()


def test_random_sweep_from_the_command_line():
    Path("work.py").write_text("def train(job): return job.cfg.lr")
    Path("c.yaml").write_text("{lr: 1.0, depth: 1, run: {entry: 'work.py:train'}}")
    out = cli("sweep", "c.yaml", "depth=3", "--random", "lr=log(1e-4,1e-1)", "--trials", "3").stdout
    rates = {run.wait() for run in ek.runs()}
    assert len(rates) == 3 and all(1e-4 <= rate <= 0.1 and str(rate) in out for rate in rates)
    assert {run.config.depth for run in ek.runs()} == {3}


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({}, "what to sweep"),
        ({"grid": {"lrr": [1]}}, "Did you mean `lr`"),
        ({"grid": {"lr": [1, "fast"]}}, "expected a number"),
        ({"grid": {"lr": 0.1}}, "a list of values"),
        ({"random": {"lr": "log(0, 1)"}, "trials": 2}, "above zero"),
        ({"random": {"lr": [1, 2]}}, "trials"),
    ],
)
def test_bad_sweep_starts_nothing(options, why):
    with pytest.raises(ek.ConfigError, match=why):
        ek.sweep({"lr": 0.1}, gated, **options)
    assert not Path("runs").exists()


def test_table_has_what_differs_and_survives_damage():
    first, second, third = (
        ek.launch(config(f"lr={lr}", "val_every=5", "steps=5"), jobs.flat) for lr in (0.1, 0.2, 0.3)
    )
    first.wait(), second.wait(), third.wait()
    (fork := first.fork("steps=6")).wait()
    cli("tag", second.name, "base", "old", "--note", "Line one\n\x1b[31m")
    cli("tag", second.name, "old", "--remove")
    (third.dir / "journal.jsonl").write_text('{"attempt": 0}')
    Path("runs/broken").mkdir()
    Path("runs/broken/run.json").write_text("{")

    table = ek.runs().frame()
    assert list(table.columns[-2:]) == ["lr", "steps"] and "width" not in table
    assert list(table["status"]) == ["finished", "finished", "damaged", "finished", "damaged"]
    assert (
        table["best"][first.name] == first.best.metrics["val/loss"] and table["parent"][fork.name] == f"{first.name}@5"
    )
    on_disk = sum(path.stat().st_size for path in second.dir.rglob("*") if path.is_file())
    assert 0.8 * on_disk < table["size"][second.name] <= on_disk
    assert ek.runs().where("tag=base") == [second] == ek.runs().by("lr", descending=True)[:1]
    (row,) = json.loads(cli("ls", "--json", "--where", "lr>0.15").stdout)
    assert (row["tags"], row["config"], row["note"][:8]) == (["base"], {"lr": 0.2, "steps": 5}, "Line one")
    listed = cli("ls", "--sort", "best").stdout
    assert len(listed.splitlines()) == 6 and "\x1b" not in listed and "run.json is damaged" in listed


def test_prune_and_rm():
    reach(live := ek.launch({}, jobs.endless), 1)
    Path("mine").mkdir()
    Path("mine/thesis.tex").touch()
    (run := ek.launch(config("val_every=4"), jobs.flat, dir="mine")).wait()
    cli("pin", "mine", "3")
    assert "Would delete" in cli("prune", "mine", "--dry-run").stdout and len(run.checkpoints) == 20
    best = run.best.step
    done = cli("prune", live.name, "mine", "--keep", "2", check=False)
    assert done.returncode == 1 and "Stop it first" in done.stderr
    assert [c.step for c in run.checkpoints] == sorted({3, best, 19, 20})
    assert_same_run((other := run.fork(step=7), other.wait())[0], run)

    with pytest.raises(ek.RunError, match="Stop it first"):
        live.delete()
    assert "stays" in cli("rm", "mine").stdout and [c.step for c in run.checkpoints] == [3] and run.last.load()
    run.last.unpin()
    assert run.delete(dry_run=True).size > 0 and run.status == "finished"
    assert run.dir not in (freed := run.delete()).paths and "thesis.tex" in freed.remark
    assert os.listdir("mine") == ["thesis.tex"] and live.status == "running"


def test_retention_spares_a_pinned_checkpoint():
    reach(run := ek.launch({"run": {"checkpoint": {"keep": 1}}}, jobs.endless), 1)
    (pinned := run.save()).pin()
    run.save(), run.stop()
    assert run.checkpoints == [pinned, run.last]


def test_best_comes_first_and_unclear_words_are_refused():
    def score(job):
        for _ in job.batches(range(2), batch_size=1):
            job.log(score=job.cfg.lr)

    cfg = {"lr": 0, "width": 4, "run": {"checkpoint": {"monitor": "score", "mode": "max"}}}
    low, high = (ek.launch(cfg, score, overrides=[f"lr={lr}"]) for lr in (1, 2))
    low.wait(), high.wait()
    assert ek.runs().by("best") == [high, low] and ek.runs().where("width=4") == [low, high]
    for ask in (lambda: ek.runs().by("lrr"), lambda: ek.runs().where("lrr<1")):
        with pytest.raises(ek.RunError, match="Did you mean `lr`"):
            ask()
    assert "Say which" in cli("rm", "score", check=False).stderr and ek.open_run("score") == high
