import os
import signal
import time

import torch
from torch import nn

import expkit as ek

torch.manual_seed(0)
points = torch.utils.data.TensorDataset(torch.rand(36, 7), torch.randint(1, 5, (36,)))


class Scale(nn.Module):
    """No matrix product, whose rounding would depend on the processor."""

    def __init__(self):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.rand(7) + 0.5), nn.Parameter(torch.rand(7) - 0.5)

    def forward(self, x):
        return x * self.gain + self.shift


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.ModuleList([Scale(), Scale(), Scale()])
        self.first = Scale()  # registered last, and run first

    def forward(self, x):
        x = self.first(x)
        for layer in self.body:
            x = layer(x)
        return x


class Tokens(ek.Task):
    def train_step(self, model, batch):
        job, (x, counts) = self.job, batch
        if model.training and job.step == 8:
            model.requires_grad_(True)
        if model.training and job.step == 4 and self.job.rank == 0 and os.path.exists("stop"):
            os.remove("stop")
            os.kill(os.getpid(), signal.SIGTERM)
            while not job._rank.peers.orders.agreed:
                time.sleep(0.01)
        error = model(x + torch.rand_like(x) / 8) - x * (1 + self.job.rank)
        return ek.Mean((error * error).mean(), counts.sum())


def train(job):
    return ek.fit(job, task=Tokens(), model=Net(), train_data=points, val_data=points)
