"""Where an own loop on an ordinary Dataset spends the time that a hand loop does not.

One process trains one model, and takes its batches from a DataLoader and from the job by turns, with one of the job's
duties left out at a time. Turns this short resolve about one percent, which separate processes cannot.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import contenders
import torch
from common import interleaved, report, timed
from torch.optim.optimizer import _global_optimizer_pre_hooks

import expkit as ek
from expkit.job.data import workers as fetching
from expkit.job.loop import training_loop as loop

DUTIES = ("seeding", "logging", "control", "watching the optimizer", "checks")


def nothing(*args: Any, **kwargs: Any) -> None:
    """Stands in for a duty."""


@contextlib.contextmanager
def without(job: Any, duties: tuple[str, ...]) -> Iterator[None]:
    patches = {
        "seeding": [mock.patch.object(module, "seed_all", nothing) for module in (fetching, loop)],
        "logging": [mock.patch.object(job, "log", nothing)],
        "control": [mock.patch.object(job._loop.boundary, "after_step", nothing)],
        "watching the optimizer": [mock.patch.dict(_global_optimizer_pre_hooks, clear=True)],
        "checks": [mock.patch.object(job._loop.checks, name, nothing) for name in ("begin_step", "end_step")],
    }
    with contextlib.ExitStack() as stack:
        for patch in itertools.chain(*(patches[duty] for duty in duties)):
            stack.enter_context(patch)
        yield


def by_turns(job: Any) -> dict[str, list[float]]:
    model, data = contenders.make("dataset")
    opt = torch.optim.AdamW(job.wrap(model).parameters(), lr=contenders.RATE)
    job.track(model=model, opt=opt)
    ours = iter(job.batches(data, batch_size=contenders.BATCH, steps=contenders.ENDLESS))
    theirs = itertools.chain.from_iterable(itertools.repeat(contenders.loader(data, 1)))

    def train(batches: Iterator[Any], steps: int) -> None:
        for x, y in itertools.islice(batches, steps):
            loss = torch.nn.functional.cross_entropy(model(x), y)
            opt.zero_grad()
            loss.backward()
            opt.step()
            job.log(loss=loss)

    def turn(batches: Iterator[Any], duties: tuple[str, ...]) -> float:
        with without(job, duties):
            train(batches, 2)  # so that no turn pays for the change from the one before
            return timed(lambda: train(batches, 10)) / 10

    ways = {"hand": (theirs, DUTIES), "own": (ours, ())}
    ways |= {f"own, without {duty}": (ours, (duty,)) for duty in DUTIES} | {"own, without all five": (ours, DUTIES)}
    found = interleaved({name: functools.partial(turn, *way) for name, way in ways.items()}, job.cfg.rounds)
    job.finish()
    for _ in ours:
        continue
    return found


def measure(rounds: int) -> None:
    settings = {"entry": f"{__file__}:by_turns", "threads": 1, "devices": "cpu"}
    report("Inside one process", ek.launch({"rounds": 100 * rounds, "run": settings}).wait(), "hand")
