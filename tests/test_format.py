"""Run folders of every format version open, and resume, in this release."""

import json
import shutil

import pytest
import torch
from helpers import REPO, curves

import expkit as ek
from expkit.store.folder import FORMAT, Folder
from expkit.store.media import list_media


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, project):
    """A run of 2 ranks that finished after 4 steps, and was given 2 more with a new rate."""
    return ek.open_run(shutil.copytree(REPO / f"tests/data/format-{request.param}", project / "stored"))


def test_it_opens(stored):
    assert (stored.status, stored.step, stored.config.optim.lr) == ("finished", 6, 0.05)
    assert [(edit.step, edit.key) for edit in stored.edits] == [(5, "optim.lr"), (5, "train.steps")]
    assert list(stored.metrics()["train/lr"]) == [0.1] * 4 + [0.05] * 2
    assert stored.wait()["val/loss"] == stored.last.metrics["val/loss"] == stored.metrics()["val/loss"][6]
    assert [c.load()["model"]["0.weight"].shape for c in stored.checkpoints] == [(4, 2)] * 2
    assert [item.path.read_text() for item in list_media(Folder(stored.dir))] == ["step 4"]


def test_it_resumes_as_its_code_would_run_today(stored, project):
    stored.resume("train.steps=9").wait()
    shutil.copytree(stored.dir / "code/0/project", project, dirs_exist_ok=True)
    (fresh := ek.launch("tiny.yaml")).wait()
    fresh.resume("train.steps=9", "optim.lr=0.05").wait()
    # Other hardware or another torch rounds differently.
    torch.testing.assert_close(stored.last.load()["model"], fresh.last.load()["model"], rtol=0, atol=2e-3)
    assert list(curves(stored)["train/loss"]) == pytest.approx(list(curves(fresh)["train/loss"]), abs=2e-3)


def test_newer_format_is_turned_away(stored):
    info = json.loads((stored.dir / "run.json").read_text())
    (stored.dir / "run.json").write_text(json.dumps({**info, "format": FORMAT + 1}))
    with pytest.raises(ek.RunError, match="Upgrade"):
        ek.open_run(stored.dir)
