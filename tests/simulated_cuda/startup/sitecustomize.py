"""Python imports this at its start. It waits for `import torch`, so a process that does without stays light."""

import ctypes
import importlib.util
import os
import runpy
import sys
from pathlib import Path

PARTS = Path(__file__).parents[1]


def load_quietly(path):
    """The dispatcher warns, on standard error, of the kernels that the library replaces."""
    stderr = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        return ctypes.CDLL(path)
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


class TorchFinder:
    finding = False

    def find_spec(self, name, path, target=None):
        if name != "torch" or self.finding:
            return None
        self.finding = True
        spec = importlib.util.find_spec(name)
        self.finding = False
        import_torch = spec.loader.exec_module

        def import_with_device(module):
            device = load_quietly(os.environ["SIMULATED_DEVICE"])  # first, since torch looks for CUDA only once
            import_torch(module)
            runpy.run_path(PARTS / "cuda_api.py")["install"](device)
            module.cuda.simulated_kernels = runpy.run_path(PARTS / "kernels.py")["LIBRARY"]

        spec.loader.exec_module = import_with_device
        return spec


sys.meta_path.insert(0, TorchFinder())
