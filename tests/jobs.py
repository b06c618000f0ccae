"""Training functions for the tests. They use every source of randomness that a resume could get wrong."""

import os
import random
import signal
import threading
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import expkit as ek

BASE = {
    "lr": 0.01,
    "momentum": 0.9,
    "width": 16,
    "steps": 20,
    "epochs": 4,
    "batch": 12,
    "workers": 0,
    "accumulate": 1,
    "val_every": 0,
    "run": {"threads": 1, "checkpoint": {"every": 1, "keep": None}},
}


def config(*overrides):
    return ek.load_config(BASE, overrides=overrides)


class Augmented(torch.utils.data.Dataset):
    """60 samples, so five batches of 12 make an epoch."""

    def __init__(self, size=60):
        generator = torch.Generator().manual_seed(1)
        self.x, self.y = torch.randn(size, 6, generator=generator), torch.randint(3, (size,), generator=generator)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.randn(6) * 0.1 + float(np.random.rand()) * 0.1 + random.random() * 0.1
        return self.x[index] + noise, self.y[index]


def network(width):
    return nn.Sequential(nn.Linear(6, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.3), nn.Linear(width, 3))


def fault(job):
    """Do what `faults/STEP` in the project says, once, on the last rank. It lies outside the config and the code."""
    path = Path("faults", str(job.step))
    if job.rank != job.world_size - 1 or not path.exists():
        return
    if (kind := path.read_text()) == "hold":
        Path("holding").touch()
        while path.exists():
            time.sleep(0.005)
        return
    path.unlink()
    if kind == "await":  # until a request has been agreed on, which then acts right after this step
        Path("holding").write_text(str(job.step))
        while not job._ctx.coordinator.commands.agreed:
            time.sleep(0.005)
        return
    if kind == "raise":
        raise RuntimeError("planted fault")
    os.kill(os.getpid(), getattr(signal, kind))


def wait_for_ever():
    threading.Event().wait()


def plant(step, kind):
    Path("faults").mkdir(exist_ok=True)
    (path := Path("faults", str(step))).write_text(kind)
    return path


def after(step, request):
    """Make a request so that it acts after this step, for which `await` has been planted."""
    deadline = time.monotonic() + 120
    while not (Path("holding").exists() and Path("holding").read_text() == str(step)):
        assert time.monotonic() < deadline, f"step {step} was never reached"
        time.sleep(0.01)
    Path("holding").unlink()
    return request()


def score(model):
    return lambda batch: {"loss": nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")}


def flat(job):
    cfg = job.cfg
    model = job.wrap(network(cfg.width))
    opt = torch.optim.SGD(model.parameters(), lr=cfg.lr, momentum=cfg.momentum)
    sched = torch.optim.lr_scheduler.CosineAnnealingLR(opt, cfg.steps)
    seen = {"loss": 0.0}
    job.track(model=model, opt=opt, sched=sched, seen=seen)
    options = {"batch_size": cfg.batch, "num_workers": cfg.workers, "accumulate": cfg.accumulate}
    for x, y in job.batches(Augmented(), steps=cfg.steps, **options):
        fault(job)
        loss = nn.functional.cross_entropy(model(x), y)
        if cfg.val_every and job.step % cfg.val_every == 0:
            job.log({"val/loss": job.evaluate(score(model), Augmented(17), batch_size=4)["loss"]})
        loss.backward()
        seen["loss"] += loss.item()
        job.log(loss=loss, total=seen["loss"], lr=opt.param_groups[0]["lr"])
        if job.step % cfg.get("by_hand", cfg.accumulate) == 0:
            opt.step()
            opt.zero_grad()
            sched.step()
    return job.step


def steered(job):
    """The rate can be edited live. The handler is the obvious one, which knows nothing of the schedule."""
    cfg = job.cfg
    model = job.wrap(network(cfg.width))
    opt = torch.optim.SGD(model.parameters(), lr=cfg.lr, momentum=cfg.momentum)
    sched = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)
    job.track(opt=opt, sched=sched)

    def set_rate(lr):
        opt.param_groups[0]["lr"] = lr
        if lr > 1 and job.rank == job.world_size - 1:
            raise ValueError("too fast")

    job.on_change("lr", set_rate)
    job.on_validate(lambda: {"val/loss": job.evaluate(score(model), Augmented(17), batch_size=4)["loss"]})
    for x, y in job.batches(Augmented(), steps=cfg.steps, batch_size=cfg.batch):
        fault(job)
        loss = nn.functional.cross_entropy(model(x[:, : cfg.get("inputs", 6)]), y)
        opt.zero_grad()
        loss.backward()
        job.log(loss=loss, lr=opt.param_groups[0]["lr"], samples=len(x))
        opt.step()
        sched.step()
    return job.step


def by_epochs(job):
    cfg = job.cfg
    model = job.wrap(network(cfg.width))
    opt = torch.optim.AdamW(model.parameters(), lr=cfg.lr)
    sums = {}
    job.track(opt=opt, sums=sums)
    sched = torch.optim.lr_scheduler.StepLR(opt, 1, 0.7)
    job.track(sched=sched)
    for epoch in job.epochs(cfg.epochs):
        sums["loss"] = 0.0
        job.log(head=epoch + torch.rand(()))
        for x, y in job.batches(Augmented(), batch_size=cfg.batch, num_workers=cfg.workers):
            fault(job)
            loss = nn.functional.cross_entropy(model(x), y)
            opt.zero_grad()
            loss.backward()
            opt.step()
            sums["loss"] += loss.item()
            job.log(loss=loss, lr=opt.param_groups[0]["lr"])
        sched.step()
        job.log({"val/loss": job.evaluate(score(model), Augmented(17), batch_size=4)["loss"], "sum": sums["loss"]})


def fitted(job):
    class Faulty(ek.Task):
        def train_step(self, model, batch):
            if model.training:
                fault(job)
            return super().train_step(model, batch)

    return ek.fit(job, task=Faulty(), model=network(16), train_data=Augmented(), val_data=Augmented(17))


FIT = {
    "data": {"batch_size": 12, "num_workers": 0},
    "optim": {"lr": 0.01, "schedule": {"kind": "cosine", "warmup": 2}},
    "train": {"steps": 12, "accumulate": 2, "val_every": 3, "ema": {"decay": 0.9}, "clip_norm": 1.0},
    "run": BASE["run"],
}


def endless(job):
    model = job.wrap(network(8))
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    job.track(model=model, opt=opt)
    for x, y in job.batches(
        Augmented(600), batch_size=job.cfg.get("batch", 12), steps=10**9, num_workers=job.cfg.get("workers", 0)
    ):
        fault(job)
        loss = nn.functional.cross_entropy(model(x), y)
        opt.zero_grad()
        loss.backward()
        opt.step()
        job.log(loss=loss)


class StopOnce(ek.Callback):
    """Sends TERM to its rank in this step, the first time only, and waits until the stop has been agreed on."""

    def __init__(self, step):
        self.step = step

    def on_step(self, job, model, values):
        if job.rank == 0 and job.step == self.step and not Path("stopped").exists():
            Path("stopped").touch()
            os.kill(os.getpid(), signal.SIGTERM)
            while not job._ctx.coordinator.commands.agreed:
                time.sleep(0.005)
