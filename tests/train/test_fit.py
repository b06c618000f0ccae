"""`ek.fit` against plain PyTorch loops on the same batches, and each of its settings."""

import argparse
import copy
import dataclasses
import math
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import assert_same
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import expkit as ek
from expkit.control.launch import evaluate_checkpoint
from expkit.examples.language import CharModel, NextToken, pad
from expkit.store.media import list_media
from expkit.store.run_folder import RunFolder
from expkit.train.model import export_weights

GENERATOR = torch.Generator().manual_seed(0)
X, Y = torch.randn(48, 4, generator=GENERATOR), torch.randint(3, (48,), generator=GENERATOR)
DATA = TensorDataset(X, Y)
BASE = {"data": {"batch_size": 12, "shuffle": False}, "optim": {"lr": 0.05}, "train": {"steps": 8}}
SGD = {"_target_": "torch.optim.SGD"}


def net(norm=False):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8) if norm else nn.Tanh(), nn.Linear(8, 3))


def launch(*layers, nproc=2, model=net, **given):
    def train(job):
        return ek.fit(job, model=model(), **{"train_data": DATA, **given})

    return ek.launch(ek.load_config(BASE, *layers), train, nproc=nproc)


def fitted(*layers, **options):
    (run := launch(*layers, **options)).wait()
    return run


def by_hand(model, optimizer, steps=8, size=12, scheduler=None, clip=None, after=None):
    batches, losses = list(zip(X.split(size), Y.split(size), strict=True)), []
    for step in range(steps):
        x, y = batches[step % len(batches)]
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        for action in (clip, optimizer.step, scheduler and scheduler.step, after):
            if action:
                action()
        losses.append(loss.item())
    return losses


def assert_close(run, model, name="model"):
    torch.testing.assert_close(run.last.load()[name], dict(model.state_dict()), rtol=1e-4, atol=1e-5)


def test_one_rank_is_bit_identical_to_a_plain_loop():
    run, model = fitted(nproc=1), net()
    assert by_hand(model, torch.optim.AdamW(model.parameters(), 0.05, fused=True)) == list(run.metrics()["train/loss"])
    assert_same(run.last.load()["model"], dict(model.state_dict()))
    assert {
        "train/lr",
        "train/grad_norm",
        "perf/samples_per_second",
        "perf/data_wait_seconds",
        "perf/peak_memory_mb",
    } < set(run.metrics())


@pytest.mark.parametrize("clip", ["clip_norm", "clip_value"])
def test_accumulation_equals_the_large_batch(clip):
    run, model = fitted({"train": {"accumulate": 2, clip: 0.05}, "optim": SGD}, nproc=3), net()
    function = nn.utils.clip_grad_norm_ if clip == "clip_norm" else nn.utils.clip_grad_value_
    losses = by_hand(
        model, torch.optim.SGD(model.parameters(), 0.05), size=24, clip=lambda: function(model.parameters(), 0.05)
    )
    assert_close(run, model)
    assert list(run.metrics()["train/loss"]) == pytest.approx(losses, rel=1e-5)


def test_accumulation_syncs_once_per_step():
    class Count(ek.Callback):
        def on_start(self, job, model):
            self.before = torch.distributed.group.WORLD._get_sequence_number_for_group()

        def on_finish(self, job, model):
            job.log(collectives=torch.distributed.group.WORLD._get_sequence_number_for_group() - self.before)

    assert fitted({"train": {"accumulate": 4}}, callbacks=[Count()]).metrics()["collectives"][8] == 8


def test_short_last_batch_is_weighted():
    run, model = fitted({"data": {"batch_size": 45, "drop_last": False}, "optim": SGD}, nproc=3), net()
    by_hand(model, torch.optim.SGD(model.parameters(), 0.05), size=45)
    assert_close(run, model)
    run, model = (
        fitted({"data": {"batch_size": 20, "drop_last": False}, "optim": SGD, "train": {"accumulate": 3}}),
        net(),
    )
    by_hand(model, torch.optim.SGD(model.parameters(), 0.05), size=48)
    assert_close(run, model)


def test_token_weighted_accumulation_equals_the_large_batch():
    texts = [torch.arange(2, 2 + length) for length in (3, 20, 5, 9, 2, 14, 7, 4)]

    def make():
        torch.manual_seed(0)
        return CharModel(8, dropout=0)

    layer = {"data": {"batch_size": 4}, "train": {"accumulate": 2, "steps": 3}, "optim": SGD}
    run = fitted(layer, model=make, task=NextToken(), train_data=texts, val_data=texts, collate_fn=pad)
    optimizer, losses = torch.optim.SGD((model := make()).parameters(), 0.05), []
    for _ in range(4):
        optimizer.zero_grad()
        (loss := NextToken().train_step(model, pad(texts))["loss"].value).backward()
        losses.append(loss.item())
        if len(losses) < 4:
            optimizer.step()
    assert_close(run, model)
    assert list(run.metrics()["train/loss"]) == pytest.approx(losses[:3], rel=1e-5)
    assert list(run.metrics()["val/loss"]) == pytest.approx(losses[1:], rel=1e-5)


def test_groups_one_cycle_freezing_and_ema():
    optim = {"no_decay": True, "weight_decay": 0.5, "base_batch": 6, "groups": [{"match": "2", "lr": 0.01}]}
    optim["scheduler"] = {"_target_": "torch.optim.lr_scheduler.OneCycleLR"}
    run = fitted({"optim": optim, "train": {"freeze": ["0.bias"], "ema": {"decay": 0.4}}}, val_data=DATA)
    model, average, updates = net(), net(), iter(range(1, 9))
    groups = [
        {"params": [model[0].weight]},
        {"params": [model[2].weight]},
        {"params": [model[2].bias], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.5)

    def update_average():
        decay = min(0.4, (1 + (n := next(updates))) / (10 + n))
        for own, new in zip(average.parameters(), model.parameters(), strict=True):
            own.data = decay * own.data + (1 - decay) * new.data

    by_hand(
        model,
        optimizer,
        scheduler=torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02, 0.02], 8),
        after=update_average,
    )
    assert_close(run, model)
    assert_close(run, average, "ema")
    assert run.wait()["val_ema/loss"] == pytest.approx(F.cross_entropy(average(X), Y).item(), rel=1e-4)
    run.resume("train.steps=20").wait()
    rates = run.metrics()["train/lr"].loc[9:]
    assert rates.is_monotonic_decreasing and rates[9] > 0.08 and rates[20] < 1e-5


def test_sync_batchnorm_equals_one_process():
    run = fitted({"train": {"sync_batchnorm": True}, "optim": SGD}, model=lambda: net(norm=True))
    by_hand(model := net(norm=True), torch.optim.SGD(model.parameters(), 0.05))
    assert_close(run, model)


def test_compile():
    run = fitted({"train": {"compile": {"backend": "aot_eager"}, "ema": {}}}, val_data=DATA)
    by_hand(model := net(), torch.optim.AdamW(model.parameters(), 0.05))
    assert_close(run, model)


def test_unused_parameters():
    def make():
        model = net()
        model[0].spare = nn.Linear(2, 2)
        return model

    with pytest.raises(ek.RunFailed, match=r"train\.find_unused=true"):
        fitted(model=make)
    by_hand(model := make(), torch.optim.AdamW(model.parameters(), 0.05))
    assert_close(fitted({"train": {"find_unused": True}}, model=make), model)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_resumes_exactly(precision, dtype):
    class Checked(ek.Task):
        def train_step(self, model, batch):
            assert model(batch[0].clone()).dtype == dtype
            return super().train_step(model, batch)

    layer = {"run": {"precision": precision}, "train": {"clip_norm": 1.0, "steps": 12}}
    whole, parts = (fitted(layer, {"train": {"steps": steps}}, task=Checked(), val_data=DATA) for steps in (12, 4))
    parts.resume("train.steps=12").wait()
    assert_same(parts.last.load(), whole.last.load())
    assert ("grad_scaler" in whole.last.load()) == (precision == "fp16")
    assert whole.wait()["val/loss"] < F.cross_entropy(net()(X), Y)


class Poisoned(ek.Task):
    def __init__(self, steps):
        self.steps = steps

    def train_step(self, model, batch):
        bad = self.job.rank == 0 and self.job.step in self.steps
        return super().train_step(model, (batch[0] * math.nan if bad else batch[0], batch[1]))


def test_non_finite_step_is_skipped_by_all_ranks():
    layer = {"run": {"checkpoint": {"every": 1, "keep": None}}, "train": {"max_nonfinite": 3}}
    run = fitted(layer, model=lambda: net(norm=True), task=Poisoned([3, 4, 7]))
    assert run.metrics()["train/skipped_steps"].dropna().to_dict() == {3: 1, 4: 2, 7: 3}
    assert_same(run.checkpoints[1].load()["model"], run.checkpoints[3].load()["model"])
    assert all(tensor.isfinite().all() for tensor in run.last.load()["model"].values())
    with pytest.raises(ek.RunFailed, match="non-finite in 3 steps in a row"):
        fitted(layer, task=Poisoned([3, 4, 5]))
    with pytest.raises(ek.RunFailed, match="returned nan values"):
        fitted({"run": {"detect_anomaly": True}}, task=Poisoned([2]))


def test_two_optimizers_take_turns_as_by_hand():
    def make():
        torch.manual_seed(0)
        return nn.ModuleDict({"maker": nn.Linear(4, 4), "judge": nn.Linear(4, 1)})

    class Duel(ek.Task):
        def train_step(self, model, batch, optimizer):
            fake = model["judge"](model["maker"](batch[0])).tanh().mean()
            return -fake if optimizer == "maker" else fake - model["judge"](batch[0]).tanh().mean()

    optim = {"_delete_": True, **{name: {**SGD, "part": name, "lr": 0.1} for name in ("judge", "maker")}}
    run, model = fitted({"optim": optim}, model=make, task=Duel(), val_data=DATA), make()
    for x in 2 * X.split(12):
        for name in ("judge", "maker"):
            model.zero_grad()
            Duel().train_step(model, [x], name).backward()
            torch.optim.SGD(model[name].parameters(), 0.1).step()
    assert_close(run, model)
    assert run.step == 8 and {"train/judge/loss", "train/maker/lr", "val/maker/loss"} < set(run.metrics())


@dataclasses.dataclass
class Sample:
    x: torch.Tensor
    extra: dict


def test_weighted_losses_on_dataclass_batches():
    class Named(ek.Task):
        def train_step(self, model, batch):
            return {"logits": (out := model(batch.x)), "label": batch.extra["y"], "size": out.square().mean()}

    losses = [
        {"name": "ce", "fn": "torch.nn.functional.cross_entropy", "inputs": {"input": "logits", "target": "label"}},
        {"name": "size", "weight": 0.25},
    ]
    data = [Sample(x, {"y": y}) for x, y in DATA]
    table = fitted({"train": {"losses": losses}}, task=Named(), train_data=data, val_data=data).metrics().dropna()
    for stage in ("train", "val"):
        assert list(table[f"{stage}/loss"]) == pytest.approx(list(table[f"{stage}/ce"] + table[f"{stage}/size"] / 4))


def test_cadences_and_several_validation_sets():
    train = {"steps": None, "epochs": 2, "val_every": "0.5 epoch", "log_every": "1 epoch", "val_first": True}
    rules = {"every": "1 epoch", "keep": None, "monitor": None}
    run = fitted({"train": train, "run": {"checkpoint": rules}}, val_data={"a": DATA, "b": DataLoader(DATA, 5)})
    table = run.metrics()
    assert list(table["val/a/loss"].dropna().index) == [0, 2, 4, 6, 8]
    assert list(table["val/a/loss"].dropna()) == pytest.approx(list(table["val/b/loss"].dropna()))
    assert list(table["train/loss"].dropna().index) == [c.step for c in run.checkpoints] == [4, 8]


def test_length_by_time():
    run = fitted({"train": {"steps": None, "time": "1s", "val_every": 10**9}}, val_data=DATA)
    assert run.last.step == run.step == run.metrics()["val/loss"].dropna().index[0]


def test_finish_on_an_epochs_last_step_is_validated():
    class Finish(ek.Callback):
        def on_step(self, job, model, values):
            if job.step == 4:
                job.finish()

    run = fitted({"train": {"val_every": 100}}, val_data=DATA, callbacks=[Finish()])
    assert list(run.metrics()["val/loss"].dropna().index) == [run.step] == [4]


class Scripted(ek.Task):
    def val_step(self, model, batch):
        return {"score": [0, 1, 2, 2.05, 2.01, 1, 9, 9, 9][self.job.step]}


def test_early_stopping_and_plateau():
    scheduler = {"_target_": "torch.optim.lr_scheduler.ReduceLROnPlateau", "patience": 0, "factor": 0.5}
    train = {"val_every": 1, "early_stop": {"patience": 3, "threshold": 0.1}}
    rules = {"checkpoint": {"monitor": "val/score", "mode": "max"}}
    run = fitted({"train": train, "optim": {"scheduler": scheduler}, "run": rules}, task=Scripted(), val_data=DATA)
    assert (run.status, run.step, run.best.step) == ("finished", 5, 3)
    assert list(run.metrics()["train/lr"]) == [0.05, 0.05, 0.05, 0.05, 0.025]
    with pytest.raises(ek.RunFailed, match=r"run.checkpoint.monitor: validation gives no `val/loss`"):
        fitted({"train": train}, task=Scripted(), val_data=DATA)


def test_scheduler_by_epoch_and_nested():
    inner = [
        {"_target_": f"torch.optim.lr_scheduler.{name}", **args}
        for name, args in (("ConstantLR", {"factor": 0.1}), ("ExponentialLR", {"gamma": 0.5}))
    ]
    scheduler = {"_target_": "torch.optim.lr_scheduler.SequentialLR", "schedulers": inner, "milestones": [1]}
    run = fitted({"optim": {"scheduler": scheduler, "interval": "epoch"}, "train": {"steps": 6}})
    run.resume("train.steps=13").wait()
    assert list(run.metrics()["train/lr"]) == pytest.approx([0.005] * 4 + [0.05] * 4 + [0.025] * 4 + [0.0125])


def test_data_module_and_optimizer_factory():
    class Module:
        def prepare_data(self):
            Path("prepared").touch(exist_ok=False)

        def setup(self, stage):
            assert Path("prepared").exists()

        def train_dataloader(self):
            return DataLoader(DATA, batch_size=12)

        def val_dataloader(self):
            return DataLoader(DATA, batch_size=7)

    def only_weights(named_parameters, lr):
        return torch.optim.SGD([p for name, p in named_parameters if name.endswith("weight")], lr)

    run = fitted({"data": {"batch_size": None}}, train_data=Module(), optimizer=only_weights)
    by_hand(model := net(), only_weights(model.named_parameters(), 0.05))
    assert_close(run, model)
    assert run.wait()["val/loss"] == pytest.approx(F.cross_entropy(model(X), Y).item(), rel=1e-4)


@pytest.mark.parametrize("kind", ["bare", "ddp", "lightning", "safetensors", "run", "checkpoint"])
def test_starting_from_weights(kind):
    source = fitted(nproc=1)
    state, path = (
        source.last.load()["model"],
        {"run": source.name, "checkpoint": str(source.last.path)}.get(kind, f"w.{kind}"),
    )
    if kind == "safetensors":
        safetensors.torch.save_file(state, path)
    elif kind == "lightning":
        torch.save({"state_dict": {f"net.{k}": v for k, v in state.items()}, "hparams": argparse.Namespace(a=1)}, path)
    elif kind in ("bare", "ddp"):
        torch.save({"module." * (kind == "ddp") + key: value for key, value in state.items()}, path)
    run = fitted(
        {"train": {"init": {"path": path, "into": "0"}}, "optim": {"lr": 0}}, model=lambda: nn.Sequential(net())
    )
    assert_same(run.last.load()["model"], {f"0.{key}": value for key, value in state.items()})


def test_mismatches_are_reported():
    torch.save({"first.weight": torch.ones(8, 4), "2.weight": torch.ones(5, 8), "junk": torch.ones(1)}, "w.pt")
    init = {"path": "w.pt", "rename": {"first.": "0."}, "ignore": ["*.bias"]}
    with pytest.raises(ek.RunFailed, match=r"(?s)`2.weight` was saved with shape \[5, 8\].*`junk` was saved, but"):
        fitted({"train": {"init": init}})
    run = fitted({"train": {"init": {**init, "strict": False}}, "optim": {"lr": 0}})
    assert run.last.load()["model"]["0.weight"].eq(1).all() and "2 tensors" in run.notes[0] and "`junk`" in run.logs(0)


def test_partial_and_weights_only_checkpoints():
    layer = {"train": {"freeze": ["0"]}, "run": {"checkpoint": {"skip": ["model.0.*"]}}}
    parts = fitted(layer, {"train": {"steps": 3}})
    parts.resume("train.steps=8").wait()
    assert list(parts.last.load()["model"]) == ["2.weight", "2.bias"]
    assert_same(parts.last.load(), fitted(layer).last.load())
    light = fitted({"run": {"checkpoint": {"weights_only": True}}})
    assert list(light.last.load()) == ["model"] and "cannot be resumed" in light.notes[0]
    with pytest.raises(ek.RunError, match="weights_only"):
        light.resume("train.steps=9")


def test_tied_weights_export(project):
    run = fitted(model=lambda: CharModel(8), task=NextToken(), train_data=torch.randint(2, 99, (24, 5)))
    export_weights(run.last, project / "tied.safetensors")
    (model := CharModel(8)).load_state_dict(safetensors.torch.load_file("tied.safetensors"))
    assert_same(dict(copy.deepcopy(model).state_dict()), run.last.load()["model"])


def test_media_reach_the_store_and_tensorboard():
    class Show(ek.Callback):
        def on_epoch_end(self, job, model):
            job.log_image("a/../image", torch.rand(3, 8, 8))
            job.log_audio("sound", torch.rand(100), 8000)
            job.log_video("film", torch.rand(2, 1, 8, 8))
            job.log_text("story", "<b>once</b>")

    run = fitted(callbacks=[Show()])
    assert [(item.step, item.kind) for item in list_media(RunFolder(run.dir))][4:] == [
        (8, k) for k in ("image", "video", "audio", "text")
    ]
    events = EventAccumulator(str(run.dir / "tensorboard")).Reload()
    assert [len(found) for found in (events.Images("a/../image"), events.Images("film"), events.Audio("sound"))] == [
        2
    ] * 3
    assert events.Tensors("story")[0].tensor_proto.string_val == [b"<b>once</b>"]


def test_backend_switches():
    def look(job):
        return [
            torch.backends.cudnn.benchmark,
            torch.backends.cuda.matmul.allow_tf32,
            torch.are_deterministic_algorithms_enabled(),
        ]

    assert ek.launch({"run": {"cudnn_benchmark": True, "tf32": True}}, look).wait() == [True, True, False]
    assert ek.launch({"run": {"cudnn_benchmark": True, "deterministic": True}}, look).wait() == [False, False, True]


@pytest.mark.parametrize(
    ("layer", "key"),
    [
        ({"train": {"accumulate": 0}}, "train.accumulate"),
        ({"train": {"clip_nrom": 1}}, "train.clip_nrom"),
        ({"train": {"val_every": "often"}}, "train.val_every"),
        ({"train": {"steps": None}}, "train.steps"),
        ({"train": {"ema": {"decay": 2}}}, "train.ema.decay"),
        ({"train": {"losses": [{"fn": "f"}]}}, "train.losses.0.name"),
        ({"optim": {"schedule": {"kind": "cosin"}}}, "optim.schedule.kind"),
        ({"optim": {"schedule": {"kind": "cosine"}}, "train": {"steps": None, "time": "1h"}}, "optim.schedule.kind"),
        ({"optim": {"lr": -1}}, "optim.lr"),
        ({"optim": {"weight_decy": 0.1}}, "optim.weight_decy"),
        ({"train": {"init": {"path": "missing.pt"}}}, "train.init.path"),
        ({"data": {"batch_size": 7}}, "data.batch_size"),
        ({"run": {"precision": "fp8"}}, "run.precision"),
    ],
)
def test_bad_setting_is_refused_before_any_rank_starts(layer, key):
    with pytest.raises(ek.ConfigError) as caught:
        launch(layer)
    assert caught.value.key == key and not ek.runs()


@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("model._target_=expkit.examples.digits.MLP", "model._target_"),
        ("data.train._target_=expkit.examples.digts.digits", "data.train._target_"),
        ("data.collate=my_collate.pad", "data.collate"),
        ("train.callbacks=[{_target_: mine.Calback}]", "train.callbacks.0._target_"),
        ("train.early_stop={} ~data.val", "data.val"),
        ("train.early_stop={} train.val_every=null", "train.val_every"),
        (
            "~optim.schedule optim.scheduler={_target_: torch.optim.lr_scheduler.ReduceLROnPlateau} ~data.val",
            "data.val",
        ),
    ],
)
def test_bad_name_or_missing_validation_is_refused_before_any_rank_starts(configs, override, key):
    Path("mine.py").write_text("raise SystemExit('imported')\nclass Callback: pass")
    with pytest.raises(ek.ConfigError) as caught:
        ek.launch("digits.yaml", overrides=re.split(r"(?<!:) ", override))
    assert caught.value.key == key and not ek.runs()


@pytest.mark.parametrize("entry", ["main.py:train", "lab.work:fitted", "lab:fitted", None])
def test_fit_is_found_through_an_entry_and_helpers(entry):
    Path("lab").mkdir()
    Path("lab/__init__.py").write_text("from .work import fitted")
    Path("lab/work.py").write_text("def fitted(job):\n    from expkit import fit\n    return fit(job)")
    Path("main.py").write_text("import lab.work\ndef inner(job): lab.work.fitted(job)\ndef train(job): inner(job)")

    def helper(job):
        return ek.fit(job)

    with pytest.raises(ek.ConfigError, match=r"train\.accumulate"):
        cfg = {"train": {"steps": 1, "accumulate": 0}, "run": {"entry": entry}}
        ek.launch(cfg, None if entry else lambda job: helper(job))
    assert not ek.runs()


def test_bad_optimizer_argument_is_refused_at_a_resume():
    run = fitted(nproc=1)
    with pytest.raises(ek.ConfigError, match="weight_decay"):
        run.resume("+optim.weight_decy=0.1", "train.steps=9")


def test_metric_fed_by_training_is_reset_for_validation():
    import torchmetrics  # here, since every rank imports this module and torchmetrics takes seconds

    class Counting(ek.Task):
        count = torchmetrics.SumMetric()

        def train_step(self, model, batch):
            self.count.update(len(batch[0]))
            return {**super().train_step(model, batch), "count": self.count}

    assert set(fitted(task=Counting(), val_data=DATA).metrics()["val/count"].dropna()) == {48}


def test_frozen_teacher_stays_in_eval_mode_and_a_callback_may_unfreeze():
    class Distil(ek.Task):
        def train_step(self, model, batch):
            return F.mse_loss(model["student"](batch[0]), model["teacher"](batch[0]))

    class Thaw(ek.Callback):
        def on_epoch_end(self, job, model):
            model["student"].requires_grad_(True)

    def make():
        return {"student": net(), "teacher": net(norm=True).eval().requires_grad_(False)}

    layer = {"train": {"freeze": ["student.0"]}}
    whole, parts = (
        fitted(layer, {"train": {"steps": n}}, model=make, task=Distil(), callbacks=[Thaw()]) for n in (8, 6)
    )
    parts.resume("train.steps=8").wait()
    assert_same(parts.last.load(), state := whole.last.load())
    assert state["model"]["teacher.1.num_batches_tracked"] == 0
    assert not torch.equal(state["model"]["student.0.weight"], net()[0].weight)


def test_optimizers_split_by_pattern_and_never_overlap():
    optim = {
        "_delete_": True,
        "matrices": {**SGD, "match": "*.weight", "lr": 0.1},
        "rest": {"target": SGD["_target_"], "lr": 0.3},
    }
    run, model = fitted({"optim": optim}), net()
    groups = [{"params": [model[0].weight, model[2].weight]}, {"params": [model[0].bias, model[2].bias], "lr": 0.3}]
    by_hand(model, torch.optim.SGD(groups, 0.1))
    assert_close(run, model)
    with pytest.raises(ek.RunFailed, match="also trained by `a`"):
        fitted({"optim": {"_delete_": True, "a": {}, "b": {}}})


def test_skip_never_drops_what_moves():
    layer = {"train": {"freeze": ["1"]}, "run": {"checkpoint": {"skip": ["model.*"]}}}
    run = fitted(layer, model=lambda: net(norm=True))
    assert set(net(norm=True).state_dict()) - set(run.last.load()["model"]) == {"1.weight", "1.bias"}
    assert "They are saved" in run.notes[0]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_skip_keeps_the_average_of_what_is_trained(strategy):
    layer = {"train": {"freeze": ["0"], "ema": {"decay": 0.9}}, "run": {"strategy": strategy}}
    skipping = {"run": {"checkpoint": {"skip": ["*"]}}}
    parts = fitted(layer, skipping, {"train": {"steps": 3}})
    parts.resume("train.steps=8").wait()
    whole = fitted(layer).last.weights("ema")
    assert_same(parts.last.weights("ema"), {key: whole[key] for key in ("2.weight", "2.bias")})
    assert parts.notes == []


def test_skip_keeps_what_the_top_of_a_resumed_epoch_has_changed():
    def train(job):
        teacher = net().requires_grad_(False)
        job.track(teacher=teacher)
        for epoch in job.epochs(job.cfg.epochs):
            if epoch == 1:
                teacher[0].bias.fill_(1)
            list(job.batches(DATA, batch_size=24))

    run = ek.launch({"epochs": 1, "run": {"checkpoint": {"skip": ["*"]}}}, train)
    run.wait()
    run.resume("epochs=2").wait()
    run.resume("epochs=3").wait()
    assert_same(run.last.weights("teacher"), {"0.bias": torch.ones(8)})


def test_lone_break_under_fsdp_with_skip_fails_and_does_not_hang():
    def train(job):
        model = job.wrap(net())
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        job.track(opt=opt)
        for x, _ in job.batches(DATA, batch_size=12, steps=8):
            job.backward(model(x).sum())
            job.update(opt)
            if job.rank == 1 and job.step == 3:
                break

    run = ek.launch({"run": {"strategy": "fsdp", "checkpoint": {"skip": ["*"]}}}, train, nproc=2)
    with pytest.raises(ek.RunFailed, match="RankDesyncError"):
        run.wait()


def test_skipped_weights_that_have_changed_at_their_source_are_noticed():
    torch.save(net().state_dict(), "first.pt")
    layer = {"train": {"freeze": ["0"], "init": {"path": "first.pt"}}, "run": {"checkpoint": {"skip": ["model.0.*"]}}}
    run = fitted(layer, nproc=1, val_data=DATA)
    run.resume("train.steps=9").wait()
    assert not run.notes
    torch.save({key: value + 1 for key, value in net().state_dict().items()}, "first.pt")
    with pytest.warns(UserWarning, match="Frozen parameters differ"):
        evaluate_checkpoint(run, run.last)
    run.resume("train.steps=10").wait()
    assert ["Frozen parameters differ" in note for note in run.notes] == [True]


def test_top_level_rate_is_named_unless_something_reads_it():
    class Reading(ek.Task):
        def train_step(self, model, batch):
            return super().train_step(model, batch)["loss"] * self.job.cfg.weight_decay

    run = fitted({"lr": 1.0, "weight_decay": 1, "steps": 3, "train": {"steps": "${steps}"}}, nproc=1, task=Reading())
    assert run.notes == ["Nothing has read `lr` so far. `ek.fit` takes that setting from `optim.lr`."]


def test_shortest_length_counts():
    assert fitted({"train": {"epochs": 1}}).step == 4
