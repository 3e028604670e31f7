"""No config key is without a test.

`@pytest.mark.keys("lr")` on a test in this folder says that it fails when `lr` is ignored.
"""

import dataclasses
import importlib
from pathlib import Path

from ray_wds import TrainConfig


def marked_keys():
    keys = set()
    for path in Path(__file__).parent.glob("test_*.py"):
        module = importlib.import_module(f"{__package__}.{path.stem}")
        tests = [value for name, value in vars(module).items() if name.startswith("test_")]
        marks = [mark for test in tests for mark in getattr(test, "pytestmark", [])]
        keys.update(key for mark in marks if mark.name == "keys" for key in mark.args)
    return keys


def test_every_config_key_has_a_test_that_fails_when_it_is_ignored():
    assert marked_keys() == {field.name for field in dataclasses.fields(TrainConfig)}
