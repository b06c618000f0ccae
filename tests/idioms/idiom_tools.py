"""The table of idioms, and a stand-in for the job that makes each of them a plain PyTorch loop."""

import contextlib
import dataclasses
import types

import torch
from torch.utils.data import DataLoader


@dataclasses.dataclass
class Idiom:
    function: types.FunctionType
    ranks: int
    note: str | None  # a pattern for what the run must say; None for a sound idiom, which must get no note
    when: str  # whether that note comes while "training", or at a "resume"
    options: dict


def table():
    """A list of idioms, and the decorator that adds to it."""
    idioms = []

    def idiom(ranks=1, note=None, when="training", **options):
        def add(function):
            idioms.append(Idiom(function, ranks, note, when, options))
            return function

        return add

    return idioms, idiom


def name_of(idiom):
    return idiom.function.__name__


class PlainJob:
    """One process, a DataLoader and nothing else. It uses no part of expkit."""

    rank, world_size, device = 0, 1, torch.device("cpu")

    def __init__(self):
        self.step = self.epoch = 0
        self.updating = True
        self.tracked = {}

    def wrap(self, model, **options):
        return model

    def track(self, **things):
        self.tracked |= things

    def log(self, *mapping, **values):
        """Nothing is kept."""

    def epochs(self, count):
        for self.epoch in range(count):
            yield self.epoch

    def steps(self, count):
        for self.step in range(1, count + 1):
            yield self.step

    def batches(self, data, *, batch_size, shuffle, epochs=1, accumulate=1):
        for _ in range(epochs):
            for batch in DataLoader(data, batch_size, shuffle):
                self.step += 1
                self.updating = self.step % accumulate == 0
                yield batch

    def no_sync(self, active=True):
        return contextlib.nullcontext()
