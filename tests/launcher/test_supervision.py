"""The rules that keep the supervisor's parts apart."""

import ast
import collections
import dataclasses
import subprocess
import sys
from pathlib import Path

import expkit
from expkit.job import commands
from expkit.job.commands.base import ImmediateCommand
from expkit.launcher.plan import plan_next
from expkit.launcher.supervision.commands import CommandDispatcher, CommandInbox
from expkit.launcher.supervision.status_writer import StatusWriter
from expkit.store.commands import send_command
from expkit.store.run_folder import RunFolder

PACKAGE = Path(expkit.__file__).parent


def test_only_the_status_writer_writes_the_status():
    writers = set()
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            imported = isinstance(node, ast.alias) and node.name == "write_status"
            if imported or (isinstance(node, ast.Attribute) and node.attr == "write_status"):
                writers.add(str(path.relative_to(PACKAGE)))
    assert writers == {"launcher/supervision/status_writer.py"}, "Add a method to StatusWriter instead."


def test_new_command_reaches_the_ranks_with_no_change_in_the_supervisor(tmp_path, monkeypatch):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Greet(ImmediateCommand):
        action = "greet"
        name: str

        def execute(self, target):
            return {}

    monkeypatch.setattr(commands, "COMMANDS", [*commands.COMMANDS, Greet])
    folder = RunFolder(tmp_path)
    folder.write_info(config="run: {devices: cpu}", pins={})
    plan = plan_next(folder)
    inbox = CommandInbox(StatusWriter(plan, lock=-1), signals=collections.deque())
    request_id = send_command(folder, "greet", name="you")

    first = CommandDispatcher(plan, inbox, send=print, dump_stacks=str)
    for command in first.receive():
        first.enqueue(command)
    sent = []
    after_restart = CommandDispatcher(plan, inbox, send=sent.append, dump_stacks=str)
    after_restart.dispatch(allow_edits=False)
    assert sent == [{"action": "greet", "name": "you", "ticket": request_id}]


def test_queued_supervisor_and_scripts_runner_import_no_torch():
    script = """
import sys, expkit.launcher.supervision.supervisor, expkit.launcher.script.runner
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
