"""The module paths that the first release's pickles name.

Pickle stores a class or a function as its module and name. Importing one of these old paths gives
a module that holds today's objects under the old names. Old attributes are the business of each
class's `__setstate__`.
"""

import importlib
import sys
import types
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

_GONE = "base.old_paths:OldPart"

# Old module -> old name -> "today's module", or "today's module:name" if that changed too.
_MOVED: dict[str, dict[str, str]] = {
    "data.batching": {"Batcher": _GONE, "_by_field": _GONE},
    "data.decoding": {"decode": "data.samples.decoding"},
    "data.devices": {"Mover": _GONE},
    "data.errors": dict.fromkeys(("ConfigError", "SampleError", "ShardError"), "base.errors"),
    "data.loader": {"Loader": "data.loader.loader"},
    "data.order": {"OrderSettings": _GONE},
    "data.packing": {"pack": "data.source.writer"},
    "data.plan": {"Step": _GONE},
    "data.schedule": {"Schedule": _GONE, "Span": _GONE, "Cursor": "data.plan.schedule"},
    "data.settings": {"Request": _GONE},
    "data.skips": {"Skips": _GONE},
    "data.source": {"DataSource": "data.source.data_source"},
    "data.state": {"Identity": _GONE},
    "launch.jobs": {"quiet_train_loop": "launch.driver.jobs"},
    "launch.search_space": {"Dimension": "launch.driver.search_space"},
    "training.models": dict.fromkeys(("build_model", "Trivial"), "training.step.models"),
}


class OldPart:
    """Stands in for a private class of the first release, and only holds its attributes."""

    def __setstate__(self, state: Any) -> None:
        self.attributes = state

    def __new__(cls, *_: Any) -> "OldPart":  # a named tuple is pickled with its values
        return super().__new__(cls)


def old_names(module: str) -> Callable[[str], Any]:
    """Return the `__getattr__` for a module, which finds the names that used to be in it."""

    def find(name: str) -> Any:
        target = _MOVED[module.removeprefix("ray_wds.")].get(name)
        if target is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        home, _, new_name = target.partition(":")
        return getattr(importlib.import_module(f"ray_wds.{home}"), new_name or name)

    return find


class _OldPathFinder:
    """Makes the modules that no longer exist. Python asks it after it has looked for files."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package == "ray_wds" and module in _MOVED:
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        vars(module)["__getattr__"] = old_names(module.__name__)


def install() -> None:
    sys.meta_path.append(_OldPathFinder())  # type: ignore[arg-type]
