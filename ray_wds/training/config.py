"""`TrainConfig`: the flat settings of `train_loop`. The command line's flags are made from it."""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field
from typing import Any

import numpy as np

from ray_wds.base.errors import ConfigError, check_count, unknown
from ray_wds.base.sizes import parse_size
from ray_wds.data.source.data_source import DataSource
from ray_wds.data.storage.locations import redact
from ray_wds.data.storage.patterns import Shards, absolute, absolute_patterns

Named = str | Callable[..., Any]  # a callable, or its name as "package.module:function"
Location = str | os.PathLike[str]


def _key(
    text: str, default: Any = None, *, kind: Any, least: float | None = None, among: Any = None
) -> Any:
    """Declare a key. `kind` is its type on the command line, and `least` or `among` its range."""
    return field(
        default=default, metadata={"help": text, "kind": kind, "least": least, "among": among}
    )


def _count(text: str, default: int | None = None, least: int = 1) -> Any:
    return _key(text, default, kind=int, least=least)


def _number(text: str, default: float | None = None) -> Any:
    return _key(text, default, kind=float, least=0)


def _text(text: str, default: Any = None, among: tuple[str, ...] | None = None) -> Any:
    return _key(text, default, kind=str, among=among)


def _flag(text: str, default: bool | None = False) -> Any:
    return _key(text, default, kind=bool)


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The typed form of `train_loop`'s config, checked when it is made.

    It makes its paths absolute, so they hold on workers, which run in another directory:

        TorchTrainer(train_loop, train_loop_config=TrainConfig(train_shards="data").to_dict())
    """

    # fmt: off
    train_shards: DataSource | Shards = _text("Pattern, glob, folder, URL or index.", MISSING)
    val_shards: DataSource | Shards | None = _text("Shards to validate on.")
    preset: str = _text("Image pipeline.", "imagenet", ("imagenet", "cifar", "plain"))
    image_size: int | Sequence[int] | None = _key("Side in pixels, if not the preset's.", kind=int)
    image_field: str | None = _text("Field of the image, if not jpg, jpeg, png or webp.")
    label_field: str = _text("Field of the label, or a path in one: json.label.", "cls")
    transform: Named | None = _text("Raw sample to (input, target); replaces the preset.")
    val_transform: Named | None = _text("The same for validation; by default, transform.")
    collate_fn: Named | None = _text("Joins samples to an (input, target) batch.")

    model: Named = _text("torchvision name, trivial, small_cnn or module:factory.", "resnet18")
    num_classes: int = _count("Passed to the model's factory.", 1000)
    loss: Named | None = _text("loss(output, target), a batch mean; by default cross-entropy.")
    sync_bn: bool = _flag("Share BatchNorm statistics among GPUs.")
    amp: str | bool | None = _text("Autocast type.", None, ("bf16", "fp16"))
    find_unused_parameters: bool = _flag("For models that skip parameters in some steps.")

    epochs: int | None = _count("Epochs to train: 1 by default, or as many as max_steps takes.")
    max_steps: int | None = _count("Stop after this many optimizer steps.")
    batch_size: int | None = _count("Samples per rank and forward pass; 64 by default.")
    global_batch_size: int | None = _count("Samples per optimizer step, instead of batch_size.")
    grad_accum_steps: int = _count("Forward passes per optimizer step.", 1)
    optimizer: Named = _text("sgd, adamw or module:factory.", "sgd")
    lr: float = _number("Peak learning rate.", 0.1)
    momentum: float = _number("SGD's momentum.", 0.9)
    weight_decay: float = _number("Weight decay.", 0.0)
    clip_grad: float | None = _number("Largest norm of the gradient.")
    lr_schedule: str = _text("After warm-up.", "constant", ("constant", "multistep", "cosine"))
    warmup_epochs: float = _number("Epochs of linear warm-up.", 0.0)
    lr_milestones: Sequence[float] | None = _key(
        "Epochs at which multistep decays; by default at 1/2 and 3/4.", kind=tuple[float, ...]
    )
    lr_gamma: float = _number("multistep's factor.", 0.1)
    seed: int = _count("Decides weights, order, augmentation and dropout.", 0, least=0)

    val_steps: int | None = _count("Validate on only this many batches.")
    val_every_steps: int | None = _count("Validate every so many steps, besides each epoch.")
    checkpoint_every_steps: int | None = _count("Checkpoint every so many steps too.")
    checkpoint_every_s: float | None = _number("Checkpoint every so many seconds too.")
    keep_checkpoints: int | None = _count("Keep only the latest so many.")
    resume_from: Location | None = _text("Checkpoint or run folder to continue from.")
    init_from: Location | None = _text("Checkpoint or run folder to take the weights from.")
    storage_path: Location | None = _text("Folder or URL that holds runs; ./runs by default.")
    name: str | None = _text("The run's folder. Running again under it resumes.")
    trackers: Sequence[Any] = _key(
        "Any of jsonl, tensorboard, mlflow, wandb and neptune.",
        ("jsonl", "tensorboard"), kind=tuple[str, ...],
    )
    log_every_s: float = _number("Seconds between progress lines.", 20.0)

    loader_workers: int = _count("Loader processes per rank.", 2, least=0)
    shuffle: bool = _flag("Shuffle the training samples.", True)
    shuffle_window: int | None = _count("Shards mixed at a time: all if local, else 4.")
    streams: int | None = _count("Parts the shards are cut into: 1 if local, else the ranks.")
    drop_last: bool = _flag("Drop an epoch's short last step.")
    resampled: bool = _flag("Draw shards with replacement; needs steps_per_epoch.")
    steps_per_epoch: int | None = _count("Epochs of this length, which carry on through the data.")
    on_error: str = _text("What a bad sample does.", "raise", ("raise", "skip"))
    max_skip_share: float = _number("Stop when more than this share is skipped.", 0.05)
    cache_dir: Location | None = _text("Cache folder; by default RAY_WDS_CACHE or the user's.")
    cache_size: int | str | None = _text("Like 50GB; by default half of the free disk.")
    counts: Location | bool | None = _text("File of train_shards' counts, or false to scan.")
    timeout_s: float | None = _number("Seconds of silence before a transfer is retried (30).")
    retries: int | None = _count("Retries of a transfer that makes no progress (6).", least=0)

    # What runs the loop reads these. They are here so that a search space can hold them.
    num_workers: int | None = _count("Ranks: by default the cluster's GPUs, or 1 without any.")
    num_cpus_per_worker: float | None = _number("CPUs reserved for each rank; 1 by default.")
    use_gpu: bool | None = _flag("Train on GPUs; by default wherever there are any.", None)
    # fmt: on

    def __post_init__(self) -> None:
        for key in dataclasses.fields(self):
            object.__setattr__(self, key.name, _checked(key, getattr(self, key.name)))
        if self.batch_size and self.global_batch_size:
            raise ConfigError(
                f"Give batch_size ({self.batch_size}, per rank) or global_batch_size "
                f"({self.global_batch_size}, over all ranks), not both."
            )
        if self.resampled and not self.steps_per_epoch:
            raise ConfigError("resampled never runs out of samples, so it needs steps_per_epoch.")
        if self.cache_size is not None:
            parse_size("cache_size", self.cache_size)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "TrainConfig":
        """Check a config. An unknown key is an error that names the nearest known one."""
        known = [key.name for key in dataclasses.fields(cls)]
        for name in values:
            if name not in known:
                raise unknown("config key", name, known)
        if "train_shards" not in values:
            raise ConfigError("The config needs train_shards, such as 'train-{000..099}.tar'.")
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        """Return the keys that differ from their defaults, for `train_loop_config` or Tune."""
        values = ((key, getattr(self, key.name)) for key in dataclasses.fields(self))
        return {key.name: value for key, value in values if value != key.default}

    def __repr__(self) -> str:
        shown = (f"{name}={_plain(value)!r}" for name, value in self.to_dict().items())
        return f"TrainConfig({', '.join(shown)})"


def plain_values(config: TrainConfig) -> dict[str, Any]:
    """Return every key as JSON would hold it, without secrets, for checkpoints and trackers."""
    return {name: _plain(value) for name, value in vars(config).items()}


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):  # which torch.load would refuse
        return _plain(value.item())
    if isinstance(value, str):
        return redact(value)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, DataSource):
        return _plain(value._patterns)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}:{named.__qualname__}"


def _checked(key: dataclasses.Field[Any], value: Any) -> Any:
    name, kind, least, among = key.name, *(key.metadata[n] for n in ("kind", "least", "among"))
    if hasattr(value, "item") and getattr(value, "ndim", 1) == 0:  # searchers give NumPy scalars
        value = value.item()
    if value is None and key.default is not MISSING:
        return key.default
    if name.endswith("_shards"):
        if isinstance(value, DataSource):
            return value
        patterns = absolute_patterns(value)
        return patterns[0] if len(patterns) == 1 else patterns
    if name in ("resume_from", "init_from") and hasattr(value, "filesystem"):  # Ray's Checkpoint
        return value
    if name == "counts" and (isinstance(value, bool | Mapping) or value in ("true", "false")):
        return value == "true" if isinstance(value, str) else value
    if name in ("resume_from", "init_from", "storage_path", "cache_dir", "counts"):
        if not isinstance(value, str | os.PathLike):
            raise ConfigError(f"{name} must be a path or a URL, not {value!r}.")
        return absolute(os.fspath(value))
    if name == "lr_milestones":
        try:
            return tuple(map(float, np.atleast_1d(value)))
        except (TypeError, ValueError):
            raise ConfigError(f"lr_milestones must be numbers of epochs, not {value!r}.") from None
    if name == "trackers":
        return tuple(value) if isinstance(value, list | tuple) else (value,)
    if name == "amp" and isinstance(value, bool):
        return "bf16" if value else None
    if among:
        spelled = str(value).lower().replace("_", "").replace("-", "")
        if spelled not in among:
            raise unknown(name, value, among)
        return spelled
    if kind is bool and value not in (True, False):
        raise ConfigError(f"{name} must be True or False, not {value!r}.")
    if kind is int and least is not None:
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        check_count(name, value, least)
    if kind is float and not (isinstance(value, int | float) and least <= value < math.inf):
        raise ConfigError(f"{name} must be a number of at least {least}, not {value!r}.")
    return value
