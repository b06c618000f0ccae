"""The views, as a user meets them."""

from pathlib import Path

import pytest
from helpers import until
from lab import open_lab
from omegaconf import OmegaConf
from playwright.sync_api import expect

import expkit as ek


@pytest.fixture
def paced(configs):
    """The digits config with a step that mostly waits, as one on a GPU does. That leaves the cores to the browser."""
    Path("pace.py").write_text("import time\nclass Pace:\n    def on_step(self, *_): time.sleep(0.02)")
    cfg = ek.load_config(configs / "digits.yaml", {"train": {"callbacks": [{"_target_": "pace.Pace"}]}})
    OmegaConf.save(cfg, configs / "digits.yaml")


def last_step_drawn(output):
    """Of the first chart's curves, in the browser's own model."""
    lines = output.locator(".bqplot").first.locator("path.line")
    return lines.evaluate_all("paths => Math.max(...paths.map(path => +path.__data__.values.at(-1)?.x || 0))")


def test_edit_launch_watch_and_stop(project, paced):
    cells = [
        "import expkit as ek\neditor = ek.ConfigEditor(ek.load_config('configs/digits.yaml'), nproc=2)\neditor",
        "import os, time\nprint('busy')\nwhile not os.path.exists('free'): time.sleep(0.05)",
    ]
    with open_lab(project, cells) as lab:
        output = lab.run_cell(0)
        output.get_by_label("lr", exact=True).fill("2e-3")
        output.get_by_label("steps", exact=True).fill("1e7")
        expect(output.locator(".ek-changed")).to_have_count(2)
        output.get_by_role("button", name="Launch").click()
        expect(output.locator(".ek-state")).to_have_text("running")
        (run,) = ek.runs()
        assert (run.config.optim.lr, run.config.train.steps, run.config.run.nproc) == (2e-3, 10**7, 2)

        expect(lab.run_cell(1)).to_contain_text("busy")
        step = run.step
        until(lambda: last_step_drawn(output) > step + 100)
        expect(output.locator(".ek-best").last).to_contain_text("best")
        expect(output).to_contain_text("steps/s")
        Path("free").touch()

        output.get_by_role("button", name="Save", exact=True).click()
        expect(output).to_contain_text("Saved step")
        output.get_by_role("button", name="Stop").click()
        expect(output.locator(".ek-state")).to_have_text("stopped")
        assert run.status == "stopped" and run.last.step == run.step
        until(lambda: last_step_drawn(output) == run.step)
        output.get_by_role("button", name="Resume").click()
        expect(output.locator(".ek-state")).to_have_text("running")


STEERING = [
    "import expkit as ek, threading\nfrom expkit.examples.digits import Mlp",
    "run = ek.launch('configs/digits.yaml', nproc=2, overrides=['train.steps=1e7'])\nrun",
    "model = Mlp(128)\nrun = ek.runs()[0]\nrun",
    "ek.compare(ek.runs())",
    "ek.runs()",
    "ek.ConfigEditor(run)",
    "print('views:', sum(thread.name == 'expkit-view' for thread in threading.enumerate()))",
]


def click_chart(output, fraction):
    (chart := output.locator(".bqplot").first).scroll_into_view_if_needed()
    chart.locator(".bar").nth(int(160 * fraction)).click()


def test_steer_restart_the_kernel_fork_and_compare(project, paced):
    with open_lab(project, STEERING, size=(1200, 2600)) as lab:
        lab.run_cell(0)
        live = lab.run_cell(1).locator(".ek").first
        expect(live).to_contain_text("Without a restart: optim.lr")
        (run,) = ek.runs()
        until(lambda: run.step > 150)
        live.get_by_placeholder("key=value").fill("optim.lr=1e-2")
        live.get_by_role("button", name="Set", exact=True).click()
        expect(live).to_contain_text("The new values hold from step")
        (edit,) = run.edits
        expect(live.locator(".bqplot").first.locator("text.label")).to_have_text("lr")
        assert edit.new == 1e-2 and run.logs(0).count("Starting at step") == 1

        lab.restart_kernel()
        until(lambda: "ek.open_run" in live.evaluate("view => getComputedStyle(view, '::before').content"))
        lab.run_cell(0)
        live = lab.run_cell(2).locator(".ek").first
        expect(live).to_contain_text("Resources")
        live.get_by_role("button", name="Pause").click()
        expect(live.locator(".ek-state").first).to_have_text("paused")
        until(lambda: last_step_drawn(live) == run.step)
        click_chart(live, 0.1)
        expect(live).to_contain_text("Reaching step")
        step = int(live.get_by_label("at step").input_value())
        assert 0.08 < step / run.step < 0.12
        expect(live.locator(".ek-readout").first).to_contain_text(
            f"{run.metrics()['train/loss'][step]:.5g} at step {step:,}"
        )
        live.get_by_placeholder("key=value").fill(f"optim.lr=1e-4 train.steps={step + 50}")
        live.get_by_role("button", name="Fork", exact=True).click()
        expect(live.locator(".ek .ek-finished")).to_be_visible()
        fork = ek.runs()[1]
        assert fork.parent == (run.name, step) and fork.config.optim.lr == 1e-4
        assert fork.metrics()["train/loss"].loc[: step + 1].equals(run.metrics()["train/loss"].loc[: step + 1])

        live.get_by_label("Load into").select_option("model")
        live.get_by_role("button", name="load", exact=True).first.click()
        expect(live).to_contain_text(f"`model` has the weights of step {run.step}")
        live.get_by_role("button", name="pin", exact=True).first.click()
        until(lambda: run.last.pinned)

        both = lab.run_cell(3).locator(".ek").first
        expect(both.locator("table")).to_contain_text("optim.lr")
        expect(both.locator(".ek-chart").first).to_contain_text(fork.name)
        both.get_by_label("Log scale").check()
        both.get_by_role("button", name="Zoom").click()
        box = both.locator(".bqplot .selector").first.bounding_box()
        lab.drag((box["x"] + box["width"] * 0.2, box["y"] + 50), (box["x"] + box["width"] * 0.5, box["y"] + 50))
        until(lambda: 0.4 * run.step < last_step_drawn(both) < 0.6 * run.step)

        table = lab.run_cell(4).locator(".ek").first
        expect(table.locator("tr")).to_have_count(3)
        table.get_by_placeholder("Filter").fill("optim.lr<0.001")
        expect(table.locator("tr").nth(1)).to_contain_text(f"{run.name}@{step}")
        expect(table.locator("tr")).to_have_count(2)

        editor = lab.run_cell(5)
        expect(editor.locator(".ek-field", has=lab.page.get_by_label("lr", exact=True))).to_contain_text("live")
        editor.get_by_label("dropout").fill("0.3")
        expect(editor.locator(".ek-changed")).to_contain_text("restarts")
        editor.get_by_role("button", name="Apply").click()
        expect(editor).to_contain_text(f"hold from step {run.step + 1:,}")
        assert (run.config.model.dropout, run.status) == (0.3, "paused")

        # A cell that is run again replaces its view, and a closed dashboard takes the comparison inside it along.
        expect(lab.run_cell(4).locator(".ek").first.get_by_placeholder("Filter")).to_have_value("")
        live.get_by_role("button", name="close").first.click()
        expect(lab.run_cell(6)).to_contain_text("views: 2")


FAILING = """
import expkit as ek
def train(job):
    for _ in job.batches(range(9), batch_size=1):
        job.log({"<img src=x onerror=alert(1)>": 1 / job.step})
        job.log_image("picture", [[0.0, 1.0]])
        assert job.step < 5, "<b>planted</b>"
run = ek.launch({}, train)
run
"""


def test_failure_is_shown_as_text_and_a_saved_notebook_keeps_a_still_view(project):
    with open_lab(project, [FAILING]) as lab:
        output = lab.run_cell(0)
        live, still = output.locator(".ek"), output.locator("[class^=ek-still]")
        expect(live.locator(".ek-error")).to_have_text("Rank 0 raised AssertionError: <b>planted</b>")
        expect(live).to_contain_text("assert job.step < 5")
        expect(live).to_contain_text("<img src=x onerror=alert(1)>")
        expect(live.locator("img")).to_have_count(1)
        expect(still).to_contain_text("failed")
        expect(still).to_be_hidden()
        lab.page.set_viewport_size({"width": 560, "height": 1600})
        until(lambda: (box := live.locator(".bqplot").first.bounding_box())["x"] + box["width"] < 560)

        lab.command("docmanager:save")
        until(lambda: "image/png" in Path("test.ipynb").read_text())
        lab.page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        lab.page.reload()
        expect(still.locator("img")).to_be_visible()


CONFIG = """# My settings
lr: 3e-4  # keep it small
flag: false
"<i>key</i>": <b>value</b>
twice: ${lr} and ${flag}
run:
  precision: fp32
"""


def test_editor(project):
    Path("configs").mkdir()
    Path("configs/mine.yaml").write_text(CONFIG)
    Path("configs/other.yaml").write_text("depth: 3")
    with open_lab(project, ["import expkit as ek\nek.ConfigEditor('mine.yaml', lambda job: None)"]) as lab:
        output = lab.run_cell(0)
        lr, launch = output.get_by_label("lr", exact=True), output.get_by_role("button", name="Launch")
        expect(output.get_by_label("<i>key</i>")).to_have_value("<b>value</b>")
        lr.fill("0,001")
        expect(output.locator(".ek-invalid")).to_contain_text("decimal point")
        expect(launch).to_be_disabled()
        lr.fill("1e-2")
        output.get_by_label("flag").check()
        output.get_by_label("precision").select_option("bf16")
        expect(output).to_contain_text("= '0.01 and True'")
        expect(launch).to_be_enabled()

        output.get_by_role("tab", name="YAML").click()
        text = CONFIG.replace("3e-4 ", "0.01 ").replace("false", "true").replace("fp32", "bf16")
        expect(output.locator("textarea")).to_have_value(text)
        output.locator("textarea").fill(text.replace("0.01", "0.25"))
        output.get_by_role("tab", name="Changes").click()
        expect(output.locator(".ek-command")).to_have_text(
            "expkit train configs/mine.yaml lr=0.25 flag=true run.precision=bf16"
        )
        output.get_by_role("tab", name="Form").click()
        expect(lr).to_have_value("0.25")

        output.get_by_placeholder("Search").fill("precis")
        expect(output.locator(".ek-field")).to_have_count(1)
        output.get_by_role("button", name="reset", exact=True).click()
        expect(output.get_by_label("run.precision")).to_have_value("fp32")
        output.get_by_role("button", name="Save file").click()
        expect(output).to_contain_text("Saved mine.yaml")
        assert Path("configs/mine.yaml").read_text() == CONFIG.replace("3e-4", "0.25").replace("false", "true")

        output.get_by_placeholder("Search").fill("")
        output.locator("select").first.select_option("other.yaml")
        output.get_by_role("button", name="Open").click()
        expect(output.get_by_label("depth")).to_have_value("3")
        assert output.locator("b, i:not(.fa)").filter(has_text="e").count() == 0
