"""OmegaConf's private names. If a test here fails after an upgrade, mend `nbs/config/*_omegaconf_internals.ipynb`."""

import contextlib
import copy
import pickle
import re
from pathlib import Path

import omegaconf
import pytest
from omegaconf import OmegaConf

import expkit
from expkit.config.omegaconf_internals import full_key, get_metadata, holds_section, record_reads, set_metadata


@contextlib.contextmanager
def relies_on(name, consequence):
    """Turn any failure into one that names the private name, and what users lose without it."""
    try:
        yield
    except Exception as error:
        pytest.fail(f"OmegaConf {omegaconf.__version__} has changed `{name}`, so {consequence}: {error!r}")


@pytest.fixture
def cfg():
    return OmegaConf.create(
        {"model": {"layers": [{"width": 8}], "depth": 2}, "alias": "${model}", "twice": "${n}", "n": 1}
    )


def test_full_key(cfg):
    with relies_on("_get_full_key", "the errors of ek.build cannot name the node"):
        assert full_key(cfg) == ""
        assert full_key(cfg.model) == "model"
        assert full_key(OmegaConf.create({"model": {"head": {}}}).model.head) == "model.head"


def test_a_section_is_told_from_an_interpolation_of_one(cfg):
    with relies_on("_get_node", "a live edit may change the section that an interpolation points at"):
        assert holds_section(cfg, "model")
        assert not holds_section(cfg, "alias")
        assert not holds_section(cfg, "n")
        assert not holds_section(cfg, "nowhere")


def test_metadata_survives_copies_and_is_no_part_of_the_config(cfg):
    with relies_on(
        "_metadata", "a config forgets its files: runs lose their default name, and the editor the comments"
    ):
        untouched = copy.deepcopy(cfg)
        set_metadata(cfg, "files", ["a.yaml"])
        assert get_metadata(copy.deepcopy(cfg), "files", None) == ["a.yaml"]
        assert get_metadata(untouched, "files", None) is None
        assert cfg == untouched


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        pytest.param(lambda cfg: cfg.model.depth, {"model.depth"}, id="attribute"),
        pytest.param(lambda cfg: cfg["model"]["depth"], {"model.depth"}, id="item"),
        pytest.param(lambda cfg: OmegaConf.select(cfg, "model.depth"), {"model.depth"}, id="select"),
        pytest.param(lambda cfg: cfg.get("absent"), {"absent"}, id="absent key"),
        pytest.param(lambda cfg: cfg.twice, {"twice", "n"}, id="interpolation"),
        pytest.param(lambda cfg: OmegaConf.to_container(cfg.model), {"model.layers", "model.depth"}, id="to_container"),
        pytest.param(lambda cfg: copy.deepcopy(cfg.model), {"model"}, id="copy"),
        pytest.param(repr, set(), id="printing"),
    ],
)
def test_reads_are_recorded(cfg, read, expected):
    with relies_on("_content", "the note about an edit that nothing reads is wrong"):
        seen = set()
        record_reads(cfg, seen)
        read(cfg)
        assert seen == expected


def test_a_recording_config_pickles_as_a_plain_one(cfg):
    with relies_on("_content", "a pickled job.cfg no longer loads without expkit"):
        record_reads(cfg, set())
        data = pickle.dumps(cfg)
        assert b"expkit" not in data
        assert pickle.loads(data) == cfg


def test_no_other_module_uses_them():
    # `_metadata` alone is also an attribute of torch's state dicts.
    private = re.compile(r"""\._get_(node|full_key)\b|[."]_content\b|(cfg|config|node)\._metadata\b|omegaconf\._""")
    package = Path(expkit.__file__).parent
    users = [
        path.name for path in package.rglob("*.py") if path.name != "_modidx.py" and private.search(path.read_text())
    ]
    assert users == ["omegaconf_internals.py"]
