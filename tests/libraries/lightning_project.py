"""LightningModules as projects write them, and two job functions: one for `ek.fit`, and one for Lightning's Trainer."""

import importlib
import os
import time

import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import expkit as ek

L = importlib.import_module(os.environ.get("LIGHTNING_PACKAGE", "lightning.pytorch"))


def points(count, seed):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x * 10, (x[:, 0] + x[:, 1] * x[:, 2] > 0).long())


class Data(L.LightningDataModule):
    def __init__(self, shuffle=False, val_sets=1, drop_last=False):
        super().__init__()
        self.save_hyperparameters()
        self.served = 0

    def setup(self, stage):
        self.train_set = points(44, 0)
        self.size = 8 // self.trainer.world_size

    def train_dataloader(self):
        in_order = self.trainer.world_size > 1 and not self.hparams.shuffle  # or Lightning would shuffle
        sampler = DistributedSampler(self.train_set, shuffle=False) if in_order else None
        options = {"shuffle": self.hparams.shuffle, "sampler": sampler, "drop_last": self.hparams.drop_last}
        return DataLoader(self.train_set, batch_size=self.size, **options)

    def val_dataloader(self):
        return [DataLoader(points(10 + 4 * i, 1 + i), batch_size=self.size) for i in range(self.hparams.val_sets)]

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return {"x": batch[0], "y": batch[1]}

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.served += self.trainer.training
        return batch["x"] / (10 + self.served / 100), batch["y"]

    def state_dict(self):
        return {"served": self.served}

    def load_state_dict(self, state):
        self.served = state["served"]


class Classifier(L.LightningModule):
    def __init__(self, lr=0.1, form="optimizer", dropout=0.0, pause=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.body = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.Tanh(), nn.Dropout(dropout))
        self.head = nn.Linear(12, 2)
        self.train_accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
        scores = {"f1": torchmetrics.F1Score("binary"), "recall": torchmetrics.Recall("binary")}
        self.val_scores = torchmetrics.MetricCollection(scores, prefix="val_")
        self.best = torchmetrics.MinMetric()
        self.losses = []
        self.temperature = 1.0
        self._secret = torch.Generator().manual_seed(0)

    def forward(self, x):
        return self.head(self.body(x)) / self.temperature

    def on_train_start(self):
        self.best.reset()

    def on_train_epoch_start(self):
        self.temperature = 1 + self.current_epoch / 10

    def training_step(self, batch, batch_idx):
        time.sleep(self.hparams.pause)
        x, y = batch
        noise = torch.rand((), generator=self._secret) / 100
        logits = self(x)
        loss = functional.cross_entropy(logits, y) * (1 + self.global_step / 100 + batch_idx / 50 + noise)
        self.train_accuracy(logits, y)
        self.log("train_loss", loss, on_epoch=True, sync_dist=True)
        self.log("train_accuracy", self.train_accuracy, on_step=False, on_epoch=True)
        self.log("largest", x.max(), on_step=False, on_epoch=True, reduce_fx="max", sync_dist=True)
        self.losses.append(loss.detach())
        return {"loss": loss, "count": len(y)}

    def on_before_optimizer_step(self, optimizer):
        self.head.bias.grad *= 0.5

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.head.weight.data *= 1 - outputs["count"] / 1000

    def on_train_epoch_end(self):
        self.log("spread", self.all_gather(torch.stack(self.losses)).std())
        self.losses.clear()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        x, y = batch
        self.log("val_loss", functional.cross_entropy(self(x), y), sync_dist=True)
        if dataloader_idx == 0:
            self.val_scores.update(self(x).argmax(1), y)
            self.log_dict(self.val_scores, add_dataloader_idx=False)

    def on_validation_epoch_end(self):
        self.best.update(self.val_scores.compute()["val_f1"])
        self.log("worst_f1", self.best.compute())

    def on_save_checkpoint(self, checkpoint):
        checkpoint["secret"] = self._secret.get_state()

    def on_load_checkpoint(self, checkpoint):
        self._secret.set_state(checkpoint["secret"])

    def configure_optimizers(self):
        groups = [{"params": self.body.parameters()}, {"params": self.head.parameters(), "lr": self.hparams.lr / 2}]
        optimizer = torch.optim.SGD(groups, lr=self.hparams.lr, momentum=0.9)
        match self.hparams.form:
            case "optimizer":
                return optimizer
            case "lists":
                often = {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step", "frequency": 2}
                return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.5), often]
            case "one cycle":
                cycle = lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, self.trainer.estimated_stepping_batches)
                return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}
            case "plateau":
                plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
                return [{"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}]


class WarmedUp(Classifier):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(closure=optimizer_closure)
        for group in optimizer.param_groups:
            group["lr"] = self.hparams.lr * min(1, (self.trainer.global_step + 1) / 8)

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        if self.current_epoch % 2:
            self.clip_gradients(optimizer, 0.01, "value")

    def on_train_batch_start(self, batch, batch_idx):
        return -1 if (self.current_epoch, batch_idx) == (1, 3) else None


class Quasi(Classifier):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=2)


class Adversarial(L.LightningModule):
    def __init__(self, lr=0.05, pause=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = False
        self.generator = nn.Linear(6, 6)
        self.critic = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x):
        return self.generator(x.flip(1))

    def training_step(self, batch):
        x, _ = batch
        for_generator, for_critic = self.optimizers()
        self.toggle_optimizer(for_generator)
        fooling = functional.softplus(-self.critic(self(x))).mean()
        self.manual_backward(fooling)
        for_generator.step()
        for_generator.zero_grad()
        self.untoggle_optimizer(for_generator)

        telling = (
            functional.softplus(self.critic(self(x).detach())).mean() + functional.softplus(-self.critic(x)).mean()
        )
        for_critic.zero_grad()
        self.manual_backward(telling * (1 + self.global_step / 50))
        self.clip_gradients(for_critic, 0.3, "norm")
        for_critic.step()
        if self.trainer.is_last_batch:
            self.lr_schedulers().step()
        self.log_dict({"fooling": fooling, "telling": telling}, on_step=False, on_epoch=True, sync_dist=True)

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(part.parameters(), self.hparams.lr) for part in (self.generator, self.critic)]
        return optimizers, [lr_scheduler.StepLR(optimizers[1], 1, 0.5)]


class TwoSources(Classifier):
    def train_dataloader(self):
        return {"long": DataLoader(points(24, 0), batch_size=8), "short": DataLoader(points(16, 5), batch_size=8)}

    def training_step(self, batch, batch_idx):
        joined = [torch.cat(parts) for parts in zip(batch["long"], batch["short"], strict=True)]
        return super().training_step(joined, batch_idx)

    def val_dataloader(self):
        return DataLoader(points(10, 1), batch_size=4)


class Shrink(L.Callback):
    def __init__(self):
        self.calls = 0

    def on_train_epoch_end(self, trainer, module):
        self.calls += 1
        next(module.parameters()).data *= 1 - self.calls / 100

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def parts_of(cfg):
    torch.manual_seed(0)
    module = globals()[cfg.kind](**cfg.module)
    callbacks = [Shrink()] if cfg.get("shrink", True) else []
    if cfg.get("patience"):
        callbacks.append(L.callbacks.EarlyStopping("val_loss", mode=cfg.get("mode", "max"), patience=cfg.patience))
    return module, None if cfg.kind == "TwoSources" else Data(**cfg.loaders), callbacks


def with_expkit(job):
    module, data, callbacks = parts_of(job.cfg)
    ek.fit(job, model=module, train_data=data, callbacks=callbacks)
    return {name: float(value) for name, value in module.trainer.callback_metrics.items()}


def with_lightning(job):
    module, data, callbacks = parts_of(job.cfg)
    train = job.cfg.train
    trainer = L.Trainer(
        accelerator="cpu",
        devices=job.world_size,
        strategy="ddp_find_unused_parameters_true" if job.world_size > 1 else "auto",
        max_epochs=train.epochs,
        accumulate_grad_batches=train.get("accumulate", 1),
        gradient_clip_val=train.get("clip_norm"),
        callbacks=callbacks,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, datamodule=data)
    return module.state_dict(), {name: float(value) for name, value in trainer.callback_metrics.items()}


class Outdated(Classifier):
    def training_epoch_end(self, outputs):
        raise AssertionError

    def on_validation_model_zero_grad(self):
        raise AssertionError

    def on_test_start(self):
        raise AssertionError

    def on_train_epoch_end(self):
        self.logger.experiment.add_image(
            "weights", self.head.weight.detach()[..., None], self.global_step, dataformats="HWC"
        )
        self.logger.experiment.add_scalars("norms", {"head": self.head.weight.norm()}, self.global_step)
        self.logger.log_metrics({"epoch": self.current_epoch})

    def on_fit_end(self):
        self.trainer.save_checkpoint(f"{self.trainer.default_root_dir}/final.ckpt")


def outdated(job):
    callbacks = [L.callbacks.ModelCheckpoint(monitor="acc", mode="max"), L.callbacks.StochasticWeightAveraging(0.1)]
    module = Outdated()
    ek.fit(job, model=module, train_data=Data(), callbacks=callbacks)
    loaded = Outdated.load_from_checkpoint(job.dir / "final.ckpt")
    return torch.equal(loaded.head.weight, module.head.weight)


def with_a_task(job):
    return ek.fit(job, model=Classifier(), task=ek.Task(), train_data=points(32, 0))


def poisoned(job):
    data = points(32, 0)
    data.tensors[0][21, 3] = float("nan")
    ek.fit(job, model=Classifier(), train_data=DataLoader(data, batch_size=4))
