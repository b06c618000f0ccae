"""These tests run on the machine's GPUs, or else on four simulated ones."""

import ctypes
import os
from pathlib import Path

import pytest
import simulated_cuda
import torch
from helpers import require

from expkit.launcher.devices.gpus import count_gpus


class Gpus:
    def __init__(self, count, file=None):
        self.count = count
        self.file = file  # what the simulated NVML reports

    def ranks(self, count, *, may_share=True):
        """The overrides for this many ranks. Where there is one GPU, two ranks share it over gloo."""
        if count <= self.count:
            return [f"run.nproc={count}"]
        if count > 2 or not may_share:
            pytest.skip(f"it takes {count} GPUs for NCCL, and there are {self.count}")
        return ["run.devices=[0,0]", "run.backend=gloo"]

    def pretend(self, **state):
        """Change what NVML reports, as `simulated_cuda.set_gpus` does."""
        if not self.file:
            pytest.skip("it takes GPUs whose state can be made up")
        simulated_cuda.set_gpus(self.file, **state)


@pytest.fixture(scope="session")
def simulation(tmp_path_factory):
    """The variables for it, or why there is none."""
    try:
        variables = simulated_cuda.environment(tmp_path_factory.mktemp("nvml") / "gpus")
    except simulated_cuda.Unavailable as reason:
        return str(reason)
    ctypes.CDLL(Path(variables["SIMULATED_DEVICE"]).with_name("libnvidia-ml.so.1"))  # this process has started without
    return variables


@pytest.fixture(autouse=True)
def gpus(request, monkeypatch):
    """The GPUs, which the other tests hide."""
    if (visible := os.environ["EXPKIT_TEST_GPUS"]) == "all":
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    if torch.backends.cuda.is_built():
        if not count_gpus():
            pytest.skip("there is no GPU, and the simulated one needs a CPU build of torch")
        return Gpus(count_gpus())

    variables = request.getfixturevalue("simulation")
    require(isinstance(variables, dict), f"a GPU ({variables})")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)  # this process only counts the GPUs
    simulated_cuda.set_gpus(variables["SIMULATED_GPUS"])
    return Gpus(4, variables["SIMULATED_GPUS"])
