"""Loading, overriding and building."""

import argparse
import dataclasses
import json
import shlex
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

import expkit as ek
from expkit.config.loading import apply_overrides, overrides_between
from expkit.config.tree import differences, to_plain
from expkit.config.yaml_io import dump_yaml, parse_yaml
from expkit.config.yaml_roundtrip import rewrite_yaml

START = {"steps": 100, "lang": "de", "clip": 1.0, "decay": 0, "betas": [0.9, 0.99], "lr": 3e-4, "a": [{"b": 1}]}


def loaded(*sources, overrides=()):
    return OmegaConf.to_container(ek.load_config(*sources, overrides=overrides))


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("steps=2e4", 20000),
        ("steps=20_000", 20000),
        ("lang=no", "no"),
        ("lang=695e0514", "695e0514"),
        ("lang=010", "010"),
        ("lang=1:30", "1:30"),
        ("lang=a=b, c", "a=b, c"),
        ("clip=None", None),
        ("clip=null", None),
        ("clip=2", 2.0),
        ("decay=0.01", 0.01),
        ("betas=(0.5,0.9)", [0.5, 0.9]),
        ("betas=0.5,0.9", [0.5, 0.9]),
        ("betas=[0, 1]", [0.0, 1.0]),
        ("lr=${clip}", "${clip}"),
    ],
)
def test_override_is_read_by_the_type_that_it_replaces(override, expected):
    assert repr(loaded(START, overrides=[override])[override.split("=")[0]]) == repr(expected)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lr=0,001", "lr: .*decimal point"),
        ("lr=fast", "lr: expected a number"),
        ("lrr=1", "Did you mean `lr`"),
        ("a.1.b=1", "1 items"),
        ("~nothing", "no such key"),
        ("lr", "not an override"),
        ("run.checkpoint.evry=5", "run.checkpoint.every"),
        ("run.precision=fp8", "`fp32` or `bf16`"),
    ],
)
def test_bad_override(override, message):
    with pytest.raises(ek.ConfigError, match=message):
        loaded(START, overrides=[override])


def test_forms_of_overrides():
    words = ["--steps", "1", "--lang=fr", "a.0.b=2", "+new.deep=3", "~clip", "--lr", "-1", "run.checkpoint.every=10m"]
    expected = {**START, "steps": 1, "lang": "fr", "a": [{"b": 2}], "new": {"deep": 3}, "lr": -1.0}
    del expected["clip"]
    assert loaded(START, overrides=words) == {**expected, "run": {"checkpoint": {"every": "10m"}}}


def test_override_of_an_unset_argument_goes_by_the_signature():
    start = {"opt": {"_target_": "torch.optim.Adam"}}
    assert repr(loaded(start, overrides=["opt.eps=1", "opt.betas=0,0.9"])["opt"]["betas"]) == "[0.0, 0.9]"
    with pytest.raises(ek.ConfigError, match=r"opt\.betas"):
        loaded(start, overrides=["opt.beta=0.5"])


def test_sources_merge_left_to_right():
    @dataclasses.dataclass
    class Settings:
        c: tuple = (1, 2)

    Path("base dir").mkdir()
    Path("base dir/base.yaml").write_text("optim: {name: sgd, momentum: 0.9}\nmodel: {width: 1, depth: 2}\nout: ???")
    Path("top.yaml").write_text(
        "_base_: base dir/base.yaml\noptim: {_delete_: true, name: adam}\nmodel: {width: '${b}'}"
    )
    Path("more.json").write_text(json.dumps({"b": 5}))
    cfg = ek.load_config("top.yaml", Path("more.json"), Settings(), argparse.Namespace(d=Path("x")), {"b": 6})
    expected = {"optim": {"name": "adam"}, "model": {"width": "${b}", "depth": 2}, "out": "???"}
    assert OmegaConf.to_container(cfg) == {**expected, "b": 6, "c": [1, 2], "d": "x"} and cfg.model.width == 6
    with pytest.raises(ek.ConfigError, match="out: is required"):
        ek.launch(cfg, lambda job: None)


def test_what_would_be_silently_wrong_is_kept_or_refused():
    Path("base.yaml").write_text("optim: {lr: 1}\nema: {decay: 0.9}")
    Path("c.yaml").write_text("_base_: base.yaml\noptim:\n  # lr: 2\nema: null\nnew:")
    assert loaded("c.yaml") == {"optim": {"lr": 1}, "ema": None, "new": None}
    for extra, key in (({"optim.lr": 5}, "optim.lr"), ({"model": {"_base_": "base.yaml"}}, "model._base_")):
        with pytest.raises(ek.ConfigError) as caught:
            loaded("c.yaml", extra)
        assert caught.value.key == key
    with pytest.raises(ek.ConfigError, match="decimal comma"):
        loaded("c.yaml", overrides=["new=0,001"])


def test_extra_arguments_fill_required_ones():
    cfg = ek.load_config(
        {"a": {"_target_": "torch.nn.Dropout", "p": "???"}, "b": {"target": "torch.nn.Dropout", "params": {"p": "???"}}}
    )
    assert ek.build(cfg.a, p=0.25).p == ek.build(cfg.b, p=0.25).p == 0.25


def test_rewriting_touches_only_what_changed():
    text = "big: 1_000.5\nflag: True\nnone: ~\ndrops:\n  - 10  # first\n  - 20\n\n# The rate\nlr: 0.1\n"
    assert rewrite_yaml(text, {**parse_yaml(text), "drops": [10, 20, 30]}) == text.replace("20\n", "20\n  - 30\n")
    text = "groups:\n- name: a\n- name: b  # stays\n# next\nlr: 1\n"
    assert rewrite_yaml(text, {"groups": [{"name": "b"}], "lr": 1}) == text.replace("- name: a\n", "")


def test_python_config_goes_through_mmengine():
    Path("base.py").write_text("model = dict(type='Net', width=1, depth=2)")
    Path("top.py").write_text("_base_ = ['base.py']\nmodel = dict(width=2 * 4, betas=(0.5, 0.9))")
    assert loaded("top.py") == {"model": {"type": "Net", "width": 8, "depth": 2, "betas": [0.5, 0.9]}}


CLEAN = "name: café\nbase: {lr: 2e-4}\nown: {lr: 2e-4, betas: [0.9, 0.99]}\n"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-32"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        f"---\n{CLEAN}".encode(),
        "name: café\nbase: &b {lr: 2e-4}\nown:\n  <<: *b\n  betas: !!python/tuple [0.9, 0.99]".encode(),
    ],
)
def test_files_as_people_save_them(data):
    Path("my config.yaml").write_bytes(data)
    assert loaded("my config.yaml") == {"name": "café", "base": {"lr": 2e-4}, "own": {"lr": 2e-4, "betas": [0.9, 0.99]}}


@pytest.mark.parametrize("byte_order_mark", [b"", b"\xef\xbb\xbf"])
def test_a_legacy_encoding_is_refused_with_its_line(byte_order_mark):
    Path("c.yaml").write_bytes(byte_order_mark + "lr: 1\né: 2\n".encode("cp1252"))
    with pytest.raises(ek.ConfigError, match=r"c\.yaml, line 2: this is not Unicode text\. Save the file as UTF-8"):
        ek.load_config("c.yaml")


BOMB = "a0: &a0 [1]\n" + "".join(f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a:\n\tb: 1", "line 2: a tab"),
        ("a:\n\xa0\xa0b: 1", "line 2: a no-break space"),
        ("```yaml\na: 1\n```", "line 1: a Markdown code fence"),
        ("a: {lr:3e-4}", "line 1: `lr:3e-4` needs a space"),
        ("a: 1\nb: 2\na: 3", "line 3: duplicate key `a`"),
        ("a: 1\n_base_: gone.yaml", "line 2: the base file .*gone.yaml does not exist"),
        ("_base_: c.yaml", "line 1: `_base_` makes a cycle"),
        ("- a\n- b", "line 1: the top level is a list"),
        ("a: &a [*a]", "line 1: .*cycle"),
        ("a: !!python/object/apply:os.getcwd []", "line 1: the tag"),
        ("a: " + "[" * 10**5, "limit of 50 levels"),
        (BOMB, "limit of 200,000 values"),
        ("#" * 5_000_001, "limit of 5 MB"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files(text, message):
    Path("c.yaml").write_text(text)
    with pytest.raises(ek.ConfigError, match=f"c.yaml.*{message}"):
        ek.load_config("c.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: the file is empty"),
        ('```json\n{"a": 1}\n```', "line 1: a Markdown code fence"),
        ('{\n  // tuned\n  "a": 1\n}', "line 2: JSON allows no comments"),
        ('{\n  "a": 1,\n}', "line 2: .*trailing comma"),
        ('{\n  "a": 1,\n  "a": 2\n}', "line 3: duplicate key `a`"),
    ],
)
def test_bad_json_files(text, message):
    Path("c.json").write_text(text)
    with pytest.raises(ek.ConfigError, match=f"c.json, {message}"):
        ek.load_config("c.json")


def test_build():
    Path("my-module.py").write_text("def keep(**given): return given")
    linear = {"_target_": "torch.nn.Linear", "in_features": 2, "out_features": "${width}"}
    cfg = ek.load_config(
        {
            "width": 3,
            "net": {"_target_": "torch.nn.Sequential", "_args_": [linear]},
            "opt": {"_target_": "torch.optim.SGD", "_partial_": True, "lr": 0.5},
            "outer": {"target": "my-module.keep", "monitor": "x", "params": {"inner": {"target": "torch.nn.ReLU"}}},
        }
    )
    net, outer = ek.build(cfg.net), ek.build(cfg.outer, extra=1)
    assert net[0].out_features == 3 and ek.build(cfg.opt)(net.parameters()).defaults["lr"] == 0.5
    assert outer == {"inner": {"target": "torch.nn.ReLU"}, "extra": 1} and isinstance(
        ek.build(outer["inner"]), torch.nn.ReLU
    )
    assert ek.build({"name": "torch.nn.Dropout", "params": {"p": 0.25}}, _style_="name").p == 0.25
    assert ek.build({"type": "Dropout", "p": 0.25}, _style_="type", _registry_=torch.nn).p == 0.25
    with pytest.raises(ek.ConfigError, match='_style_="type"'):
        ek.build({"type": "Dropout"})


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ({"_target_": "torch.nn.Lineer"}, r"model.head._target_: .*Did you mean `Linear`"),
        ({"_target": "torch.nn.ReLU"}, r"model.head: .*Is `_target` a misspelling"),
        ({"_target_": "torch.nn.Relu"}, r"model.head._target_: .*Did you mean `ReLU`"),
        ({"_target_": "torch.optim.Sgd"}, r"model.head._target_: .*Did you mean `SGD`"),
        ({"_target_": "torch.nn.Dropout", "inplase": True}, r"model.head.inplase: .*Did you mean `inplace`"),
        ({"target": "torch.nn.Dropout", "parms": {"p": 0.1}}, r"model.head.parms: .*`params`"),
        ({"target": "torch.nn.Dropout", "params": {"inplase": True}}, r"model.head.params.inplase: "),
    ],
)
def test_misspelt_target_or_argument(node, message):
    with pytest.raises(ek.ConfigError, match=message):
        ek.build(ek.load_config({"model": {"head": node}}).model.head)


tricky = st.sampled_from(["no", "null", "None", "1e3", "010", "1:30", "", " a", "a: b", "[1]", "#x", "~", "a,b", "'q'"])
texts = tricky | st.text(st.characters(exclude_categories=["Cs"], exclude_characters="$\\?"), max_size=8)
scalars = st.none() | st.booleans() | st.integers(-(10**12), 10**12) | st.floats(allow_nan=False) | texts
names = st.sampled_from(["a", "b", "lr", "on", "keys", "é", "x y"])
trees = st.dictionaries(
    names, st.recursive(scalars, lambda v: st.lists(v, max_size=3) | st.dictionaries(names, v), max_leaves=8)
)


@given(trees)
def test_round_trip_through_yaml_and_the_editor(tree):
    assert repr(parse_yaml(dump_yaml(tree))) == repr(tree)
    editor = ek.ConfigEditor(tree)
    assert repr(to_plain(editor.value)) == repr(parse_yaml(editor._pages.yaml.value)) == repr(tree)
    editor.close()


@given(trees, trees)
def test_changes_round_trip_as_overrides_and_as_rewritten_text(old, new):
    words = shlex.split(shlex.join(overrides_between(old, new)))
    assert not any(differences(apply_overrides(old, words), new))
    text = rewrite_yaml(f"# a comment\n{dump_yaml(old)}", new)
    assert text is None or not any(differences(parse_yaml(text), new))
