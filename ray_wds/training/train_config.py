"""`TrainConfig`: the flat settings of `train_loop`, checked as a whole, and its dotted keys."""

import dataclasses
from collections.abc import Mapping
from dataclasses import MISSING, dataclass
from typing import Any

from ray_wds.base.errors import ConfigError, unknown
from ray_wds.base.migrations import reduce_by_name, upgrade_config
from ray_wds.base.values import as_field, main_type
from ray_wds.source.mix import Mix, as_source
from ray_wds.training import config_keys as topics
from ray_wds.training.config_keys import SET_KEYS, Default, Keywords
from ray_wds.training.config_record import plain_values

SHARD_KEYS = ("train_shards", "val_shards")  # Each may be a dict of names, and so have entries.
# A config may have only one of each pair.
RIVALS = (
    {"batch_size", "global_batch_size"},
    {"loss", "compute_loss"},
    {"loss", "global_loss"},
    {"compute_loss", "global_loss"},
    {"warmup_epochs", "warmup_steps"},
    *({name, f"optimizer_args.{name}"} for name in ("lr", "momentum", "weight_decay")),
)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(  # a dataclass lists the fields of its last base first
    topics.Devices,
    topics.Loading,
    topics.Keeping,
    topics.Validating,
    topics.Optimizing,
    topics.Model,
    topics.Samples,
    topics.Selecting,
    topics.FirstRun,
):
    """The typed form of `train_loop`'s config, checked when it is made.

    It makes its paths absolute, so they hold on workers, which run in another directory:

        TorchTrainer(train_loop, train_loop_config=TrainConfig(train_shards="data").to_dict())
    """

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, as_key(field, getattr(self, field.name)))
        given = {*self.to_dict(), *(f"optimizer_args.{name}" for name in self.optimizer_args or {})}
        for pair in RIVALS:
            if pair <= given:
                raise ConfigError(f"Give {' or '.join(sorted(pair))}, not both.")
        if self.resampled and not self.steps_per_epoch:
            raise ConfigError("resampled never runs out of samples, so it needs steps_per_epoch.")
        if self.val_split and self.val_shards:
            raise ConfigError("Give val_shards or val_split, not both.")
        if self.val_select is not None and not validates(self):
            raise ConfigError("val_select needs val_shards or val_split to select from.")
        if self.mix_weights or self.mix_one_per_step:
            mix = as_source(self.train_shards)
            if not isinstance(mix, Mix):
                key = "mix_weights" if self.mix_weights else "mix_one_per_step"
                raise ConfigError(f"{key} needs a train_shards that is a dict of names, or a Mix.")
            if self.mix_weights:
                mix.with_weights(self.mix_weights)
        if self.best_mode and not (self.best_metric or self.patience):
            raise ConfigError("best_mode says which end of best_metric is best, so give that too.")
        if (self.encode is None) != (self.global_loss is None):
            raise ConfigError("encode gives its tensors to global_loss, so give both or neither.")
        if (self.mixup or self.cutmix) and self.encode is not None:
            raise ConfigError("mixup and cutmix mix class labels, which global_loss does not have.")
        if self.strategy == "fsdp" and self.find_unused_parameters:
            raise ConfigError(
                "Under fsdp all ranks must use the same parameters in a step, so it cannot have "
                "find_unused_parameters."
            )
        validation_sets(self)  # which checks their parts

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "TrainConfig":
        """Check a config. An unknown key is an error that names the nearest known one.

        A key such as "model_args.drop_rate" sets one entry of a dict.
        """
        values = with_changes({}, values)
        if "train_shards" not in values:
            raise ConfigError("The config needs train_shards, such as 'train-{000..099}.tar'.")
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        """Return the keys that differ from their defaults, for `train_loop_config` or Tune."""
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {field.name: value for field, value in values if not _is_default(field, value)}

    def __reduce_ex__(self, protocol: Any) -> Any:
        is_subclass = type(self) is not TrainConfig
        return super().__reduce_ex__(protocol) if is_subclass else reduce_by_name(self)

    def __getstate__(self) -> dict[str, Any]:
        return {"given": self.to_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        vars(self).update(defaults | upgrade_config(state, defaults)["given"])

    def __repr__(self) -> str:
        plain = plain_values(self)
        return f"TrainConfig({', '.join(f'{name}={plain[name]!r}' for name in self.to_dict())})"


FIELDS = {field.name: field for field in dataclasses.fields(TrainConfig)}
DICT_KEYS = tuple(name for name, field in FIELDS.items() if main_type(field.type) == Keywords)


def validates(config: TrainConfig) -> bool:
    return bool(config.val_shards or config.val_split)


def takes_pairs(config: TrainConfig) -> bool:
    """Tell whether the loop itself runs the model, on batches of (input, target)."""
    return config.compute_loss is None and config.encode is None


def validation_sets(config: TrainConfig) -> dict[str, TrainConfig]:
    """Return each set as the config of a run that validates on it alone. "" names an only one."""
    if not isinstance(config.val_shards, Mapping):
        return {"": config} if validates(config) else {}
    sets = {}
    for name, given in config.val_shards.items():
        parts = given if isinstance(given, Mapping) else {"shards": given}
        changes = {SET_KEYS[part]: value for part, value in parts.items() if value is not None}
        if "compute_loss" in changes:
            changes |= dict.fromkeys(("loss", "loss_args", "encode", "global_loss"))
        if "batch_size" in changes:
            changes |= {"global_batch_size": None, "grad_accum_steps": 1}
        try:
            sets[name] = dataclasses.replace(config, **changes)
        except ConfigError as error:
            raise ConfigError(f"In val_shards.{name}: {error}") from None
    return sets


def own_parts(config: TrainConfig, name: str) -> Mapping[str, Any]:
    """Return what a validation set was given as a dict. A set without any is pooled."""
    given = config.val_shards[name] if isinstance(config.val_shards, Mapping) else None
    return given if isinstance(given, Mapping) else {}


def set_of_metric(config: TrainConfig, metric: str) -> tuple[str, str]:
    """Return the named set that a metric scores, or "", and the metric's name without that."""
    for name in sorted(filter(None, validation_sets(config)), key=len, reverse=True):
        for prefix in ("val_ema_", "val_"):
            if metric.startswith(f"{prefix}{name}_"):
                return name, prefix + metric.removeprefix(f"{prefix}{name}_")
    return "", metric


def with_changes(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config's values with changes, where a dotted key changes one entry of a dict."""
    changed = dict(values)
    for dotted in sorted(changes, key=lambda name: str(name).count(".")):  # whole dicts first
        name, *path = str(dotted).split(".")
        if name not in FIELDS:
            raise unknown("config key", name, FIELDS)
        if path and name not in (*DICT_KEYS, *SHARD_KEYS):
            raise ConfigError(f"{dotted} reaches into {name}, which is not a dict.")
        changed[name] = _with_entry(changed.get(name), path, changes[dotted])
    return changed


def _with_entry(entries: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    entries = dict(entries) if isinstance(entries, Mapping) else {}
    return entries | {path[0]: _with_entry(entries.get(path[0]), path[1:], value)}


def _is_default(field: dataclasses.Field[Any], value: Any) -> bool:
    return (
        isinstance(value, Default) if isinstance(field.default, Default) else value == field.default
    )


def as_key(field: dataclasses.Field[Any], value: Any) -> Any:
    """Read a config's value. None stands for the key's default."""
    is_default = value is None or (isinstance(value, Default) and value == field.default)
    return field.default if is_default and field.default is not MISSING else as_field(field, value)


def spelled(typed: str) -> str:
    """Use underscores in a key and a keyword. Metrics' names and deeper entries stay as typed."""
    parts = typed.split(".")
    names = 2 if parts[0].replace("-", "_").endswith("_args") else 1
    return ".".join([*(part.replace("-", "_") for part in parts[:names]), *parts[names:]])


def top_key(dotted: str) -> str:
    return dotted.partition(".")[0]


def entries_of(key: str, entries: Mapping[Any, Any]) -> dict[str, Any]:
    """Return a dict's entries under dotted keys, so that each changes only itself."""
    return {spelled(f"{key}.{name}"): value for name, value in entries.items()}


def changed(config: TrainConfig, changes: Mapping[str, Any]) -> TrainConfig:
    return TrainConfig(**with_changes(config.to_dict(), changes))


def value_at(config: TrainConfig, dotted: str) -> Any:
    """Return a key's or an entry's value, or None if there is no such entry."""
    name, *path = dotted.split(".")
    value = getattr(config, name)
    for entry in path:
        value = value.get(entry) if isinstance(value, Mapping) else None
    return value
