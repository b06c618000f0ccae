"""Imports point the right way."""

import ast
import subprocess
import sys

import pytest
from helpers import REPO, plain_environment


def imports(path):
    """(module, whether it is imported as the file loads) for each import."""
    package = path.relative_to(REPO).parts[:-1]
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, node in tree.body) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            yield from ((".".join(filter(None, [*base, node.module, a.name])), node in tree.body) for a in node.names)


ROOMS = ["config", "store", "job", "train", "launcher", "control", "views", "cli", "examples"]


@pytest.mark.parametrize("room", ROOMS)
def test_imports_point_down(room):
    paths = sorted((REPO / "expkit" / room).rglob("*.py"))
    assert paths and {path.name for path in (REPO / "expkit").glob("[a-z]*/")} == set(ROOMS)
    for path in paths:
        for name, eager in imports(path):
            top, inner = [*name.split("."), ""][:2]
            if top == "expkit" and inner in ROOMS[ROOMS.index(room) + 1 :]:
                assert (room, path.stem, inner, eager) == ("control", "run", "views", False), f"{path}: {name}"
            assert room == "views" or top not in ("ipywidgets", "bqplot", "IPython"), f"{path}: {name}"
            assert top != "torch" or not (room == "config" or (room == "store" and eager)), f"{path}: {name}"


def test_no_submodule_shadows_a_public_name():
    import expkit

    assert not set(dir(expkit)) & {path.stem for path in (REPO / "expkit").iterdir()}


def test_launching_and_looking_import_neither_torch_nor_widgets(configs):
    script = """
import sys, expkit as ek, expkit.cli.main, expkit.cli.progress
run = ek.launch("digits.yaml", overrides=["train.steps=2", "run.devices=cpu"])
run.wait(), run.metrics(), run.config, run.best.metrics, ek.runs(), repr(run)
assert not {"torch", "ipywidgets", "bqplot", "IPython"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=plain_environment())
