"""From the cells of a real kernel to a script that gives the same weights."""

import subprocess
import sys
from pathlib import Path

import pytest
from helpers import assert_same_run, cli, plain_environment
from live_kernel import Kernel

import expkit as ek

CELLS = [
    "import os, sys, torch, expkit as ek\nfrom torch import nn\nos.environ['TOKEN'] = 'hunter2'\n%pwd",
    "sys.path.append('lib')\nfrom layers import activation\nunrelated = open('/dev/null')",
    "torch.manual_seed(3)\nwidth = 4\npoints = torch.randn(64, 2)  # the inputs\npoints.mul_(2)\nprint(points.shape)",
    "width = 8\nsizes = []\nfor n in (2, width):\n    sizes.append(n)",
    "class Net(nn.Module):\n    def forward(self, x): raise NotImplementedError('an early draft')",
    """
# Two layers.
class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(*sizes), activation(), nn.Dropout(0.2), nn.Linear(width, 1))

@torch.enable_grad()
def fit_squares(job, power):
    model = job.wrap(Net())
    opt = torch.optim.SGD(model.parameters(), job.cfg.lr, job.cfg.momentum)
    job.track(opt=opt)
    job.on_change("lr", lambda lr: opt.param_groups[0].update(lr=lr))
    for x in job.batches(points, batch_size=8, steps=job.cfg.steps):
        job.backward(loss := (model(x) - x.pow(power).sum(1, True) + noise).square().mean())
        job.update(opt, clip_norm=1)
        job.log(loss=loss)
""",
]
LAUNCH = """
cfg = {"lr": 0.01, "momentum": 0.5, "steps": 10**9}
run = ek.launch(cfg, lambda job: fit_squares(job, 2), nproc=2)
width = 1000
"""


@pytest.fixture
def kernel(project):
    Path("lib").mkdir()
    Path("lib/layers.py").write_text("from torch.nn import Tanh as activation")
    Path("unused.py").touch()
    kernel = Kernel(project)
    for cell in CELLS:
        kernel.run(cell)
    yield kernel
    kernel.close()


def rerun(command, folder):
    subprocess.run([*command, "--dir", folder], check=True, env=plain_environment(), cwd=Path(folder).parent)
    return ek.open_run(folder)


def test_script_repeats_the_run_with_its_edits(kernel, project):
    kernel.run("noise = 0.5")
    kernel.client.execute_interactive("1 / 0\nnoise = 7.0", output_hook=lambda message: None)
    kernel.run(LAUNCH)
    kernel.close()
    (run,) = ek.runs()
    run.set("lr=0.02")
    run.pause()
    run.resume("momentum=0.9", f"steps={run.step + 5}").wait()
    assert cli("export", "script", run.name, "out").stderr == ""
    Path("lib/layers.py").unlink()

    script = Path("out/train.py").read_text()
    order = ["manual_seed(3)", "# the inputs", "mul_(2)", "width = 8", "sizes.append", "# Two layers.", "noise = 0.5"]
    assert sorted(order, key=script.index) == order
    assert not [
        word for word in ("hunter2", "unrelated", "draft", "print", "= 4", "1000", "7.0", "launch") if word in script
    ]
    assert not any(b"hunter2" in path.read_bytes() for path in run.dir.rglob("statements.json"))
    assert sorted(path.name for path in Path("out").iterdir()) == ["config.yaml", "layers.py", "train.py"]
    assert_same_run(rerun([sys.executable, project / "out/train.py"], project / "again"), run)
    assert "already holds train.py" in cli("export", "script", run.name, "out", check=False).stderr


def test_value_that_is_not_recreated_is_named_and_stored(kernel, project):
    kernel.run("import random\nnoise = random.random()")
    kernel.run("def shift(): points.add_(1)\nshift()")
    kernel.run(LAUNCH.replace("10**9", "6"))
    (run,) = ek.runs()
    run.wait()
    with pytest.warns(UserWarning, match="seed what is random") as caught:
        run.export_script("out")
    assert {"`points`", "`noise`"} == {word for word in str(caught[0].message).split() if word[0] == "`"}
    assert_same_run(rerun([sys.executable, "-m", "expkit", "train", "config.yaml"], project / "out/again"), run)


def test_config_with_classes_from_cells(kernel, project):
    kernel.run("""
class Regress(ek.Task):
    def train_step(self, model, batch): return model(batch).square().mean()
def data(): return points
cfg = {"model": {"_target_": "Net"}, "data": {"train": {"_target_": "__main__.data"}},
       "train": {"steps": 4, "task": {"_target_": "Regress"}}}
(run := ek.launch(cfg, nproc=2)).wait()
run.export_script("out")
""")
    assert "Warning" not in str(kernel.outputs)
    (run,) = ek.runs()
    assert_same_run(rerun([sys.executable, "train.py"], project / "out/again"), run)


def test_sweep_outlives_its_kernel(kernel):
    kernel.run("noise, cfg = 0.0, {'lr': 0.1, 'momentum': 0, 'steps': 3}")
    kernel.run("s = ek.sweep(cfg, lambda job: fit_squares(job, 2), grid={'lr': [0.1, 0.2, 0.3]}, parallel=1)")
    sweep = ek.open_sweep(kernel.run("print(s.name)").strip())
    kernel.close()
    assert [(run.status, run.step) for run in sweep.wait()] == [("finished", 3)] * 3
