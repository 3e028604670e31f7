"""`TrainConfig`: the flat settings of `train_loop`. The command line's flags are made from it."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass
from typing import Any

import numpy as np

from ray_wds.base.errors import ConfigError, unknown
from ray_wds.data.source.data_source import DataSource
from ray_wds.data.storage.locations import redact
from ray_wds.data.storage.patterns import Shards
from ray_wds.training import keys
from ray_wds.training.keys import choice, count, key, number, switch

Named = str | Callable[..., Any]  # a callable, or its name as "package.module:function"
Location = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The typed form of `train_loop`'s config, checked when it is made.

    It makes its paths absolute, so they hold on workers, which run in another directory:

        TorchTrainer(train_loop, train_loop_config=TrainConfig(train_shards="data").to_dict())
    """

    train_shards: DataSource | Shards = key(
        "Pattern, glob, folder, URL or index.", MISSING, check=keys.as_shards
    )
    val_shards: DataSource | Shards | None = key("Shards to validate on.", check=keys.as_shards)
    preset: str = choice("Image pipeline.", "imagenet", ("imagenet", "cifar", "plain"))
    image_size: int | Sequence[int] | None = key(
        "Side in pixels, if not the preset's.", check=keys.as_sides, kind=int
    )
    image_field: str | None = key("Field of the image, if not jpg, jpeg, png or webp.")
    label_field: str = key("Field of the label, or a path in one: json.label.", "cls")
    transform: Named | None = key("Raw sample to (input, target); replaces the preset.")
    val_transform: Named | None = key("The same for validation; by default, transform.")
    collate_fn: Named | None = key("Joins samples to an (input, target) batch.")

    model: Named = key("torchvision name, trivial, small_cnn or module:factory.", "resnet18")
    num_classes: int = count("Passed to the model's factory.", 1000)
    loss: Named | None = key("loss(output, target), a batch mean; by default cross-entropy.")
    sync_bn: bool = switch("Share BatchNorm statistics among GPUs.")
    amp: str | bool | None = choice("Autocast type.", None, ("bf16", "fp16"), if_true="bf16")
    find_unused_parameters: bool = switch("For models that skip parameters in some steps.")

    epochs: int | None = count("Epochs to train: 1 by default, or as many as max_steps takes.")
    max_steps: int | None = count("Stop after this many optimizer steps.")
    batch_size: int | None = count("Samples per rank and forward pass; 64 by default.")
    global_batch_size: int | None = count("Samples per optimizer step, instead of batch_size.")
    grad_accum_steps: int = count("Forward passes per optimizer step.", 1)
    optimizer: Named = key("sgd, adamw or module:factory.", "sgd")
    lr: float = number("Peak learning rate.", 0.1)
    momentum: float = number("SGD's momentum.", 0.9)
    weight_decay: float = number("Weight decay.", 0.0)
    clip_grad: float | None = number("Largest norm of the gradient; 0 does not clip.")
    lr_schedule: str = choice("After warm-up.", "constant", ("constant", "multistep", "cosine"))
    warmup_epochs: float = number("Epochs of linear warm-up.", 0.0)
    lr_milestones: Sequence[float] | None = key(
        "Epochs at which multistep decays; by default at 1/2 and 3/4.",
        check=keys.as_epochs,
        kind=tuple[float, ...],
    )
    lr_gamma: float = number("multistep's factor.", 0.1)
    seed: int = count("Decides weights, order, augmentation and dropout.", 0, least=0)

    val_steps: int | None = count("Validate on only this many batches.")
    val_every_steps: int | None = count("Validate every so many steps, besides each epoch.")
    checkpoint_every_steps: int | None = count("Checkpoint every so many steps too.")
    checkpoint_every_s: float | None = number("Checkpoint every so many seconds too; 0 does not.")
    keep_checkpoints: int | None = count("Keep only the latest so many.")
    resume_from: Location | None = key(
        "Checkpoint or run folder to continue from.", check=keys.as_checkpoint
    )
    init_from: Location | None = key(
        "Checkpoint or run folder to take the weights from.", check=keys.as_checkpoint
    )
    allow_changed_data: bool = switch("Resume although the training shards have changed.")
    storage_path: Location | None = key(
        "Folder or URL that holds runs; ./runs by default.", check=keys.as_location
    )
    name: str | None = key("The run's folder. Running again under it resumes.", check=keys.as_name)
    trackers: Sequence[Any] = key(
        "Any of jsonl, tensorboard, mlflow, wandb and neptune.",
        ("jsonl", "tensorboard"),
        check=keys.as_tuple,
        kind=tuple[str, ...],
    )
    log_every_s: float = number("Seconds between progress lines.", 20.0)

    loader_workers: int = count("Loader processes per rank.", 2, least=0)
    stall_timeout_s: float = number("Stop when a sample takes this long; 0 never does.", 600.0)
    shuffle: bool = switch("Shuffle the training samples.", True)
    shuffle_window: int | None = count("Shards mixed at a time: all if local, else 4.")
    streams: int | None = count("Parts the shards are cut into: 1 if local, else the ranks.")
    drop_last: bool = switch("Drop an epoch's short last step.")
    resampled: bool = switch("Draw shards with replacement; needs steps_per_epoch.")
    steps_per_epoch: int | None = count("Epochs of this length, which carry on through the data.")
    on_error: str = choice("What a bad sample does.", "raise", ("raise", "skip"))
    max_skip_share: float = number("Stop when more than this share is skipped.", 0.05)
    cache_dir: Location | None = key(
        "Cache folder; by default RAY_WDS_CACHE or the user's.", check=keys.as_location
    )
    cache_size: int | str | None = key(
        "Like 50GB; by default half of the free disk.", check=keys.as_size
    )
    counts: Location | bool | None = key(
        "File of train_shards' counts, or false to scan.", check=keys.as_counts
    )
    timeout_s: float | None = number("Seconds of silence before a transfer is retried (30).")
    retries: int | None = count("Retries of a failing transfer (enough for 5 minutes).", least=0)

    # What runs the loop reads these. They are here so that a search space can hold them.
    num_workers: int | None = count("Ranks: by default the cluster's GPUs, or 1 without any.")
    num_cpus_per_worker: float | None = number("CPUs reserved for each rank; 1 by default.")
    use_gpu: bool | None = switch("Train on GPUs; by default wherever there are any.", None)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _checked(field, getattr(self, field.name)))
        if self.batch_size and self.global_batch_size:
            raise ConfigError(
                f"Give batch_size ({self.batch_size}, per rank) or global_batch_size "
                f"({self.global_batch_size}, over all ranks), not both."
            )
        if self.resampled and not self.steps_per_epoch:
            raise ConfigError("resampled never runs out of samples, so it needs steps_per_epoch.")

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "TrainConfig":
        """Check a config. An unknown key is an error that names the nearest known one."""
        known = [field.name for field in dataclasses.fields(cls)]
        for name in values:
            if name not in known:
                raise unknown("config key", name, known)
        if "train_shards" not in values:
            raise ConfigError("The config needs train_shards, such as 'train-{000..099}.tar'.")
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        """Return the keys that differ from their defaults, for `train_loop_config` or Tune."""
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {field.name: value for field, value in values if value != field.default}

    def __setstate__(self, values: dict[str, Any]) -> None:
        """A pickle holds the keys of its release, and later keys take their defaults."""
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        vars(self).update(defaults | values)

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
        return _plain(value.catalog.patterns)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}:{named.__qualname__}"


def _checked(field: dataclasses.Field[Any], value: Any) -> Any:
    if hasattr(value, "item") and getattr(value, "ndim", 1) == 0:  # searchers give NumPy scalars
        value = value.item()
    if value is None and field.default is not MISSING:
        return field.default
    check = field.metadata["check"]
    return check(field.name, value) if check else value
