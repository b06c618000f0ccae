"""The same training under each tool. Each calls `tick()` after every step, and has one thread per rank.

The peers log the loss to TensorBoard at every step, in the way that their documentation shows.
"""

import contextlib
import itertools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from expkit.examples.digits import Mlp, digits

BATCH, RATE, ENDLESS = 32, 1e-4, 10**9
Tick = Callable[[], None]


class Ordinary(Dataset[Any]):
    """Gives one sample at a time."""

    def __init__(self) -> None:
        self.x, self.y = digits().tensors

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.x[index], self.y[index]


def make(workload: str) -> tuple[nn.Module, Dataset[Any]]:
    """`tensors` and `dataset` are the MLP on two kinds of data, and `cnn` a small CNN on the second."""
    if workload != "cnn":
        return Mlp(128), digits() if workload == "tensors" else Ordinary()
    blocks = [(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in ((1, 16), (16, 32))]
    return nn.Sequential(*itertools.chain(*blocks), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(512, 10)), Ordinary()


def counting(path: str, rank: int) -> Tick:
    """Counts a rank's steps in a file that the driver has mapped too."""
    counter = memoryview(np.memmap(path, np.int64)).cast("B").cast("q")

    def tick() -> None:
        counter[rank] += 1

    return tick


class FirstStepTaken(Exception):
    """Ends a launch that is only timed."""


def stamping(path: str) -> Tick:
    """Notes when the first step is over."""

    def tick() -> None:
        with Path(path).open("a") as file:
            print(time.time(), file=file)
        raise FirstStepTaken

    return tick


def loader(data: Dataset[Any], ranks: int, **options: Any) -> DataLoader[Any]:
    return DataLoader(data, batch_size=BATCH // ranks, drop_last=True, **(options or {"shuffle": True}))


def hand(workload: str, ranks: int, tick: Tick) -> None:
    (model, data), sampler = make(workload), None
    if ranks > 1:
        dist.init_process_group("gloo")
        model, sampler = nn.parallel.DistributedDataParallel(model), DistributedSampler(data)
    opt = torch.optim.AdamW(model.parameters(), lr=RATE)
    batches = loader(data, ranks, sampler=sampler) if sampler else loader(data, ranks)
    for epoch in itertools.count():
        if sampler:
            sampler.set_epoch(epoch)
        for x, y in batches:
            loss = cross_entropy(model(x), y)
            opt.zero_grad()
            loss.backward()
            opt.step()
            tick()


def own(job: Any, workload: str, tick: Tick, steps: int = ENDLESS) -> None:
    model, data = make(workload)
    opt = torch.optim.AdamW(job.wrap(model).parameters(), lr=RATE)
    job.track(model=model, opt=opt)
    for x, y in job.batches(data, batch_size=BATCH, steps=steps):
        loss = cross_entropy(model(x), y)
        opt.zero_grad()
        loss.backward()
        opt.step()
        job.log(loss=loss)
        tick()


def fit(job: Any, workload: str, tick: Tick) -> None:
    import expkit as ek

    class Classify(ek.Task):
        def train_step(self, model: Any, batch: Any) -> Any:
            tick()
            return cross_entropy(model(batch[0]), batch[1])

    model, data = make(workload)
    ek.fit(job, task=Classify(), model=model, train_data=data)


def fabric_loop(fabric: Any, workload: str, tick: Tick) -> None:
    model, data = make(workload)
    model, opt = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=RATE))
    batches, steps = fabric.setup_dataloaders(loader(data, fabric.world_size)), itertools.count()
    while True:
        for x, y in batches:
            loss = cross_entropy(model(x), y)
            opt.zero_grad()
            fabric.backward(loss)
            opt.step()
            fabric.log("loss", loss, next(steps))
            tick()


def fabric(workload: str, ranks: int, tick: Tick) -> None:
    from lightning.fabric import Fabric
    from lightning.fabric.loggers import TensorBoardLogger

    (made := Fabric(accelerator="cpu", devices=ranks, loggers=TensorBoardLogger("fabric"))).launch()
    fabric_loop(made, workload, tick)


def accelerate(workload: str, ranks: int, tick: Tick) -> None:
    from accelerate import Accelerator

    (made := Accelerator(cpu=True, log_with="tensorboard", project_dir="accelerate")).init_trackers("bench")
    assert made.num_processes == ranks
    (model, data), steps = make(workload), itertools.count()
    model, opt, batches = made.prepare(model, torch.optim.AdamW(model.parameters(), lr=RATE), loader(data, ranks))
    while True:
        for x, y in batches:
            loss = cross_entropy(model(x), y)
            opt.zero_grad()
            made.backward(loss)
            opt.step()
            made.log({"loss": loss.item()}, next(steps))
            tick()


QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


def lightning_module(net: nn.Module, tick: Tick) -> Any:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = net

        def training_step(self, batch: Any) -> torch.Tensor:
            tick()
            self.log("loss", loss := cross_entropy(self.net(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), lr=RATE)

    return Module()


def trainer(workload: str, ranks: int, tick: Tick) -> None:
    import lightning

    model, data = make(workload)
    made = lightning.Trainer(accelerator="cpu", devices=ranks, max_epochs=-1, log_every_n_steps=1, **QUIET)
    made.fit(lightning_module(model, tick), loader(data, ranks))


def job_function(job: Any) -> None:
    """The entry of expkit's runs. The config names the loop, the workload, and a counter or a file for the stamp."""
    cfg = job.cfg
    tick = stamping(cfg.stamp) if "stamp" in cfg else counting(cfg.counter, job.rank)
    with contextlib.suppress(FirstStepTaken):
        {"own": own, "fit": fit}[cfg.loop](job, cfg.workload, tick)


def until_first_step(loop: Callable[..., None], *args: Any) -> None:
    with contextlib.suppress(FirstStepTaken):
        loop(*args[:-1], stamping(args[-1]))


def spawned(rank: int, port: int, stamp: str) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    until_first_step(hand, "tensors", 2, stamp)


if __name__ == "__main__":
    name, workload, kind, path = sys.argv[1:]
    if kind == "stamp":
        until_first_step(globals()[name], workload, int(os.environ["WORLD_SIZE"]), path)
    else:
        globals()[name](workload, int(os.environ.get("WORLD_SIZE", 1)), counting(path, int(os.environ.get("RANK", 0))))
