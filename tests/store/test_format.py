"""Run folders of every format version open, and resume, in this release."""

import json
import os
import shutil
import sys

import pytest
import torch
from helpers import REPO, curves

import expkit as ek
from expkit.store.media import list_media
from expkit.store.run_folder import FORMAT, RunFolder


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
    assert [item.path.read_text() for item in list_media(RunFolder(stored.dir))] == ["step 4"]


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


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the functions were pickled by Python 3.11")
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_stored_run_from_cells_ends_as_it_would_have_in_its_release(strategy, project, monkeypatch):
    """Three ranks, stopped in mid-epoch. Beside each lies what its release made of the same run, unbroken."""
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")  # as when it was stored: no kernel depends on the processor
    stored = REPO / "tests/data/format-1-cells"
    unbroken = json.loads((stored / f"{strategy}-unbroken.json").read_text())
    same_kernels = (unbroken["torch"], unbroken["machine"]) == (torch.__version__, os.uname().machine)
    tolerance = 0 if same_kernels else 1e-4

    run = ek.open_run(shutil.copytree(stored / strategy, project / "stored"))
    assert (run.status, run.step) == ("stopped", 4)
    replayed = run.fork(step=2)  # from the start, with no checkpoint to go by
    for each in (replayed, run.resume()):
        each.wait()
        state = each.last.load()
        for part in ("model", "ema"):
            expected = {name: torch.tensor(values) for name, values in unbroken[part].items()}
            torch.testing.assert_close(state[part], expected, rtol=0, atol=tolerance)
        assert list(each.metrics()["train/loss"]) == pytest.approx(unbroken["loss"], rel=0, abs=tolerance)
