"""What programs and stored runs name from an earlier release still imports."""

import importlib
import json
import pkgutil
import subprocess
import sys

import pytest
from helpers import REPO, plain_environment

import expkit as ek
from expkit._compat import ALIASES, current_name
from expkit.config.instantiate import check_target_name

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


def test_checks_before_a_launch_know_every_old_name():
    names = [old for old in ALIASES if ":" in old]
    names += [f"{path}:{name}" for path, known in (DOCUMENTED | PUBLIC_HOMES).items() for name in known]
    for name in (f"expkit.{name}" for name in names):
        check_target_name(name, "model", [], must_exist=True)
        assert pkgutil.resolve_name(current_name(name.replace(":", "."))) is pkgutil.resolve_name(name)
    with pytest.raises(ek.ConfigError, match="has no `build_optimiser`"):
        check_target_name("expkit.train.optimizers.build_optimiser", "model", [], must_exist=True)


@pytest.mark.parametrize("how", ["entry", "file", "function"])
def test_fit_is_recognised_under_its_old_name(how, configs, project):
    fitting = module("train.fitting")
    (project / "old.py").write_text("from expkit.train.fitting import fit\n\ndef main(job):\n    fit(job)\n")
    entry = {"entry": ["run.entry=expkit.train.fitting:fit"], "file": ["run.entry=old.py:main"], "function": []}[how]
    function = None if entry else lambda job: fitting.fit(job)
    with pytest.raises(ek.ConfigError, match=r"train\.steps"):
        ek.launch("digits.yaml", function, overrides=[*entry, "train.steps=many"])
