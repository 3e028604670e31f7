"""Builds a checkpoint's config and model again, to predict with it or to export it."""

import functools
import importlib.util
import inspect
import re
import sysconfig
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ray_wds.base.errors import ConfigError, listed
from ray_wds.base.migrations import upgrade_run_record
from ray_wds.base.tensors import named_tensors
from ray_wds.training import assembly
from ray_wds.training.checkpoint import FORMAT, CheckpointFile
from ray_wds.training.config_keys import PREDICT_KEYS, RECORDED, RECORDED_PAIRS, same_shards
from ray_wds.training.config_record import holds_secret, plain
from ray_wds.training.errors import CheckpointError
from ray_wds.training.group import Group, loaded_once
from ray_wds.training.loaders import DEFAULT_BATCH_SIZE
from ray_wds.training.models import is_published
from ray_wds.training.named import is_name, load, resolve
from ray_wds.training.storage_path import StoragePath
from ray_wds.training.train_config import TrainConfig, top_key, with_changes
from ray_wds.training.weights import Weights, fill_in, start_from
from ray_wds.vision import ImageClassification

ARGUMENTS = {  # and the keys that name what takes them
    "model_args": ("model",),
    "transform_args": ("transform", "val_transform", "preset"),
    "loss_args": ("loss", "compute_loss"),
}
CALLABLES = (
    *("model", "transform", "val_transform", "collate_fn", "val_collate_fn"),
    *("compute_loss", "encode", "loss"),
)
# A checkpoint may name these, under today's modules or an earlier release's.
_BUILT_IN = re.compile(
    r"ray_wds\.vision(\.\w+)?:(Images|ImageClassification)"
    r"|ray_wds\.media:(Audio|Video)(Classification)?"
    r"|ray_wds(\.loader\.decoding|\.data\.[a-z.]+)?:decode"
    r"|ray_wds\.training(\.step)?\.models:(Trivial|small_cnn)"
    r"|torch\.nn(\.functional|\.modules\.loss)?:(\w+Loss|\w+_loss|\w*cross_entropy\w*|kl_div)"
    r"|torch\.utils\.data(\._utils\.collate)?:default_collate"
)


def record_of(config: TrainConfig) -> dict[str, Any]:
    """Return what the config's plain values do not tell exactly."""
    entries = {
        f"{key}.{name}": value
        for key in ARGUMENTS
        for name, value in (getattr(config, key) or {}).items()
    }
    exact = {k: v for k, v in entries.items() if _can_be_stored(v) and not holds_secret(k, v)}
    functions = {key: getattr(config, key) for key in CALLABLES}
    functions |= {f"metrics.{name}": each for name, each in (config.metrics or {}).items()}
    code = {key: code_of(each) for key, each in functions.items() if callable(each)}
    record = {"arguments": exact, "withheld": sorted(entries.keys() - exact.keys()), "code": code}
    for key in ("transform", "val_transform"):
        if type(functions[key]) is ImageClassification:
            options = functions[key].options | {"augment": None}
            views = [{**view, "augment": None} for view in options["views"] or ()]
            record[key] = plain(options | {"views": views or None})
    return record


def code_of(function: Any) -> list[str]:
    """Name a function's code and its wrappers'. A wrapper takes the name of what it wraps."""
    own = getattr(getattr(function, "__code__", None), "co_qualname", type(function).__name__)
    return [own, *(code_of(function.__wrapped__) if hasattr(function, "__wrapped__") else ())]


def is_trusted(name: str) -> bool:
    """Tell whether a name is one of our built-ins, or leads to the user's own code."""
    if _BUILT_IN.fullmatch(name):
        return True
    module, _, path = name.partition(":")
    if not _is_own(module):
        return False
    found = load("", f"{module}:")
    for attribute in path.split("."):  # the module may have imported anything
        found = getattr(found, attribute, None)
        if attribute.startswith("__") or inspect.ismodule(found):
            return False
    if not hasattr(found, "__qualname__"):  # an object that the module has made
        return True
    return bool(_BUILT_IN.fullmatch(plain(found))) or _is_own(str(found.__module__))


def _is_own(module: str) -> bool:
    """Judge by where it would be loaded from, since importing it would already run it."""
    package = module.partition(".")[0]
    if package in ("__main__", "ray_wds", "None", ""):
        return package == "__main__"
    spec = importlib.util.find_spec(package)
    if spec is None:  # so loading it fails
        return True
    places = [Path(place) for place in spec.submodule_search_locations or [str(spec.origin)]]
    return all(
        place.is_absolute()
        and not place.is_relative_to(sysconfig.get_path("stdlib"))
        and {"site-packages", "dist-packages"}.isdisjoint(place.parts)
        for place in places
    )


def _can_be_stored(value: Any) -> bool:
    """Tell whether a checkpoint gives it back as it is."""
    if type(value) in (dict, list, tuple):
        return all(map(_can_be_stored, value.items() if isinstance(value, Mapping) else value))
    return type(value) in (type(None), bool, int, float, str, torch.Tensor, torch.dtype)


@dataclass(frozen=True)
class Settings:
    """A config whose `val_shards` are the shards to predict, and what could not be put into it."""

    config: TrainConfig
    lacks_loss: bool
    takes_groups: bool  # whether its `collate_fn` does
    notices: list[str]


def settings_for(
    parts: Mapping[str, Any],
    shards: Any,
    changes: Mapping[str, Any],
    trust: bool,
    keys: Collection[str] = PREDICT_KEYS,
) -> Settings:
    """Make the config to predict with, from a checkpoint's `parts` and the user's `changes`.

    Of the checkpoint, only `keys` are taken.
    """
    saved, data = upgrade_run_record(dict(parts))
    changes = _by_entry(changes)
    given = with_changes({}, changes)
    values = {k: v for k, v in _recorded_values(saved, data, given).items() if k in keys}

    def is_replaced(dotted: str) -> bool:
        return any(f"{dotted}.".startswith(f"{key}.") for key in changes)

    names = {key: name for key, name in _names_in(values).items() if not is_replaced(key)}
    lost = [key for key in data["withheld"] if top_key(key) in keys and not is_replaced(key)]
    lost += [key for key, name in names.items() if not _can_be_made(key, name, parts, trust)]
    notices = []
    for key in lost:
        top = top_key(key)
        if top not in ("loss", "loss_args", "metrics"):
            entry = "" if top == key else f" whole, or only **{{'{key}': ...}},"
            raise ConfigError(
                f"The checkpoint's {key} ({names.get(key, 'an object or a secret')}) cannot be "
                f"made again here. Pass {top}={entry} yourself."
            )
        notices.append(f"The checkpoint's {key} cannot be found by name. Pass {top} to get scores.")
        values.pop(top, None)
    lacks_loss = any(key.startswith("loss") for key in lost)
    if lacks_loss and values.get("compute_loss"):
        raise ConfigError(f"The checkpoint's compute_loss needs {listed(lost)}. Pass that again.")
    if lacks_loss:
        values |= {"loss": None, "loss_args": None}
    start = values.pop("init_from", None)
    if start and parts.get("frozen") and "init_from" not in given:
        if not (trust or start.startswith("/")):  # any other location may be a command
            raise ConfigError(
                f"The checkpoint's frozen weights are in {start}. Pass that as init_from."
            )
        values["init_from"] = start

    unread = sorted(given.keys() - PREDICT_KEYS)
    if unread:
        notices.append(f"Only training reads {listed(unread, 20)}.")
    values = {k: v for k, v in with_changes(values, changes).items() if k in PREDICT_KEYS}
    if "train_shards" in given:  # a training config, in which these describe its own shards
        values["counts"] = False if values.get("counts") is False else None
        if not same_shards(given.get("val_shards"), shards):
            values["val_select"] = None
    encode = values.pop("encode", None)
    if encode is not None:  # A global loss depends on the batch, so it would score nothing.
        values |= {"loss_args": None, "metrics": None}
        encodings = functools.partial(_encodings, resolve("encode", encode))
        values["compute_loss"] = values.get("compute_loss") or encodings
    config = TrainConfig(train_shards=shards, val_shards=shards, **values)
    collate = plain(config.val_collate_fn or config.collate_fn)
    is_the_runs = collate == (saved.get("val_collate_fn") or saved.get("collate_fn"))
    return Settings(config, lacks_loss, data["grouped"] and is_the_runs, notices)


def _by_entry(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Have a dict of arguments change only those, unless what takes them is replaced too."""
    spread = dict(changes)
    for key, takers in ARGUMENTS.items():
        if isinstance(changes.get(key), Mapping) and changes.keys().isdisjoint(takers):
            spread = {f"{key}.{name}": each for name, each in spread.pop(key).items()} | spread
    return spread


def _encodings(encode: Any, model: Any, batch: Any) -> dict[str, Any]:
    return {"output": tuple(encode(model, batch)), "target": ()}


def _recorded_values(
    saved: Mapping[str, Any], data: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the keys that the run validated with, but for pairs of which one is `given`."""
    values = {key: saved.get(key) for key in RECORDED if key not in ARGUMENTS}
    values = with_changes(values, data["arguments"])
    for pair in RECORDED_PAIRS:
        recorded = [key for key in pair if saved.get(key) is not None]
        if recorded and given.keys().isdisjoint(pair):
            values[recorded[0]] = saved[recorded[0]]
    if values.get("global_batch_size"):  # which may have been spread over many more ranks
        per_pass = values.pop("global_batch_size") // saved["grad_accum_steps"]
        values["batch_size"] = max(1, min(per_pass, DEFAULT_BATCH_SIZE))
    for key in values.keys() & data.keys() & {"transform", "val_transform"}:
        values[key] = ImageClassification(**data[key])
    return values


def _names_in(values: Mapping[str, Any]) -> dict[str, str]:
    """Return the names that would be imported, under dotted keys."""
    fields = (values.get("transform_args") or {}).get("fields")
    dicts = {"metrics": values.get("metrics"), "transform_args.fields": fields}
    named = {key: values.get(key) for key in CALLABLES}
    for key, entries in dicts.items():
        if isinstance(entries, Mapping):
            named |= {f"{key}.{name}": entry for name, entry in entries.items()}
    return {key: name for key, name in named.items() if isinstance(name, str) and ":" in name}


def _can_be_made(key: str, name: str, parts: Mapping[str, Any], trust: bool) -> bool:
    """Tell whether a name gives what it stood for, and not just its kind or what it wrapped."""
    if key == "model" and is_published(name):  # timm may unpickle the files of such a source
        return trust
    is_format_1 = parts["format"] == 1  # which names an object by its class alone
    if not is_name(name) or (is_format_1 and name == "functools:partial"):
        return False
    try:
        is_allowed = trust or is_trusted(name)
        found = load(key, name) if is_allowed else None
    except ConfigError:
        return False
    if not is_allowed:
        raise ConfigError(
            f"The checkpoint's {key} is {name}, which is neither built in nor your own code. Pass "
            f"{key} again, or trust=True (--trust) if you trust the checkpoint as you would code."
        )
    if is_format_1 and inspect.isclass(found):
        return key == "model"
    return parts.get("data", {}).get("code", {}).get(key) in (None, code_of(found))


class Trained:
    """A model that has been built, and whose weights `load` then gives it.

    Attributes:
        file: The checkpoint, or `init_from` where there is none. None if the model has its own.
    """

    def __init__(
        self, config: TrainConfig, checkpoint: CheckpointFile | None, ema: bool | None, group: Group
    ) -> None:
        files, self._group = [checkpoint] if checkpoint else [], group
        if config.init_from and all(file.part("frozen") for file in files):
            start = StoragePath.at(config.init_from)
            files.append(loaded_once(group, start.read_checkpoint))
        self.file, self._base = next(iter(files), None), files[1:]
        if ema is None and checkpoint:
            ema = str(checkpoint.part("config").get("best_metric")).startswith("val_ema_")
        if ema and not (self.file and self.file.part("ema")):
            origin = self.file.origin if self.file else "The model"
            raise ConfigError(f"{origin} has no averaged weights: its run had no ema_decay.")
        self.is_averaged, self.which = bool(ema), "averaged weights" if ema else "weights"
        self.model: nn.Module = assembly.new_model(config, group, files)

    def load(self) -> None:
        """Bring the model to its device with its weights, and let go of the file's."""
        self.model.to(self._group.device)
        is_whole = self.file is not None and not self.file.part("frozen")  # Each rank has the file.
        tensors = self.model.buffers() if is_whole else named_tensors(self.model).values()
        self._group.copy_from_first(tensor.data for tensor in tensors)
        if self.file is None:
            return
        for base in self._base:
            start_from(base, self.model)
        fill_in(self.file, self.model)
        weights = self.file.part("ema") if self.is_averaged else self.file.weights()
        try:
            Weights(self.model).load_state_dict(weights)
        except CheckpointError as error:
            raise CheckpointError(f"Cannot use {self.file.origin}: {error}.") from None
        weights.clear()
        for name in ("model", "ema", "optimizer"):
            self.file.content.pop(name, None)
        self._base.clear()


def without_checkpoint(changes: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return what a checkpoint would record of a model that has none, and the changes to use."""
    given, config = with_changes({}, changes), {}
    if given.get("model") is None:
        raise ConfigError("Without a checkpoint, predict needs model: a name or a factory.")
    if is_published(given["model"]) and not given.get("init_from"):
        if not given.get("pretrained"):
            raise ConfigError(f"{given['model']} would be untrained. Add pretrained or init_from.")
        if "num_classes" in given:
            raise ConfigError("num_classes would give it an untrained last layer. Leave that out.")
        own = given.get("model_args") or {}
        given["model_args"] = {"num_classes": None, **own}
        if "num_classes" not in own:  # so its output is known to be a score for each class
            config = {key: plain(given[key]) for key in ("model", "model_args")}
    data = {"arguments": {}, "withheld": [], "grouped": False}
    return {"format": FORMAT, "config": config, "data": data, "metrics": {}}, given
