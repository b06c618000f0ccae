"""Trains each recipe in full on two CPU ranks, and prints the rows of the table in docs/trainer.md."""

import sys
import tempfile
import time
from pathlib import Path

import expkit as ek

CONFIGS = Path(__file__).parents[1] / "configs"


def measure(path: Path) -> str:
    """The monitored metric at the first and the last validation, and the time from launch to finish."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        run = ek.launch(path, nproc=2, dir=folder, overrides=["run.devices=cpu", "train.val_first=true"])
        run.wait()
        seconds = time.monotonic() - began
        name = run.config.run.get("checkpoint", {}).get("monitor", "val/loss")
        values = run.metrics()[name].dropna()
        cells = [f"`{path.stem}`", f"`{name}`", f"{values.iloc[0]:.3g}", f"{values.iloc[-1]:.3g}", str(run.step)]
        return f"| {' | '.join(cells)} | {seconds:.0f} s |"


if __name__ == "__main__":
    for config in [CONFIGS / f"{name}.yaml" for name in sys.argv[1:]] or sorted(CONFIGS.glob("*.yaml")):
        print(measure(config), flush=True)
