"""The manual matches the product."""

import ast
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import REPO

import expkit as ek


@pytest.mark.slow
def test_readme_examples_run(configs):
    Path("readme.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", (REPO / "README.md").read_text(), re.S)))
    subprocess.run([sys.executable, "readme.py"], check=True)
    assert [(run.status, run.step) for run in ek.runs()] == [("finished", 1000), ("finished", 400)]


def test_every_public_name_and_command_is_documented():
    from expkit.cli.main import make_app

    names, commands = (REPO / "docs/contributing.md").read_text(), (REPO / "docs/command-line.md").read_text()
    assert [name for name in dir(ek) if f"`{name}`" not in names or not getattr(ek, name).__doc__] == []
    known = [command.name or command.callback.__name__ for command in make_app().registered_commands]
    assert [name for name in known if f"`{name} " not in commands] == []


def test_settings_page_is_current():
    assert runpy.run_path(str(REPO / "docs/settings.py"))["page"]() == (REPO / "docs/settings.md").read_text()


def test_links_lead_somewhere():
    for page in [REPO / "README.md", *(REPO / "docs").glob("*.md")]:
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


def test_architecture_page_names_what_exists():
    defined = set()
    for path in (REPO / "expkit").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                defined.add(node.name)
                defined.update(f"{node.name}.{inner.name}" for inner in node.body if isinstance(inner, ast.FunctionDef))
    page = (REPO / "docs/architecture.md").read_text()
    named = re.findall(r"`([A-Z][a-z]\w+(?:\.\w+)?|[a-z]+_[a-z_]+)`", page)
    assert len(named) > 40 and [name for name in named if name not in defined] == []
