"""Writes settings.md from the schemas."""

import dataclasses
from pathlib import Path

from expkit.config import settings as fit
from expkit.config.schema import describe_type, options_of
from expkit.config.settings import CheckpointSettings, DdpSettings, PlannedEdit, RunSettings, WandbSettings
from expkit.config.values import format_value

SECTIONS = {
    "run": RunSettings,
    "run.checkpoint": CheckpointSettings,
    "run.ddp": DdpSettings,
    "run.edits": PlannedEdit,
    "run.wandb": WandbSettings,
    "train": fit.TrainSettings,
    "train.losses": fit.LossSettings,
    "train.ema": fit.EmaSettings,
    "train.early_stop": fit.EarlyStopSettings,
    "train.init": fit.InitSettings,
    "data": fit.DataSettings,
    "optim": fit.OptimSettings,
    "optim.schedule": fit.ScheduleSettings,
}
HEAD = """# Settings

Any of these can be overridden, whether or not the file names it. A time is written as `90s`, `10m` or `1h30m`, and \
epochs as `2 epochs` or `0.5 epoch`. `docs/settings.py` writes this page from the schemas.
"""


def page() -> str:
    lines = [HEAD]
    for section, schema in SECTIONS.items():
        lines += [f"## {section}\n", f"{schema.__doc__}\n", "| Key | Takes | Default | Meaning |", "|---|---|---|---|"]
        for name, option in options_of(schema).items():
            default = "" if dataclasses.is_dataclass(option.type) else f"`{format_value(option.default) or repr('')}`"
            takes = " or ".join(option.units).replace("seconds", "a time") or describe_type(option.type)
            lines.append(f"| `{name}` | {takes} | {default} | {option.help} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page())
