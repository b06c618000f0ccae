"""The notebooks run, the package is their export, and imports point the right way."""

import ast
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from helpers import REPO, plain_environment
from notebooks import run_notebook

BIN = Path(sys.executable).parent
NOTEBOOKS = sorted(path for path in (REPO / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: str(path.relative_to(REPO / "nbs")))
def test_notebook(path, project):
    if path.stem == "gpt2":
        from hub import require_model

        require_model()
    passed, output = run_notebook(path, REPO, project)
    assert passed, output


def test_failing_notebook_is_noticed(project):
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("1 / 0")]), path := project / "bad.ipynb")
    shutil.copy(REPO / "pyproject.toml", project)
    passed, output = run_notebook(path, project, project)
    assert not passed and "ZeroDivisionError" in output


def sources(root):
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*.py")}


def test_package_is_the_export_of_the_notebooks(project):
    shutil.copytree(REPO / "nbs", project / "nbs")
    shutil.copy(REPO / "pyproject.toml", project)
    subprocess.run([BIN / "nbdev-export"], check=True)
    exported, committed = sources(project / "expkit"), sources(REPO / "expkit")
    assert len(exported) > 50
    assert [name for name in sorted({*exported, *committed}) if exported.get(name) != committed.get(name)] == []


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
    paths = sorted((REPO / "expkit" / room).glob("*.py"))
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
import sys, expkit as ek, expkit.cli.main, expkit.cli.following
run = ek.launch("digits.yaml", overrides=["train.steps=2", "run.devices=cpu"])
run.wait(), run.metrics(), run.config, run.best.metrics, ek.runs(), repr(run)
assert not {"torch", "ipywidgets", "bqplot", "IPython"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=plain_environment())
