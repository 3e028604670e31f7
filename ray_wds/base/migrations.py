"""Opens what earlier releases stored. Their pickles name old modules and hold raw attributes.

Pickle stores a class or a function as its module and name. Importing one of the old paths gives a
module that has today's objects under the old names. The `upgrade_` functions then turn old
attributes into what today's `__setstate__` expects, and pass today's through.
"""

import importlib
import re
import sys
import types
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from typing import Any

# The packages of earlier releases that are gone, and with them every module inside.
_OLD_PACKAGES = (
    "data",
    "launch.driver",
    "launch.search_space",
    "launch.tune",
    "training.config",
    "training.step",
    "vision.classification",
)
# Today's module -> the names that old pickles look for in one of those, or `_restore`.
_HOMES = {
    "base.errors": "ConfigError SampleError ShardError",
    "launch.tune_creator": "DistributedTrainableCreator Reservation",
    "launch.tune_trial": "TrialMixin run_trial",
    "loader.decoding": "decode",
    "loader.loader": "Loader BatchInfo Drawn",
    "plan.schedule": "Cursor",
    "shards.versions": "ChangedInUse",  # in a failed trial's folder
    "source.data_source": "DataSource",
    "source.joined_columns": "Matched",
    "source.mix": "Mix",
    "source.pack": "pack",
    "storage.filesystem": "StoreHandler",
    "training.config_keys": "Default",
    "training.models": "build_model Trivial small_cnn",
    "training.train_config": "TrainConfig",
    "views.key_lists": "KeyList",
    "views.operations": "Where Among Split OwnFunction",
    "views.measures": "ByColumn ByFunction ByConstant ByImage",
    "vision": "ImageClassification",
}
# The first release's private classes, of which only the attributes are needed.
_OLD_PARTS = "Batcher _by_field Mover OrderSettings Step Schedule Span Request Skips Identity"
_DERIVED_IN_OLD_LOADER = (
    "is_stand_in",
    "global_batch_size",
    "_resampled",
    "_schedule",
    "_identity",
    "_cache_checked",
    "_iteration",
    "_latest",
)


class OldPart:
    """Stands in for a private class of the first release, and only holds its attributes."""

    def __new__(cls, *_: Any) -> "OldPart":  # a named tuple is pickled with its values
        return super().__new__(cls)

    def __setstate__(self, attributes: Any) -> None:
        self.attributes = attributes


class OldTuple(tuple):
    """Stands in for a named tuple."""

    def __new__(cls, *values: Any) -> "OldTuple":
        return super().__new__(cls, values)


def upgrade_source(state: dict[str, Any]) -> dict[str, Any]:
    state = dict(state)
    if "_patterns" in state:  # the first release
        names = ("cache_dir", "cache_size", "counts", "timeout_s", "retries")
        options = {name: state.pop(f"_{name}") for name in names}
        state["parts"] = [(state.pop("_patterns"), options)]
    parts = [(part[0], {"cache_key": None} | part[1], *part[2:]) for part in state["parts"]]
    return state | {"parts": parts}


def upgrade_preset(state: dict[str, Any]) -> dict[str, Any]:
    state = _with_options(dict(state))
    later = ["scale", "ratio", "flip", "interpolation", "crop_share", "views"]
    later += ["masks", "boxes", "paired"] if "fields" in state["options"] else []
    return state | {"options": dict.fromkeys(later) | state["options"]}


def _with_options(state: dict[str, Any]) -> dict[str, Any]:
    if "_arguments" in state:  # the second release, which took any value as a switch
        options = {"augment": None, "white": None} | state.pop("_arguments")
        if not isinstance(options["train"], str):
            options["train"] = bool(options["train"])
        return state | {"options": options}
    if "_sized" not in state:
        return state
    size, was_given = state.pop("_size"), state.pop("_sized")
    options = {
        "preset": state.pop("_preset"),
        "train": bool(state.pop("_train")),
        "size": size if was_given else None,
        "mean": state.pop("_mean").flatten().tolist(),
        "std": state.pop("_std").flatten().tolist(),
        "image_field": state.pop("_image_fields"),
        "label_field": state.pop("_label_field"),
        "num_classes": state.pop("_num_classes"),
        "missing_label": None,
        "augment": None,
        "white": None,
    }
    del state["_constants"]
    # An old loader's pickle looks up its preset's `_collate`, and `upgrade_loader` then drops it.
    return state | {"options": options, "_collate": None}


def upgrade_config(state: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """The first release pickled all of a config's keys, and not only those that were given."""
    if "given" in state:
        return state
    return {"given": {key: value for key, value in state.items() if value != defaults[key]}}


def upgrade_loader(state: dict[str, Any]) -> dict[str, Any]:
    if "_pickled" in state:
        return state
    state = dict(state)
    request, batcher, skips = (
        dict(state.pop(name).attributes) for name in ("_request", "_batcher", "_skips")
    )
    mover, follows_job = state.pop("_mover"), state.pop("_follows_job")
    request["shuffle_window"] = request.pop("window")
    request |= {name: bool(request[name]) for name in ("shuffle", "drop_last", "resampled")}
    arguments = request | {
        "transform": batcher["_transform"],
        "collate_fn": batcher["_collate"] if batcher["_runs_user_code"] else None,
        "on_error": "skip" if batcher["_skip"] else "raise",
        "max_skip_share": skips["_max_share"],
        "num_workers": state.pop("_num_workers"),
        "device": mover.attributes["_device"] if mover else None,
        "rank": None if follows_job else state["rank"],
        "world_size": None if follows_job else state["world_size"],
    }
    stand_in = state.pop("_good")
    if stand_in is not None:
        _, (shard,), (sample,), *_ = stand_in.attributes
        stand_in = shard, sample
    state["_pickled"] = {
        "stand_in": stand_in,
        "arguments": arguments,
        "order": state.pop("_settings").attributes,
        "is_restored": state.pop("_restored"),
        "start": state.pop("_start"),
        "cursor": state.pop("_cursor"),
        "skips": {
            "max_share": skips["_max_share"],
            "total": skips["total"],
            "recently_seen": skips["_seen"],
            "recently_skipped": skips["_skipped"],
        },
    }
    return {name: value for name, value in state.items() if name not in _DERIVED_IN_OLD_LOADER}


def upgrade_operation(state: dict[str, Any]) -> dict[str, Any]:
    renamed = {"grouping": "rule", "_length": "_by"}
    return {renamed.get(name, name): value for name, value in state.items()}


def upgrade_key_list(state: dict[str, Any]) -> dict[str, Any]:
    """The second release held the keys themselves, where today's holds their hashes."""
    if state.get("_sorted") is None:
        return {"hashes": None} | state
    today = find_moved("KeyList")(state["_sorted"], state["_column"])
    return state | {"hashes": today.__getstate__()["hashes"]}


def upgrade_state(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Give a loader's state the keys that later formats have added."""
    lacking = {"block": 0, "content": "", "queries": ""} if state["format"] == 1 else {}
    return {"first_window": 0, **state, **lacking}


def upgrade_checkpoint(content: dict[str, Any]) -> dict[str, Any]:
    """Give the parts of a checkpoint what today's expect, in place. Its `format` stays."""
    meter, progress = content.get("meter", {}), content.get("progress", {})
    if "epoch" in meter:  # Format 1 lists the sums of loss and accuracy, and then their counts.
        loss, acc, loss_count, acc_count = meter.pop("epoch")
        meter["sums"] = {"loss": loss, "acc": acc}
        meter["counts"] = {"loss": loss_count, "acc": acc_count}
    if "judged_step" in progress:
        progress["last_callback_step"] = progress.pop("judged_step")
    if "optimizer" in content:
        unadjusted = {"lr_adjustments": [], "lr_offsets": [], "lr_factor": 1.0}
        content["optimizer"] = unadjusted | content["optimizer"]
    best = content.get("best")
    if best and "data" not in best:
        # Of its validation set, the second release kept only the size. It also counted the samples
        # of a Hugging Face model's loss, and not the tokens.
        samples = progress.get("scores", {}).get("val_samples")
        is_exact = samples and content["config"].get("on_error") == "raise"
        best |= {"data": {"samples": samples} if is_exact else {}, "ignores_tokens": True}
    return content


class OldDimension:
    """One key of a search space, with which an old sweep's PBT clips its mutations."""

    form: str
    values: list[Any]

    def clip(self, value: Any) -> Any:
        if self.form in ("choice", "grid"):
            return value
        return min(max(value, min(self.values)), max(self.values))


def keys_for_old_trials(config: Any, ranking: Any) -> dict[str, Any]:
    """Return defaults for a sweep's trials, whose configs old releases stored without best_mode."""
    return {"best_mode": ranking.mode if config.best_metric == ranking.metric else config.best_mode}


def upgrade_run_record(content: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a checkpoint's config and what `predict` needs beside it.

    The first two releases recorded only the plain config.
    """
    config, data = content["config"], content.get("data", {})
    if "arguments" in data:
        return config, data
    arguments = {
        f"{key}.{name}": value
        for key in ("model_args", "transform_args", "loss_args")
        for name, value in (config.get(key) or {}).items()
    }
    # What shows that a plain value is not the argument: an object, a function, redacted text, or a
    # key that was a number.
    altered = r"\(\.\.\.\)'|'[\w.]+:[\w.<>]+'|=\.\.\.|[{ ]'-?\d+':"
    withheld = [key for key, value in arguments.items() if re.search(altered, repr(value))]
    if config.get("transform") or config.get("val_transform"):  # beside which these did nothing
        config = config | dict.fromkeys(("image_size", "image_field", "label_field"))
    shards = str(config.get("val_shards") or config.get("train_shards"))
    is_grouped = ".pack_sequences(" in shards or ".bucket_by_length(" in shards
    return config, data | {"arguments": arguments, "withheld": withheld, "grouped": is_grouped}


def find_moved(name: str) -> Any:
    """Return today's object for a name in an old pickle. It serves as a module's `__getattr__`."""
    if name in _OLD_PARTS.split():
        return OldPart
    if name == "Dimension":
        return OldDimension
    if name in ("Part", "Column", "Grouping", "Selection"):
        return OldTuple
    name = {"GroupByColumn": "ByColumn", "GroupByFunction": "ByFunction"}.get(name, name)
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"ray_wds.{home}"), name)
    raise AttributeError(name)


def _restore(name: str) -> Any:
    """Return an empty instance of a class in `_HOMES`. Pickles know this as `ray_wds._restore`."""
    return object.__new__(find_moved(name))


_restore.__module__ = "ray_wds"


def reduce_by_name(instance: Any) -> tuple[Any, ...]:
    """Serves as `__reduce__`, so that a pickle names no module that may move."""
    return _restore, (type(instance).__name__,), instance.__getstate__()


class _OldPathFinder:
    """Makes the modules that no longer exist. Python asks it after it has looked for files."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if any(f"{name}.".startswith(f"ray_wds.{package}.") for package in _OLD_PACKAGES):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        vars(module)["__getattr__"] = find_moved


def install() -> None:
    sys.meta_path.append(_OldPathFinder())  # type: ignore[arg-type]
    # The second release's sweeps hold a Folder that they never use. Python would ask no finder for
    # its module, since `launch.hosts` is no longer a package.
    folders = types.ModuleType("ray_wds.launch.hosts.folders")
    vars(folders)["Folder"] = OldPart
    sys.modules[folders.__name__] = folders
