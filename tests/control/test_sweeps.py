"""Seeds, successive halving, TPE, and sweeps of forks."""

import json
import math
import os
import signal
from pathlib import Path

import faulty
import numpy as np
import pytest
import torch
from helpers import assert_same_run, cli, is_alive, until
from scipy import stats

import expkit as ek
from expkit.store.run_folder import RunFolder
from expkit.store.status import read_status


def bowl(job):
    """Its loss is least at x = 0.3. Each step that it takes goes into a file."""
    offset = float(torch.randn(())) * job.cfg.get("noise", 0)
    for step in job.steps(job.cfg.get("steps", 18)):
        until(lambda step=step: not Path(f"hold-{job.dir.name[-1]}-{step}").exists())
        with open("steps", "a") as file:
            file.write(f"{job.dir.name} {step}\n")
        assert job.cfg.x != job.cfg.get("fails") or step < 5
        loss = math.nan if job.cfg.x == job.cfg.get("nan") and step > 2 else abs(job.cfg.x - 0.3) + 1 / step + offset
        if step % job.cfg.get("every", 2) == 0:
            job.log({"val/loss": loss + float(torch.randn(())) * job.cfg.get("noise", 0) * job.cfg.x})


def steps_taken():
    taken = Path("steps").read_text().splitlines()
    assert len(taken) == len(set(taken)), "a step was trained twice"
    return len(taken)


def kill_dispatcher(sweep):
    pid = until(lambda: read_status(RunFolder(sweep.dir)).pid)
    os.kill(pid, signal.SIGKILL)
    until(lambda: not is_alive(pid))


def test_seeds_are_summed_up_and_compared_pair_by_pair():
    sweep = ek.sweep(
        {"x": 0, "noise": 0.1, "steps": 2, "run": {"seed": 5}}, bowl, grid={"x": [0.9, 0.3, 0.31]}, seeds=3
    )
    runs = sweep.wait()
    assert [run.config.run.seed for run in runs] == [5, 6, 7] * 3
    best = np.array([run.best.metrics["val/loss"] for run in runs]).reshape(3, 3)
    summary = sweep.summary()
    assert list(summary) == ["x", "n", "mean", "std", "low", "high"] and summary["x"].tolist() == [0.3, 0.31, 0.9]
    interval = stats.ttest_1samp(best[0], 0).confidence_interval()
    assert summary.iloc[2].tolist() == pytest.approx([0.9, 3, best[0].mean(), best[0].std(ddof=1), *interval])

    found = sweep.difference("x=0.9", {"x": 0.3})
    assert (found.low, found.high) == pytest.approx(stats.ttest_rel(best[1], best[0]).confidence_interval())
    assert found.significant and "x=0.3 is better" in str(found) and "3 seeds, paired" in str(found)
    assert str(found) in repr(ek.compare(runs[:3], runs[3:6])) and ek.compare(runs[:6]).difference() == found
    assert json.loads(cli("compare", sweep.name, "x=0.9", "x=0.3", "--json").stdout)["low"] == found.low
    assert json.loads(cli("summary", sweep.name, "--json").stdout) == summary.to_dict("records")
    with pytest.raises(ek.RunError, match="matches 2 settings"):
        sweep.difference("x<0.5", "x=0.9")

    again = ek.sweep({"x": 0.9, "noise": 0.1, "steps": 2}, bowl, seeds=[1, 2, 3])
    itself = ek.compare(runs[:3], again.wait()).difference()
    assert not itself.paired and not itself.significant and "cannot tell them apart" in str(itself)


def test_forks_of_one_parent_are_one_seed():
    parent = ek.launch({"x": 0.5, "noise": 0.1, "steps": 4, "run": {"checkpoint": {"every": 2}}}, bowl)
    parent.wait()
    sweep = parent.sweep(step=2, grid={"x": [0.3, 0.4]}, seeds=2)
    assert len({run.metrics()["val/loss"][4] for run in sweep.wait()}) == 4
    assert sweep.summary()["n"].tolist() == [1, 1] and sweep.summary()["low"].isna().all()
    verdict = str(sweep.difference())
    assert "cannot tell them apart" in verdict and "Forks of one parent count as one" in verdict


def test_asha_trains_no_step_twice_drops_the_broken_and_revives():
    xs = [0.9, 0.3, 0.31, 0.5, 0.35, 0.8, 0.4, 0.7, 0.6]
    sweep = ek.sweep({"x": 0, "fails": 0.3, "nan": 0.31}, bowl, grid={"x": xs}, scheduler="asha")
    runs = dict(zip(xs, sweep.wait(), strict=True))
    assert sweep.status == "finished" and "7 pruned" in repr(sweep)
    assert {x: run.step for x, run in runs.items() if run.step > 2} == {0.3: 4, 0.31: 6, 0.35: 18, 0.4: 6, 0.5: 6}
    decisions = sweep.decisions().groupby("trial")["action"].apply(list)
    assert [decisions[runs[x].name] for x in (0.9, 0.35)] == [["stop"], ["promote", "promote"]]
    assert decisions[runs[0.4].name] == ["stop", "promote", "stop"]  # it got the place of one that broke
    assert [decisions[runs[x].name][-1] for x in (0.3, 0.31)] == ["drop", "drop"]
    assert sweep.runs.by("best")[0] == runs[0.35] and set(sweep.summary()["x"][-2:]) == {0.3, 0.31}
    taken = steps_taken()
    assert sweep.resume().wait() and steps_taken() == taken
    runs[0.9].resume().wait()
    assert (runs[0.9].step, steps_taken(), sweep.status) == (18, taken + 16, "finished")


def test_asha_winner_equals_a_lone_run_and_draws_the_same_points():
    cfg = faulty.fit_config("train.steps=36", "optim.schedule.kind=cosine", "model.norm=true", "run.nproc=2")
    space = {"random": {"optim.lr": "log(1e-3, 1e-1)"}, "trials": 4, "seed": 3}
    sweep = ek.sweep(cfg, **space, scheduler="asha")
    (winner,) = sweep.wait().where("status=finished")
    assert sorted(run.step for run in sweep.runs) == [4, 4, 4, 36] and winner.notes == []
    lone = ek.launch(winner.config)
    lone.wait()
    assert_same_run(winner, lone)
    plain = ek.sweep(cfg, **space, parallel=1)
    plain.stop()
    assert [run.config for run in plain.runs] == [run.config for run in sweep.runs]


def test_asha_and_the_summary_follow_a_metric_that_is_maximized():
    cfg = {"x": 0, "run": {"checkpoint": {"mode": "max"}}}
    sweep = ek.sweep(cfg, bowl, grid={"x": [0.3, 0.9, 0.5]}, scheduler="asha")
    assert [run.step for run in sweep.wait()] == [2, 18, 2]
    assert sweep.summary()["x"].tolist() == [0.9, 0.5, 0.3]


def test_asha_with_seeds_few_validations_and_none():
    sweep = ek.sweep({"x": 0, "every": 9}, bowl, grid={"x": [0.9, 0.3]}, seeds=2, scheduler="asha")
    assert [run.step for run in sweep.wait()] == [9, 9, 18, 18]
    assert "from 9 to 18 steps" in str(sweep.difference())
    blind = ek.sweep({"x": 0, "every": 99}, bowl, grid={"x": [0.9, 0.3]}, scheduler="asha")
    assert "logged no `val/loss` from step 2" in blind.wait()[0].notes[0] and blind.status == "finished"
    unresumable = {"x": 0, "run": {"checkpoint": {"weights_only": True}}}
    assert [run.step for run in ek.sweep(unresumable, bowl, grid={"x": [1, 2]}, scheduler="asha").wait()] == [18, 18]


def test_tpe_with_asha_survives_a_stop_and_a_killed_dispatcher():
    space = {"x": "uniform(0, 1)", "+label": ["a", "b"]}
    holds = [Path("hold-1-1"), Path("hold-5-1")]
    for hold in holds:
        hold.touch()
    sweep = ek.sweep({"x": 0}, bowl, random=space, trials=9, sampler="tpe", scheduler="asha", parallel=1)
    until(lambda: sweep.runs[1].status == "running")
    sweep.stop(force=True)
    assert sweep.status == "stopped" and len(sweep.runs) == 3
    holds[0].unlink()
    sweep.resume()
    until(lambda: len(sweep.runs) == 6 and sweep.runs[5].status == "running")
    kill_dispatcher(sweep)
    holds[1].unlink()
    assert len(sweep.wait()) == 6 and sweep.status == "stopped"
    xs = [run.config.x for run in sweep.resume().wait()]
    assert len(set(xs)) == 9 and sweep.status == "finished" and steps_taken() == 6 * 2 + 2 * 6 + 18
    assert sweep.runs.where("status=finished")[0].config.x == min(xs, key=lambda x: abs(x - 0.3))
    cli("rm", sweep.name)
    assert not sweep.dir.exists()


def test_tpe_ends_when_a_small_space_is_used_up():
    sweep = ek.sweep({"x": 0, "steps": 2}, bowl, random={"x": "int(1, 4)"}, trials=6, sampler="tpe")
    assert sorted(run.config.x for run in sweep.wait()) == [1, 2, 3, 4] and sweep.status == "finished"


def test_forks_share_one_replay_and_outlive_their_parent():
    parent = ek.launch({"x": 0.5, "every": 99, "steps": 12}, bowl)
    parent.wait()
    Path("steps").unlink()
    Path("hold-y-3").touch()
    sweep = parent.sweep(step=7, grid={"x": [0.1, 0.2, 0.3]})
    until(lambda: Path("steps").exists())
    parent.delete()
    kill_dispatcher(sweep)
    Path("hold-y-3").unlink()
    runs = sweep.resume().wait()
    assert steps_taken() == 7 + 3 * 5 and ek.runs() == runs
    assert [(run.step, run.parent, run.approximate) for run in runs] == [(12, (parent.name, 7), None)] * 3


def test_forks_that_do_not_beat_their_parent_have_their_own_scores():
    parent = ek.launch({"x": 0.3, "steps": 8, "run": {"checkpoint": {"every": 4}}}, bowl)
    parent.wait()
    sweep = parent.sweep(step=4, grid={"x": [0.9, 0.7]})
    assert [run.best.step for run in sweep.wait()] == [8, 8]
    assert sweep.summary()["mean"].tolist() == pytest.approx([0.4 + 1 / 8, 0.6 + 1 / 8])
    assert sweep.summary("val/loss")["x"].tolist() == [0.7, 0.9]


def test_trial_that_a_spike_has_stopped_is_done():
    cfg = faulty.poisoned_config("run.on_spike=stop")
    sweep = ek.sweep(cfg, grid={"data.train.poisoned": [[1615], []]})
    assert [run.status for run in sweep.wait()] == ["stopped", "finished"] and sweep.status == "finished"


def test_cooldowns_from_one_trunk_equal_lone_runs():
    schedule = ["optim.schedule={kind: wsd, warmup: 3, cooldown: 5}", "run.checkpoint.every=null", "train.val_every=50"]
    trunk = ek.launch(faulty.fit_config(*schedule, "train.steps=40"))
    trunk.wait()
    cli("sweep", "--from", trunk.dir, "--step", 10, "--grid", "train.steps=15,25", "--dir", "cooldowns")
    for steps, branch in zip((15, 25), ek.open_sweep("cooldowns").runs, strict=True):
        lone = ek.launch(faulty.fit_config(*schedule, f"train.steps={steps}"))
        lone.wait()
        assert_same_run(branch, lone)
        assert branch.metrics()["train/lr"].tolist()[-6:] == pytest.approx([0.02, 0.02, 0.016, 0.012, 0.008, 0.004])


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"seeds": 0}, "seeds"),
        ({"seeds": [1, 1]}, "different seeds"),
        ({"seeds": 2, "grid": {"run.seed": [1, 2]}}, "does not go with"),
        ({"scheduler": "hyperband"}, "asha"),
        ({"scheduler": "asha", "rungs": [100]}, "shares"),
        ({"rungs": [0.5]}, "goes with"),
        ({"sampler": "tpe"}, "no `grid`"),
        ({"sampler": "gp"}, "tpe"),
        ({"grid": None, "sampler": "tpe", "random": {"run.nproc": [1, 1, 1, 1, 0]}, "trials": 1}, "at least 1"),
    ],
)
def test_bad_sweep_makes_nothing(options, why):
    with pytest.raises((ek.ConfigError, ValueError), match=why):
        ek.sweep({"x": 0}, bowl, **{"grid": {"x": [1, 2]}} | options)
    assert not Path("runs").exists()
