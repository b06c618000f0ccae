"""The charts, in a real browser. test_jupyter.py has what depends on a kernel."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect
from screen import Chart, assert_fits, open_tab, press
from written_runs import MARKUP, WrittenRun, noisy_loss

import expkit as ek
from expkit.control.backends.base import run_lock
from expkit.store.journal import append_journal
from expkit.store.metrics import MetricWriter
from expkit.store.status import Status, write_status
from expkit.views.panels import config_diff

pytestmark = pytest.mark.xdist_group("charts")


def test_tooltip_snaps_to_a_spike_cursors_are_linked_and_any_click_picks(show):
    loss = noisy_loss(50_000)
    loss[31_416] = 900
    loss[40_000:] = np.nan
    sparse = {step: 1000 / step for step in range(5000, 50_001, 5000)}
    curves = {"train/loss": loss, "val/loss": sparse, MARKUP: noisy_loss(50_000), "perf/steps_per_second": {1: 2.0}}
    view = show(WrittenRun("a", curves=curves).run)
    other, chart = Chart(view, MARKUP), Chart(view, "loss")
    assert 2 < chart.plot["y"][1] < 4, "one spike does not flatten the curve"

    chart.hover(31_000)
    tooltip = view.get_by_role("tooltip")
    expect(tooltip).to_contain_text("step 31,417")
    expect(tooltip.locator("tr")).to_have_text(["train/loss900", "val/loss0.033333at step 30,000"])
    expect(other.element.locator(".ek-cursor")).to_be_visible()
    chart.hover(40_300)
    expect(tooltip).to_contain_text("step 40,001")

    picked = view.get_by_label("Picked step")
    box = other.element.locator(".ek-plot").bounding_box()
    steps = []
    for across, down in [(0.02, 0.5), (0.3, 0.02), (0.5, 0.98), (0.7, 0.5), (0.99, 0.3)]:
        view.page.mouse.click(box["x"] + across * box["width"], box["y"] + down * box["height"])
        steps.append(int(picked.input_value()))
    assert steps == sorted(set(steps)) and steps[0] < 1000 and steps[-1] > 49_000
    expect(view).to_contain_text(f"Reaching step {steps[-1]:,}")
    expect(view.get_by_role("figure", name="perf/steps_per_second")).to_contain_text("steps/s")

    press(view, "Clip outliers")
    chart.until(lambda plot: plot["y"][1] > 900)
    press(view, "Log y")
    press(view, "Log x")
    chart.until(lambda plot: plot["logX"] and plot["logY"] and 0 < plot["y"][0] < 0.02)
    press(view, "Log x")
    press(view, "By time")
    chart.until(lambda plot: 25_000 < plot["x"][1] < 26_000)
    assert_fits(view)


def test_zoom_fetches_the_detail_and_outlasts_updates_and_a_rewind(show):
    values = noisy_loss(100_000)
    written = WrittenRun("a", curves={"loss": values, "other": values})
    view = show(written.run)
    other, chart = Chart(view, "other"), Chart(view, "loss")
    assert len(chart.plot["lines"]["loss"]["steps"]) <= 802
    chart.drag((50_000, 0.5), (56_000, 0.5))
    chart.until(lambda plot: plot["x"][0] > 49_000)
    chart.drag((52_000, 0.3), (53_500, 0.7))
    plot = chart.until(lambda plot: set(np.diff(plot["lines"]["loss"]["steps"])) == {1})
    line = plot["lines"]["loss"]
    assert line["values"] == values[np.array(line["steps"], int) - 1].tolist()
    assert plot["y"][1] < max(line["values"])
    assert other.until(lambda each: each["x"] == plot["x"])["y"][1] > max(line["values"]), "y is the chart's own"

    written.log({"loss": [7.0] * 500})
    expect(chart.element.locator(".ek-chart-legend")).to_have_text("7")
    assert (chart.plot["x"], chart.plot["y"]) == (plot["x"], plot["y"])

    append_journal(written.folder, {"attempt": 1, "step": 52_501, "ranks": 1})
    MetricWriter(written.folder, 1, 0, 0).write(range(52_501, 60_001), ["loss"] * 7500, [0.25] * 7500, [0] * 7500)
    chart.until(lambda plot: plot["lines"]["loss"]["values"][-500:] == [0.25] * 500)
    view.page.mouse.dblclick(*chart.pixel(53_000))
    chart.until(lambda plot: plot["x"][0] <= 0 and plot["lines"]["loss"]["steps"][-1] == 60_000)
    expect(view.get_by_label("Picked step")).to_have_value("")


@pytest.mark.parametrize("look", ["light"])
def test_clipping_keeps_the_start_of_a_healthy_run(show):
    steps = np.arange(20_000)
    loss = (0.1 + 2.2 * np.exp(-steps / 100)) * np.random.default_rng(0).lognormal(0, 0.1, len(steps))
    loss[9000] = 50
    assert loss[0] < Chart(show(WrittenRun("a", curves={"loss": loss}).run), "loss").plot["y"][1] < 4


def test_a_chart_stays_as_it_is_when_validation_joins_it(show):
    written = WrittenRun("a", curves={"train/loss": noisy_loss(100), "value/loss": [1.0]})
    view = show(written.run)
    chart = Chart(view, "train/loss")
    chart.tool("pin")
    chart.drag((50, 0.3), (50, 0.7))
    zoom = chart.until(lambda plot: plot["y"][1] < 2)["y"]
    written.log({"val/loss": [0.5]})
    plot = Chart(view, "loss").until(lambda plot: list(plot["lines"]) == ["train/loss", "val/loss"])
    assert plot["y"] == zoom and "pinned" in view.locator(".ek-fold").first.inner_text()


def test_smoothing_keeps_the_raw_curve_and_neither_lags_nor_bends_a_sparse_one(show):
    steps = np.arange(1, 20_001)
    trend = 10 - steps / 2500
    skewed = trend + np.random.default_rng(0).exponential(size=len(steps)) - 1
    sparse = {step: float(step % 3) for step in range(400, 20_001, 400)}
    written = WrittenRun("a", curves={"train/loss": skewed, "val/loss": sparse, "lr": np.where(steps < 8193, 1.0, 0.1)})
    written.edit(8193, "lr", 1.0, 0.1)
    view = show(written.run)
    view.get_by_label("Smooth").fill("0.5")
    lines = Chart(view, "loss").until(lambda plot: plot["lines"]["train/loss"]["smoothed"])["lines"]
    dense = lines["train/loss"]
    assert np.abs(np.array(dense["smoothed"]) - trend[np.array(dense["steps"], int) - 1]).max() < 0.25
    assert np.std(np.diff(dense["values"])) > 2
    assert lines["val/loss"]["smoothed"] == pytest.approx(list(sparse.values()))
    rate = Chart(view, "lr").until(lambda plot: plot["lines"]["lr"]["smoothed"])["lines"]["lr"]
    assert rate["smoothed"] == pytest.approx(rate["values"])


def test_comparison_hides_runs_marks_their_edits_and_shows_the_values_that_held(show):
    first = WrittenRun("first", {"lr": 0.1, "same": 1}, {"loss": noisy_loss(1000)})
    second = WrittenRun(MARKUP, {"lr": 0.1, "same": 1}, {"loss": noisy_loss(800, 1)})
    first.edit(600, "lr", 0.1, 0.5)
    second.edit(200, "lr", 0.1, 0.5)
    second.edit(900, "same", 1, 2)  # planned, and never reached
    view = show(first.run, second.run)
    chart = Chart(view, "loss")
    colours = [line["colour"] for line in chart.plot["lines"].values()]
    assert chart.plot["marks"] == [[200, colours[1]], [600, colours[0]]] and len(set(colours)) == 2
    chart.hover(600)
    expect(view.get_by_role("tooltip")).to_contain_text(MARKUP)
    expect(view.get_by_role("tooltip")).to_contain_text("lr: 0.1 → 0.5, from step 600")

    def differences():
        texts = open_tab(view, "Config").locator("td").all_inner_texts()
        open_tab(view, "Charts")
        return texts

    assert differences() == ["first", "0.1, 0.5 from step 600", MARKUP, "0.1, 0.5 from step 200"]
    chart.drag((300, 0.5), (500, 0.5))
    assert chart.until(lambda plot: plot["x"][0] > 250)["marks"] == []
    assert differences() == ["first", "0.1", MARKUP, "0.5"]
    press(view, "Reset zoom")
    press(view, "first")
    assert chart.until(lambda plot: list(plot["lines"]) == [MARKUP])["marks"] == [[200, colours[1]]]
    assert_fits(view)


@pytest.mark.parametrize("look", ["light"])
def test_comparison_shows_the_edit_that_a_live_fork_has_yet_to_reach(show):
    parent = WrittenRun("parent", {"lr": 0.1}, {"loss": noisy_loss(1000)})
    fork = WrittenRun("fork", {"lr": 0.1}, {"loss": noisy_loss(100)})
    fork.edit(600, "lr", 0.1, 0.5)
    with run_lock(fork.folder):
        write_status(fork.folder, Status(state="running", step=100))
        tab = open_tab(show(parent.run, fork.run), "Config")
        expect(tab).to_contain_text("0.1, 0.5 from step 600")
        assert "0.1, 0.5 from step 600" in config_diff(ek.compare(parent.run, fork.run))
    expect(tab).to_contain_text("The configs are the same")


@pytest.mark.parametrize("look", ["light"])
def test_lightnings_names_share_a_chart_and_a_new_section_is_listed_by_key(show):
    names = ["train/loss", "val/loss", "train_acc", "train_loss_epoch", "train_loss_step", "val_acc", "val_loss"]
    written = WrittenRun("a", curves={name: [1.0, 2.0] for name in names})
    append_journal(written.folder, {"step": 2, "live": True, "edits": [{"key": "optim", "new": {"lr": 0.5}}]})
    view = show(written.run)
    expect(Chart(view, "acc").element.locator(".ek-legend-entry")).to_have_text(["train2", "val2"])
    labels = ["train step2", "val2", "train epoch2"]
    expect(Chart(view, "loss").element.locator(".ek-legend-entry")).to_have_text(labels)
    expect(open_tab(view, "Config").get_by_role("cell", name="optim.lr")).to_be_visible()


@pytest.mark.parametrize("look", ["light"])
def test_stall_shows_in_the_table_and_in_the_header(show):
    written = WrittenRun("a", curves={"loss": [1.0]})
    with run_lock(written.folder):
        write_status(written.folder, Status(state="running", step=1, stall="No progress for 3 s."))
        expect(show().locator(".ek-run-line .ek-state")).to_have_text("stalled")
        view = show(written.run)
        expect(view.locator(".ek-headline:visible .ek-state")).to_have_text("stalled")
        expect(view).to_contain_text("Stop kills it after")


def test_enlarging_and_saving(show, page):
    values = noisy_loss(5000)
    view = show(WrittenRun("a", curves={'=a,"b"': values, "other": [1.0], "third": [1.0]}).run)
    chart = Chart(view, '=a,"b"')
    small = chart.element.bounding_box()
    with page.expect_download() as saved:
        chart.tool("CSV")
    table = pd.read_csv(saved.value.path(), dtype=str)
    assert list(map(float, table["value"])) == values.tolist() and set(table["metric"]) == {'\'=a,"b"'}
    with page.expect_download() as saved:
        chart.tool("PNG")
    with Image.open(saved.value.path()) as picture:
        assert picture.width == 1600 and (59, 130, 246) in {
            colour for _, colour in picture.convert("RGB").getcolors(10**6)
        }

    chart.tool("enlarge")
    chart.until(lambda plot: len(plot["lines"]['=a,"b"']["steps"]) > 1000)
    large = chart.element.bounding_box()
    assert large["height"] > 2 * small["height"] and large["width"] > 0.9 * view.bounding_box()["width"]


def test_every_one_of_2000_metrics_can_be_shown_while_the_controls_stay_in_sight(show, page):
    names = [f"group{group}/metric{index}" for group in range(4) for index in range(500)]
    written = WrittenRun("a")
    written.writer.write([1] * 2000, names, range(2000), [0] * 2000)
    view = show(written.run)
    expect(view.locator(".ek-fold")).to_have_text([f"group{group}500" for group in range(4)])
    view.get_by_role("button", name="464 charts left").last.click()
    assert Chart(view, "group3/metric100").plot["lines"]["group3/metric100"]["values"] == [1600]
    for control in (view.locator(".ek-state:visible"), view.get_by_role("button", name="Stop")):
        expect(control).to_be_in_viewport()

    view.get_by_label("Search metrics").fill("499 GROUP2")
    expect(view.get_by_role("figure")).to_have_count(1)
    Chart(view, "group2/metric499").tool("pin")
    page.reload()
    expect(view.get_by_role("figure").first).to_have_accessible_name("group2/metric499")
    assert Chart(view, "group2/metric499").plot["lines"]["group2/metric499"]["values"] == [1499]


@pytest.mark.parametrize("look", ["light"])
def test_ticks_are_round_distinct_and_short(page):
    from expkit.views.assets import module_with

    ticks = "(range, isLog, counts) => main.ticksOf({range, isLog, counts}, [300, 0], 40).map(tick => tick.label)"
    page.add_script_tag(content=f"{module_with('axes.js')} window.labels = {ticks};", type="module")
    page.wait_for_function("'labels' in window")

    def labels(low, high, log=False, counts=None):
        return page.evaluate("given => labels(...given)", [[low, high], log, counts])

    assert labels(0, 1) == ["0", "0.2", "0.4", "0.6", "0.8", "1"]
    assert labels(0, 1e10, counts="step") == ["0", "2G", "4G", "6G", "8G", "10G"]
    assert labels(0, 3, counts="step") == ["0", "1", "2", "3"]
    assert labels(1_000_000, 1_000_003, counts="step") == ["1,000,000", "1,000,001", "1,000,002", "1,000,003"]
    assert labels(0, 7200, counts="time") == ["0", "20", "40", "60", "80", "100", "120"]
    assert labels(1e-6, 1e-4, log=True) == ["1e-6", "2e-6", "5e-6", "1e-5", "2e-5", "5e-5", "1e-4"]
    generator = np.random.default_rng(0)
    for _ in range(100):
        low = 10 ** generator.uniform(-30, 30)
        high = low * (1 + 10 ** generator.uniform(-6, 8))
        for found in (labels(low, high), labels(low, high, log=True), labels(-high, low)):
            assert 2 <= len(found) == len(set(found)) <= 12 and max(map(len, found)) <= 15, (low, high, found)
