"""Checkpoints are atomic, verified, portable, and kept by the rules."""

import collections
import os
import resource
import signal
from pathlib import Path

import jobs
import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import assert_same, assert_same_run, reach, status_of, until
from jobs import config, plant
from torch import nn

import expkit as ek
from expkit.train.model import export_weights

SCORES = [5, 3, 4, 1, 6, 2, 7, 8, 9, 9, 9, 9]


def scored(job):
    model = job.wrap(nn.Linear(1, 1))
    for x in job.batches(torch.ones(4, 1), batch_size=2, steps=job.cfg.get("steps", 12)):
        model(x).sum().backward()
        model.bias.data.fill_(job.step)
        if job.rank in job.cfg.get("loggers", [0, 1]):
            job.log({"val/loss": SCORES[job.step - 1]})


@pytest.mark.parametrize(
    ("rules", "kept", "best"),
    [
        ({}, [1, 2, 4, 12], 4),
        ({"every": 1, "keep": 2}, [4, 11, 12], 4),
        ({"keep": 1, "keep_best": 3}, [2, 4, 6, 12], 4),
        ({"every": 1, "keep": 1, "keep_every": 5, "mode": "max"}, [5, 9, 10, 12], 9),
        ({"every": "2 epochs", "monitor": None}, [4, 8, 12], None),
    ],
)
def test_retention(rules, kept, best):
    (run := ek.launch({"run": {"checkpoint": rules}}, scored, nproc=2)).wait()
    assert [c.step for c in run.checkpoints] == kept
    assert (run.best and run.best.step) == best
    assert sorted(os.listdir(run.dir / "checkpoints")) == [c.path.name for c in run.checkpoints]


@pytest.mark.parametrize("logger", [0, 1])
def test_best_logged_by_one_rank_holds_that_step(logger):
    (run := ek.launch({"loggers": [logger]}, scored, nproc=2)).wait()
    assert run.best.metrics == {"val/loss": 1} and run.best.load_into(nn.Linear(1, 1)).bias.item() == 4


def test_best_score_survives_a_resume():
    (run := ek.launch({"steps": 5, "run": {"checkpoint": {"keep": None}}}, scored)).wait()
    run.resume("steps=12").wait()
    assert [c.step for c in run.checkpoints] == [1, 2, 4, 5, 12] and run.last.meta["best"] == 1


def test_saving_by_time():
    run = ek.launch({"run": {"checkpoint": {"every": "0.3s"}}}, jobs.endless, nproc=2)
    assert until(lambda: len(run.checkpoints) >= 2)


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete", "meta"])
def test_damaged_checkpoint_is_reported_and_passed_over(damage):
    plant(12, "raise")
    with pytest.raises(ek.RunFailed):
        (run := ek.launch(config("run.checkpoint.every=5"), jobs.flat, nproc=2)).wait()
    path = run.last.path / {"delete": "rank1.pt", "meta": "meta.json"}.get(damage, "state.pt")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.unlink() if damage == "delete" else path.write_bytes(data if damage == "flip" else data[:100])
    with pytest.raises(ek.RunError, match="damaged"):
        run.last.load()
    with pytest.warns(UserWarning, match="step-00000010 is damaged.*from step 5"):
        run.resume()
    run.wait()
    (reference := ek.launch(config(), jobs.flat, nproc=2)).wait()
    assert_same_run(run, reference)
    assert "damaged" in run.logs()


@pytest.mark.parametrize("trouble", ["full", "unwritable"])
def test_failed_save_is_loud_and_keeps_the_last_good_one(trouble):
    def train(job):
        job.wrap(nn.Linear(200, 200))
        for _ in job.batches(range(8), batch_size=2, steps=6):
            if job.step == 3 and Path("trouble").exists():
                until(lambda: ek.open_run(job.dir).last)
                if trouble == "full":  # every write past this size fails, as on a full disk
                    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
                else:  # permissions would not stop root
                    (job.dir / "checkpoints" / ".staging-4").touch()

    Path("trouble").touch()
    run = ek.launch({"run": {"checkpoint": {"every": 2, "keep": 1}}}, train, nproc=2)
    with pytest.raises(ek.RunFailed, match="Could not write the checkpoint of step 4"):
        run.wait()
    assert run.last.step == 2 and run.last.load()["model"]["weight"].shape == (200, 200)
    Path("trouble").unlink()
    if trouble != "full":
        (run.dir / "checkpoints" / ".staging-4").unlink()
    run.resume().wait()
    assert run.last.step == 6


def test_kill_during_a_save():
    def train(job):
        job.track(big=(big := nn.Linear(3000, 3000)))
        for _ in job.batches(range(8), batch_size=1, steps=10**9):
            big.weight.data.fill_(job.step)

    reach(run := ek.launch({"run": {"checkpoint": {"every": 1, "keep": 1}}}, train), 2)
    pid = status_of(run).rank_pids[0]
    until(lambda: run.last and any(name.startswith(".staging") for name in os.listdir(run.dir / "checkpoints")))
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(ek.RunFailed):
        run.wait()
    assert (run.last.load()["big"]["weight"] == run.last.step).all()


def test_keys_are_clean_and_everything_loads_safely():
    def make():
        return nn.ModuleDict({"module": nn.Linear(2, 2), "inner": nn.Sequential(nn.Linear(2, 2))})

    def train(job):
        model = make()
        model["inner"][0] = torch.compile(model["inner"][0], backend="eager")
        model["module"] = nn.parallel.DistributedDataParallel(model["module"])
        odd = {
            "np": np.float64(0.5),
            "path": Path("a"),
            "recent": collections.deque([1], 3),
            "cfg": job.cfg,
            "rank": job.rank,
        }
        job.track(model=torch.compile(model, backend="eager"), odd=odd)
        for _ in job.batches(range(4), batch_size=2, steps=job.cfg.steps):
            pass
        return job.gather([odd["rank"], odd["recent"].maxlen, type(odd["np"]).__name__, str(odd["path"])])

    (run := ek.launch({"steps": 1}, train, nproc=2)).wait()
    assert run.resume("steps=2").wait() == [[0, 3, "float64", "a"], [1, 3, "float64", "a"]]
    assert list(run.last.load()["model"]) == list(make().state_dict())
    assert_same(dict(run.last.load_into(make()).state_dict()), run.last.load()["model"])
    assert all(torch.load(path, weights_only=True) is not None for path in run.last.path.glob("*.pt"))


def test_best_saved_by_one_rank_does_not_hold_timed_saves_off():
    def train(job):
        model = job.wrap(nn.Linear(1, 1))
        for x in job.batches(torch.ones(4, 1), batch_size=2, steps=10**9):
            model(x).sum().backward()
            if job.rank == 0:
                job.log({"val/loss": -job.step})

    run = ek.launch({"run": {"checkpoint": {"every": "0.5s"}}}, train, nproc=2)
    assert until(lambda: any(c.resumable and c.meta for c in run.checkpoints))


def test_best_between_updates_and_as_seen_after_the_loop():
    def train(job):
        for epoch in job.epochs(4):
            for _ in job.batches(range(14), batch_size=2, accumulate=4):
                pass
            job.log({"val/loss": [3, 1, 2, 9][epoch]})
        return job.gather([c.step for c in ek.open_run(job.dir).checkpoints])

    run = ek.launch({}, train, nproc=2)
    assert run.wait() == [[14, 28]] * 2 and run.best.step == 14


def test_stop_during_the_code_after_a_break_keeps_the_state():
    def train(job):
        for _ in job.batches(range(4), batch_size=2, steps=100):
            if job.step == 7:
                break
        Path(f"after{job.rank}").touch()
        until(Path("done").exists)

    run = ek.launch({"run": {"stop_timeout": 2}}, train, nproc=2)
    until(lambda: Path("after0").exists() and Path("after1").exists())
    assert run.save().step == run.save(timeout=100).step == 7
    run.stop()
    Path("done").touch()
    run.resume().wait()
    assert run.step == 7


def test_save_during_the_handling_of_an_error_makes_no_checkpoint():
    def train(job):
        try:
            for _ in job.batches(range(4), batch_size=2, steps=100):
                assert job.step < 3, "planted"
        finally:
            Path("cleaning").touch()
            until(lambda: job._ctx.coordinator.commands.agreed)
            for _ in range(3):  # each flush is a turn of the thread that serves requests
                job.log(cleaning=1)
                until(lambda: not job._ctx.metrics.waiting)

    run = ek.launch({}, train)
    until(Path("cleaning").exists)
    with pytest.raises(ek.RunFailed, match="planted"):
        run.save()
    assert run.checkpoints == []


def test_value_that_cannot_be_stored_does_not_cost_the_weights():
    def train(job):
        job.track(model=nn.Linear(1, 1), odd=(odd := {}))
        for _ in job.batches(range(4), batch_size=2):
            odd["thing"] = object() if job.rank else None

    with pytest.raises(ek.RunFailed, match=r"`odd\.thing` is a object"):
        (run := ek.launch({}, train, nproc=2)).wait()
    assert "model" in run.last.load() and not run.last.resumable


def test_checkpoint_that_was_being_replaced_comes_back():
    (run := ek.launch({"steps": 3, "run": {"checkpoint": {"monitor": None}}}, scored)).wait()
    run.last.path.rename(run.last.path.with_name(f".replaced-{run.last.path.name}"))
    run.resume("steps=4").wait()
    assert [c.step for c in run.checkpoints] == [3, 4]


def test_saves_on_request_and_periodic_ones_do_not_push_each_other_out():
    for step in (7, 8):
        jobs.plant(step, "await")
    hold = jobs.plant(9, "hold")
    run = ek.launch(jobs.config("run.checkpoint={every: 3, keep: 2, thin: 0}", "steps=20"), jobs.flat)
    assert jobs.after(7, run.save).step == 7 and jobs.after(8, run.save).step == 8
    assert [checkpoint.step for checkpoint in run.checkpoints] == [3, 6, 7, 8]
    hold.unlink()
    run.wait()
    assert [checkpoint.step for checkpoint in run.checkpoints] == [7, 8, 18, 20]


def test_numpy_state_is_stored_as_bytes_and_a_namedtuple_keeps_its_type():
    def train(job):
        Best = collections.namedtuple("Best", "loss step")
        job.track(state=(state := {"table": np.zeros((1000, 250), np.float32).T, "best": Best(9.0, 0)}))
        for step in job.steps(job.cfg.steps):
            state["table"][step] = np.random.rand(1000)
            state["best"] = state["best"]._replace(step=state["best"].step + 1)
        return type(state["best"]) is Best, state["best"].step, int(state["table"].any(1).sum())

    (run := ek.launch({"steps": 2}, train)).wait()
    assert run.resume("steps=3").wait() == (True, 3, 3)
    assert 1e6 < run.last.size < 1.02e6 and run.last.load()["state"]["best"].loss == 9


def test_gradients_that_the_next_step_drops_are_not_stored():
    def train(job):
        model = job.wrap(torch.nn.Linear(1000, 250))
        job.track(opt=(opt := torch.optim.SGD(model.parameters())))
        for _ in job.steps(5):
            opt.zero_grad()
            model(torch.ones(1000)).sum().backward()
            opt.step()

    (run := ek.launch({}, train, nproc=2)).wait()
    assert run.last.size < 1.05e6


@pytest.mark.parametrize("name", ["weights.pth", "weights.safetensors"])
def test_exported_weights_have_the_format_of_their_name_and_the_usual_mode(name):
    (run := ek.launch(jobs.config("steps=1"), jobs.flat)).wait()
    export_weights(run.last, Path(name))
    load = torch.load if name.endswith(".pth") else safetensors.torch.load_file
    assert_same(load(name), dict(run.last.weights()))
    Path("other").touch()
    assert Path(name).stat().st_mode == Path("other").stat().st_mode
    with pytest.raises(ek.RunError, match=r"End the name weights\.onnx in"):
        export_weights(run.last, Path("weights.onnx"))
