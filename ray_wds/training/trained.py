"""Builds a model again with a checkpoint's weights, to predict with it or to export it."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ray_wds.base.errors import ConfigError
from ray_wds.base.tensors import named_tensors
from ray_wds.training import assembly
from ray_wds.training.checkpoint import FORMAT, CheckpointFile, Weights
from ray_wds.training.config_record import plain
from ray_wds.training.errors import CheckpointError
from ray_wds.training.frozen import fill_in, start_from
from ray_wds.training.group import Group, loaded_once
from ray_wds.training.models import is_published
from ray_wds.training.storage_path import StoragePath
from ray_wds.training.train_config import TrainConfig, with_changes


class Trained:
    """A model that has been built, and whose weights `load` then gives it.

    Attributes:
        file: The checkpoint, or `init_from` where there is none. None if the model has its own.
        part: The entry of the checkpoint to load: "model", or "ema".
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
        self.part = "ema" if ema else "model"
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
        weights = self.file.part("ema") if self.part == "ema" else self.file.weights()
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
