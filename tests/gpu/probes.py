"""What the GPU tests measure inside a rank, through torch's own API alone, and the models that they share."""

import contextlib
import math
import threading
import warnings
from unittest import mock

import jobs
import torch
from torch import nn

import expkit as ek


@contextlib.contextmanager
def host_syncs():
    """A list of the places at which this thread waits for the GPU."""
    found, thread = [], threading.current_thread()

    def note(message, category=None, filename="", lineno=0, *_):
        if threading.current_thread() is thread and "called a synchronizing" in str(message):
            found.append(f"{filename}:{lineno}")

    def noting(wait):
        def call(*args):
            found.extend([wait.__qualname__] * (threading.current_thread() is thread))
            torch.cuda.set_sync_debug_mode("default")  # or it might count twice
            wait(*args)
            torch.cuda.set_sync_debug_mode("warn")

        return call

    with (
        warnings.catch_warnings(action="always"),
        mock.patch.object(torch.cuda, "synchronize", noting(torch.cuda.synchronize)),
        mock.patch.object(torch.cuda.Event, "synchronize", noting(torch.cuda.Event.synchronize)),
    ):
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def operations():
    """Afterwards, a list of the operations that ran inside, in order, as (name, the types of its inputs)."""
    found = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        yield found
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    found += [(event.name(), event.dtypes()) for event in events]


def collectives(found):
    return [name.removeprefix("c10d::").strip("_") for name, _ in found if name.startswith("c10d::")]


class During(ek.Callback):
    """Keeps a probe open from the end of one step to the end of another, and what it found."""

    def __init__(self, probe, after, until):
        self.probe, self.after, self.until, self.stack = probe, after, until, contextlib.ExitStack()

    def on_step(self, job, model, values):
        if job.step == self.after:
            self.found = self.stack.enter_context(self.probe())
        if job.step == self.until:
            self.stack.close()


class Tokens(ek.Task):
    """Weighs each batch by a count that is on the GPU. In the `poisoned` steps, the last rank's inputs are NaN."""

    def __init__(self, poisoned=()):
        self.poisoned = poisoned

    def train_step(self, model, batch):
        (inputs, labels), job = batch, self.job
        if model.training:
            jobs.fault(job)
            if job.step in self.poisoned and job.rank == job.world_size - 1:
                inputs = inputs * math.nan
        return ek.Mean(nn.functional.cross_entropy(model(inputs), labels), (labels + 1).sum())


def points(count=96):
    generator = torch.Generator().manual_seed(0)
    inputs, labels = torch.randn(count, 6, generator=generator), torch.randint(3, (count,), generator=generator)
    return torch.utils.data.TensorDataset(inputs, labels)


def wide(width=512, depth=4):
    """With the default sizes, 4.2 MB of weights, and next to nothing in activations."""
    return nn.Sequential(nn.Linear(6, width), *[nn.Linear(width, width) for _ in range(depth)], nn.Linear(width, 3))


def weight_bytes(model):
    return sum(parameter.numel() * 4 for parameter in model.parameters())


def own_notes(run):
    """Less those about other programs. On real GPUs, the tests that run beside this one are such."""
    return [note for note in run.notes if "another program" not in note]


def fit_config(*overrides):
    base = {"data": {"batch_size": 12}, "optim": {"lr": 0.01}, "train": {"steps": 12}, "run": {"threads": 1}}
    return ek.load_config(base, overrides=overrides)
