"""What `job.utils.pickling` takes from cloudpickle's private parts. A failure here names the one that changed."""

import enum
import io
import json
import re
from pathlib import Path

import cloudpickle
import pytest

PACKAGE = Path(__file__).parents[2] / "expkit"


def private(name):
    found = getattr(cloudpickle.cloudpickle, name, None)
    assert found, f"cloudpickle {cloudpickle.__version__} has no `{name}`, which job.utils.pickling imports"
    return found


def test_globals_of_a_function_are_found_in_nested_code_too():
    code = compile("def f():\n    return first + (lambda: second)()", "cell", "exec")
    found = set(private("_extract_code_globals")(code))
    assert {"first", "second"} <= found, "`global_names` is wrong, so a launch cannot name what its function captures"


def test_importable_definitions_are_told_from_local_ones():
    by_name = private("_should_pickle_by_reference")
    broken = "`is_pickled_by_name` is wrong, so a launch checks the wrong objects for their size"
    assert by_name(json.dumps) and by_name(json.JSONEncoder), broken
    assert not by_name(lambda: None), broken


@pytest.mark.parametrize("base", [object, enum.Enum])
def test_class_is_reduced_to_an_empty_class_and_a_state(base):
    class Local(base):
        def method(self):
            pass

    broken = "cloudpickle reduces classes in another shape than `_reduce_enum` and `_reduce_subclass` take apart"
    reduced = cloudpickle.Pickler(io.BytesIO()).reducer_override(Local)
    assert len(reduced) == 6, broken
    make, arguments, state, _, _, fill = reduced
    assert callable(make) and isinstance(arguments, tuple) and callable(fill), broken
    assert "method" in state[0], broken


def test_no_other_module_uses_private_names_of_cloudpickle():
    pattern = re.compile(r"cloudpickle\.cloudpickle|cloudpickle\._[a-z]|from cloudpickle import .*\b_")
    users = [str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.py") if pattern.search(path.read_text())]
    assert users == ["job/utils/pickling.py"]
