"""The editor's widgets, driven from Python. test_browser.py has the same in JupyterLab."""

import sys
from pathlib import Path

import ipywidgets
import pytest
from ipywidgets.widgets.widget import _instances
from omegaconf import OmegaConf

import expkit as ek


def widgets_in(widget):
    yield widget
    for child in getattr(widget, "children", ()):
        yield from widgets_in(child)


def find(editor, description):
    return next(w for w in widgets_in(editor) if getattr(w, "description", None) == description)


def choose(editor, name):
    menus = [w for w in widgets_in(editor) if isinstance(w, ipywidgets.Dropdown) and w.value == ""]
    next(menu for menu in menus if name in dict(menu.options).values()).value = name


def text_of(editor):
    return " ".join(w.value for w in widgets_in(editor) if isinstance(w, ipywidgets.HTML))


def test_controls_suit_the_values():
    editor = ek.ConfigEditor({"on": True, "n": 1, "none": None, "list": [1, 2], "run": {"precision": "bf16"}})
    kinds = {name: type(find(editor, name)).__name__ for name in ("on", "n", "precision")}
    assert kinds == {"on": "Checkbox", "n": "Text", "precision": "Dropdown"}
    find(editor, "none").value, find(editor, "list").value, find(editor, "n").value = "0.5", "1, 2, 3", "null"
    assert (editor.value.none, editor.value.list, editor.value.n) == (0.5, [1, 2, 3], None)


def test_errors_block_every_way_of_launching(configs):
    editor = ek.ConfigEditor("digits.yaml", nproc=2)
    for name, text, message in (
        ("lr", "fast", "expected a number"),
        ("batch_size", "7", "cannot share"),
        ("width", "${nope}", "nope"),
    ):
        before, find(editor, name).value = find(editor, name).value, text
        assert find(editor, "Launch").disabled and message in text_of(editor)
        with pytest.raises(ek.ConfigError):
            ek.launch(editor, nproc=2)
        find(editor, name).value = before
    assert not find(editor, "Launch").disabled and editor.value == ek.load_config("digits.yaml")


def test_launch_and_sweep_use_the_function_and_options_of_the_editor():
    def tell(job):
        return [job.world_size, job.cfg.n]

    editor = ek.ConfigEditor({"n": 1, "other": 0}, tell, nproc=2, overrides=["n=5"])
    assert ek.launch(editor).wait() == [2, 5]
    assert ek.launch(editor, nproc=1, overrides=["n=7"]).wait() == [1, 7]
    assert [run.wait() for run in ek.sweep(editor, grid={"other": [1]}).wait()] == [[2, 5]]


def test_unset_options_come_from_the_schema_and_on_request_from_the_target():
    Path("shy.py").write_text('def make(size: int = 3, mode: bool = False):\n    """Args:\n        size: How big."""')
    editor = ek.ConfigEditor({"thing": {"_target_": "shy.make"}})
    choose(editor, "run")
    choose(editor, "precision")
    assert find(editor, "precision").options == ("fp32", "bf16", "fp16") and "shy" not in sys.modules
    find(editor, "options of make").click()
    choose(editor, "size")
    assert editor.value.thing.size == 3 and "How big." in text_of(editor)


def test_lists_of_sections_grow_and_shrink():
    editor = ek.ConfigEditor({"groups": [{"lr": 1}]})
    find(editor, "add an item").click()
    find(editor, "lr").value = "2"
    assert editor.value.groups == [{"lr": 2}, {"lr": 1}]
    find(editor, "remove").click()
    assert editor.value.groups == [{"lr": 1}]


@pytest.mark.parametrize("flat", [False, True])
def test_a_thousand_fields_make_few_widgets_and_closing_frees_them(flat):
    before = set(_instances)
    tree = {f"k{i}": i for i in range(1000)} if flat else {f"s{i}": {f"k{j}": j for j in range(25)} for i in range(40)}
    editor = ek.ConfigEditor(tree)
    assert len(set(_instances) - before) < 1000
    find(editor, "940 more…" if flat else "s7").click()
    find(editor, "k100" if flat else "k3").value = "-1"
    assert OmegaConf.select(editor.value, "k100" if flat else "s7.k3") == -1
    editor.close()
    assert set(_instances) <= before


def test_saving_keeps_every_untouched_line_and_asks_before_losing_anything(configs):
    original = (configs / "diffusion_ema.yaml").read_text()
    editor = ek.ConfigEditor("diffusion_ema.yaml")
    find(editor, "width").value = "256"
    find(editor, "Open").click()
    assert "not saved" in text_of(editor)
    name = next(w for w in widgets_in(editor) if getattr(w, "placeholder", "") == "name.yaml")
    name.value = "gan.yaml"
    find(editor, "Save file").click()
    assert "would be replaced" in text_of(editor) and "critic" in (configs / "gan.yaml").read_text()
    name.value = "wide.yaml"
    find(editor, "Save file").click()
    assert (configs / "wide.yaml").read_text() == original.replace("192", "256")
    name.value = "elsewhere/wide.yaml"
    find(editor, "Save file").click()
    assert (
        ek.load_config("elsewhere/wide.yaml") == editor.value
        and "# for a batch of 32" in (configs / name.value).read_text()
    )


def test_file_that_changed_since_it_was_loaded_is_not_replaced_unasked():
    Path("c.yaml").write_text("lr: 1")
    cfg = ek.load_config("c.yaml")
    Path("c.yaml").write_text("lr: 2")
    find(editor := ek.ConfigEditor(cfg), "Save file").click()
    assert "would be replaced" in text_of(editor) and Path("c.yaml").read_text() == "lr: 2"


def test_environment_is_not_shown(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    assert "hunter2" not in text_of(ek.ConfigEditor({"token": "${oc.env:MY_TOKEN}", "url": "x/${token}"}))
