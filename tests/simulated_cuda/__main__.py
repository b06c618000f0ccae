"""`PYTHONPATH=tests python -m simulated_cuda COMMAND…` runs any command with four simulated GPUs."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from simulated_cuda import environment, set_gpus

with tempfile.TemporaryDirectory() as folder:
    set_gpus(gpus := Path(folder, "gpus"))
    sys.exit(subprocess.run(sys.argv[1:], env=os.environ | environment(gpus)).returncode)
