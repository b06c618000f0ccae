"""The notebooks run, and the package is their export."""

import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from helpers import REPO
from notebooks import run_notebook

BIN = Path(sys.executable).parent
NOTEBOOKS = sorted(path for path in (REPO / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)


def case_of(path):
    name = path.relative_to(REPO / "nbs")
    trains_models = name.parts[0] in ("index.ipynb", "tutorials", "examples")
    return pytest.param(path, id=str(name), marks=[pytest.mark.slow] if trains_models else [])


@pytest.mark.timeout(900)
@pytest.mark.parametrize("path", [case_of(path) for path in NOTEBOOKS])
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
