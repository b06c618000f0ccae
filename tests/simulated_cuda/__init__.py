"""Four simulated GPUs for torch's CPU build, in every process that has `environment()`.

| File | Its part |
|---|---|
| `device.cpp` | The device behind torch's dispatcher: memory, syncs, generators and collectives |
| `cuda_api.py` | `torch.cuda`, which the CPU build has only as stubs |
| `kernels.py` | The few kernels that only CUDA has |
| `nvml.cpp` | NVIDIA's management library |
| `startup/sitecustomize.py` | Loads these when a process imports torch |

Streams, NCCL itself, cuDNN, Triton and CUDA's rounding are not simulated, and nothing here says anything of speed.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
UUIDS = [f"GPU-{digit * 8}-0000-4000-8000-00000000000{index}" for index, digit in enumerate("c7a3")]


class Unavailable(Exception):
    """Why there can be no simulated device here."""


def build():
    """The folder with both libraries. They are built once for each source and torch, in about half a minute."""
    import torch

    if sys.platform != "linux":
        raise Unavailable("the simulated GPU needs Linux")
    if torch.version.cuda or torch.version.hip:
        raise Unavailable("the simulated GPU needs a CPU build of torch")
    if not (compiler := shutil.which("g++")):
        raise Unavailable("the simulated GPU needs g++")
    sources = "".join((HERE / name).read_text() for name in ("device.cpp", "nvml.cpp"))
    digest = hashlib.sha256(f"{sources}{torch.__version__}{torch.__file__}".encode()).hexdigest()[:12]
    folder = HERE.parents[1] / "build/simulated-cuda" / digest
    folder.mkdir(parents=True, exist_ok=True)
    home = Path(torch.__file__).parent
    with_torch = [f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-ltorch_cpu", "-lc10"]
    libraries = {"libnvidia-ml.so.1": ["nvml.cpp"], "libdevice.so": ["device.cpp", *with_torch]}
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's workers all come here
        for name, arguments in libraries.items():
            if not (folder / name).exists():
                flags = ["-std=c++20", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", folder / "partial"]
                done = subprocess.run([compiler, *flags, *arguments], cwd=HERE, capture_output=True, text=True)
                if done.returncode:
                    raise Unavailable(f"the simulated GPU does not build for this torch: {done.stderr[-1000:]}")
                (folder / "partial").rename(folder / name)
    return folder


def set_gpus(path, count=4, *, busy=None, names=None):
    """Write what NVML reports. `busy` gives, by index, a GPU's load in percent, its bytes in use and a process id."""
    lines = []
    for index, uuid in enumerate(UUIDS[:count]):
        load, used, pid = (busy or {}).get(index, (0, 0, 0))
        lines.append(f"{uuid} {names[index] if names else 'Simulated'} {load} {used} {pid}\n")
    staged = Path(f"{path}.new")
    staged.write_text("".join(lines))
    staged.replace(path)


def environment(gpus_file):
    """The variables that give a process the GPUs which `set_gpus` has written into this file."""

    def in_front(name, path):
        return os.pathsep.join(filter(None, [str(path), os.environ.get(name)]))

    libraries = build()
    return {
        "SIMULATED_GPUS": str(gpus_file),
        "SIMULATED_DEVICE": str(libraries / "libdevice.so"),
        "LD_LIBRARY_PATH": in_front("LD_LIBRARY_PATH", libraries),
        "PYTHONPATH": in_front("PYTHONPATH", HERE / "startup"),
    }
