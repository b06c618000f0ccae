"""What programs and stored runs name from an earlier release still imports."""

import importlib
import json
import subprocess
import sys

import pytest
from helpers import REPO, plain_environment

import expkit as ek
from expkit._compat import ALIASES

RELEASED_MODULES = json.loads((REPO / "tests/data/format-1-modules.json").read_text())
DOCUMENTED = {
    "train.tokens": ["TokenBatches"],
    "train.averaging": ["Ema"],
    "train.callbacks": ["EarlyStop", "Callback"],
    "train.optimizers": ["build_optimizer"],
    "train.schedules": ["build_scheduler"],
    "train.weights": ["load_weights"],
    "control.submitting": ["run_job"],  # in the pickle of a job that waits in SLURM's queue
    "cli.main": ["run_script"],  # in exported scripts
}
PUBLIC_HOMES = {
    "config.building": ["build"],
    "config.loading": ["load_config"],
    "control.comparing": ["compare"],
    "control.executing": ["exec"],
    "control.launching": ["launch"],
    "control.listing": ["open_run", "runs"],
    "control.run": ["Run"],
    "control.sweeping": ["open_sweep", "sweep"],
    "job.job": ["Job"],
    "job.tallies": ["Collect", "Mean"],
    "store.checkpoints": ["Checkpoint"],
    "store.disk": ["RunError"],
    "train.fitting": ["fit"],
    "train.task": ["Task"],
}


def module(path):
    return importlib.import_module(f"expkit.{path}")


def test_every_released_module_imports_in_a_new_interpreter():
    assert len(RELEASED_MODULES) > 200
    script = "\n".join(f"import {name}" for name in RELEASED_MODULES)
    subprocess.run([sys.executable, "-c", script], check=True, env=plain_environment())


def test_every_alias_leads_to_its_target():
    for old, new in ALIASES.items():
        old_path, _, old_name = old.partition(":")
        new_path, _, new_name = new.partition(":")
        assert new_path not in ALIASES, f"{old} leads to another alias"
        target = module(new_path)
        if old_name:
            assert getattr(module(old_path), old_name) is vars(target)[new_name], old


def test_documented_and_stored_names_are_where_they_were():
    for path, names in DOCUMENTED.items():
        assert all(callable(getattr(module(path), name)) for name in names)
    for path, names in PUBLIC_HOMES.items():
        assert all(getattr(module(path), name) is getattr(ek, name) for name in names)


def test_unknown_names_fail_as_usual():
    with pytest.raises(ImportError):
        from expkit.train.fitting import nothing  # noqa: F401
    with pytest.raises(ModuleNotFoundError):
        module("train.nothing")


def test_star_import_gives_the_names():
    scope = {}
    exec("from expkit.train.averaging import *\nfrom expkit.store.folder import *", scope)
    assert scope["Ema"] is module("train.ema").Ema and scope["Folder"] is module("store.run_folder").RunFolder


def test_config_may_name_old_paths(configs):
    overrides = ["run.entry=expkit.train.fitting:fit", "run.devices=cpu", "train.steps=2"]
    cfg = ek.load_config("digits.yaml", overrides=overrides)
    cfg.note = {"_target_": "expkit.train.tokens.TokenBatches", "_partial_": True}
    run = ek.launch(cfg)
    run.wait()
    assert (run.status, run.step) == ("finished", 2)
    assert ek.build(run.config.note).func is module("train.data").TokenBatches
