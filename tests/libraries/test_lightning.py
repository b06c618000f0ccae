"""Unchanged LightningModules under `ek.fit`, beside Lightning's own Trainer."""

import pytest
import torch
from helpers import assert_same, assert_same_run, reach, train_again_from
from torch.utils.data import DataLoader, TensorDataset

import expkit as ek


def launch(function="with_expkit", nproc=1, kind="Classifier", overrides=(), **sections):
    cfg = {"kind": kind, "module": {}, "loaders": {}, "train": {"epochs": 3}, **sections}
    run = {"entry": f"lightning_project:{function}", "checkpoint": {"every": 1, "keep": None}, "threads": 1}
    return ek.launch([cfg, {"run": run}], nproc=nproc, overrides=overrides)


CASES = {
    "several loaders": {"loaders": {"val_sets": 2}},
    "two schedulers": {"module": {"form": "lists"}, "train": {"epochs": 3, "clip_norm": 0.2}},
    "accumulation": {
        "module": {"form": "one cycle"},
        "loaders": {"drop_last": True},
        "train": {"epochs": 3, "accumulate": 2},
    },
    "plateau and early stop": {"module": {"form": "plateau"}, "train": {"epochs": 9}, "patience": 2},
    "own optimizer step": {"kind": "WarmedUp"},
    "manual": {"kind": "Adversarial"},
    "closure": {"kind": "Quasi"},
    "loaders of its own": {"kind": "TwoSources"},
}
ON_TWO = ["several loaders", "accumulation", "plateau and early stop", "own optimizer step", "manual"]


def assert_like_lightning(nproc, case):
    ours, theirs = (launch(function, nproc, **CASES[case]) for function in ("with_expkit", "with_lightning"))
    weights, metrics = theirs.wait()
    seen_by_callbacks = ours.wait()
    assert seen_by_callbacks.keys() == metrics.keys()
    torch.testing.assert_close(ours.last.weights(), dict(weights), rtol=1e-4, atol=1e-5)
    per_epoch = {name: value for name, value in metrics.items() if not name.endswith("_step") and name != "train_loss"}
    logged = ours.metrics()
    for name, value in per_epoch.items():
        assert logged[name].dropna().iloc[-1] == pytest.approx(value, rel=1e-4, abs=1e-6), name
    assert [note for note in ours.notes if not note.startswith("Stopping early")] == []
    return ours


@pytest.mark.thorough(every=2)
@pytest.mark.parametrize(("nproc", "case"), [*((1, case) for case in CASES), *((2, case) for case in ON_TWO)])
def test_weights_and_metrics_are_those_of_lightnings_trainer(nproc, case):
    run = assert_like_lightning(nproc, case)
    if "early stop" in case:
        assert run.step < 9 * 6


def test_the_older_package_name(monkeypatch):
    monkeypatch.setenv("LIGHTNING_PACKAGE", "pytorch_lightning")
    assert_like_lightning(1, "manual")


NOISY = {"module": {"form": "lists", "dropout": 0.2, "lr": 0.1}, "loaders": {"shuffle": True}}


@pytest.mark.thorough(every=2)
@pytest.mark.parametrize(
    ("sections", "overrides"),
    [
        (NOISY, ["train.val_every=4", "+train.ema={decay: 0.9}"]),
        (NOISY, ["run.strategy=zero", "train.accumulate=2"]),
        (NOISY, ["run.strategy=fsdp"]),
        ({"kind": "Adversarial", "loaders": {"shuffle": True}}, ["run.precision=bf16"]),
    ],
    ids=["ddp", "zero", "fsdp", "manual"],
)
def test_resume_and_fork_are_exact_on_two_ranks(sections, overrides):
    whole, again = (launch(nproc=2, overrides=overrides, **sections) for _ in range(2))
    whole.wait(), again.wait()
    per_epoch = whole.step // 3
    for step in (per_epoch + 2, per_epoch):
        train_again_from(again, step)
        assert_same_run(again, whole)
    fork = whole.fork(step=2)
    fork.wait()
    assert_same(fork.last.load(), whole.last.load())
    assert whole.notes == again.notes == fork.notes == []


def test_a_run_that_was_cut_short_and_extended_has_the_weights_of_a_whole_one():
    whole = launch(**NOISY, shrink=False)
    short = launch(**NOISY, shrink=False, overrides=["train.steps=8"])
    short.wait()
    short.resume("train.steps=null").wait()
    whole.wait()
    assert_same(short.last.load(), whole.last.load())


def test_edits_validation_and_questions_on_a_live_run():
    module = {"form": "one cycle", "dropout": 0.2, "pause": 0.01, "lr": 0.1}
    sections = {"module": module, "loaders": {"shuffle": True}, "train": {"epochs": 10_000}, "shrink": False}
    # The edit falls on whichever step the pause does, and after some of those its learning rate makes a spike.
    run = launch(nproc=2, overrides=["run.on_spike=ignore"], **sections)
    reach(run, 3)
    run.pause()
    step = run.step
    pids = run.call(lambda job: __import__("os").getpid(), ranks="all")
    assert {"val_loss", "val/loss", "val_f1", "worst_f1"} <= run.validate().keys()
    run.set("optim.lr=0.5", "train.clip_norm=0.5", f"train.epochs={step // 6 + 3}")
    peaks = run.call(lambda job: [group["max_lr"] for group in job.locals["optimizer"].param_groups])
    assert peaks == [0.5, 0.5] and run.call(lambda job: __import__("os").getpid(), ranks="all") == pids
    assert run.call(lambda job: job.tracked["model"].global_step) == step
    run.resume().wait()
    assert run.notes == []
    assert run.reproduce().identical

    with run.at(4) as past:
        assert past.exact and [len(indices) for indices in past.indices] == [4, 4]
        assert past.gradients()["head.weight"].any()
    assert run.evaluate(checkpoint="last")["val_loss"] == pytest.approx(run.metrics()["val_loss"].iloc[-1])
    sizes = run.evaluate(lambda model, batch: {"wide": model(batch[0]).shape[1]}, checkpoint="last")
    assert sizes == {"0/wide": 2}
    loader = DataLoader(TensorDataset(torch.ones(7, 6), torch.zeros(7).long()), batch_size=2)
    assert run.evaluate(data=loader, checkpoint="last", nproc=2)["val_loss"] > 0

    rates = run.metrics()["train/lr"]
    fork = run.fork("module.lr=0.2", step=1)
    reach(fork, 2)
    fork.stop()
    assert fork.metrics()["train/lr"][2] == pytest.approx(2 * rates[2])


def test_edited_patience_takes_effect():
    sections = {"train": {"epochs": 9}, "shrink": False}
    short = launch(**sections, patience=1)
    long = launch(**sections, patience=3)
    short.wait()
    long.wait()
    fork = short.fork("patience=3", step=7)
    fork.wait()
    assert short.step < long.step == fork.step and "in 3 validations" in fork.notes[-1]
    turned = long.fork("+mode=min", step=13)  # the loss falls, and the old best score is forgotten
    turned.wait()
    assert turned.step == 54 and turned.notes == []


def test_why_names_the_sample():
    run = launch("poisoned", train={"steps": 8, "val_every": None})
    run.wait()
    diagnosis = run.why()
    assert (diagnosis.step, diagnosis.phase, diagnosis.samples) == (6, "data", [21])


def test_what_is_not_followed_is_named_and_the_logger_is_served():
    run = launch("outdated", train={"epochs": 1}, optim={"eps": 1.0, "schedule": {"warmup": 3}})
    assert run.wait() is True
    notes = " ".join(run.notes)
    named = [
        "ModelCheckpoint",
        "run.checkpoint.monitor=acc",
        "StochasticWeightAveraging",
        "Outdated.training_epoch_end",
        "optim.eps",
        "optim.schedule",
    ]
    assert [name for name in [*named, "Outdated.on_validation_model_zero_grad"] if f"`{name}`" not in notes] == []
    assert "on_test_start" not in notes
    assert {"norms/head", "epoch"} <= set(run.metrics())
    assert [file.suffix for file in (run.dir / "media").rglob("*.png")] == [".png"]


def test_a_task_takes_the_place_of_the_training_step_and_that_is_said():
    run = launch("with_a_task", train={"steps": 1})
    run.wait()
    assert ["`training_step`" in note for note in run.notes] == [True]
