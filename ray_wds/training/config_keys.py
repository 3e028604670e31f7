"""The keys of `TrainConfig` by topic. Its checks, its flags and docs/reference.md come from here.

A key's annotation says how it is read, unless it names a function to `read` it. A whole number is
at least 1 and any other number at least 0, unless the key gives bounds. The first type of
a union is that of the key's flag.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass
from typing import Any, Literal, get_args

import numpy as np

from ray_wds.base.errors import ConfigError, unknown
from ray_wds.base.values import (
    as_choice,
    as_count,
    as_number,
    as_path,
    as_type,
    meant_switch,
    parse_size,
    setting,
)
from ray_wds.source.data_source import DataSource, checked_counts
from ray_wds.source.mix import Mix, as_source
from ray_wds.storage.patterns import Shards, absolute, absolute_patterns
from ray_wds.training.named import is_name

Named = str | Callable[..., Any]  # a callable, or its name as "package.module:function"
Location = str | os.PathLike[str]
Keywords = Mapping[str, Any]
MediaPreset = Literal["audio", "video"]
Preset = Literal["imagenet", "clip", "cifar", "plain", MediaPreset]
MEDIA_PRESETS = get_args(MediaPreset)
Size = str | int  # like "50GB", or bytes
# What a named validation set may have of its own, and the key that each stands for.
SET_KEYS = {
    "shards": "val_shards",
    "transform": "val_transform",
    "collate_fn": "val_collate_fn",
    **{name: name for name in ("compute_loss", "metrics", "batch_size")},
}


class Default(float):
    """A default that can be told from the same number when a user gives it."""


def key(help: str, default: Any = None, **how: Any) -> Any:
    return setting(default, help, **how)


def as_shards(name: str, value: Any) -> Any:
    if isinstance(value, DataSource):
        return value
    if isinstance(value, Mapping):
        Mix(value)  # which checks the names
        return {source: as_shards(name, shards) for source, shards in value.items()}
    patterns = absolute_patterns(value)
    return patterns[0] if len(patterns) == 1 else patterns


def _as_val_shards(name: str, value: Any) -> Any:
    if not (isinstance(value, Mapping) and value):
        return as_shards(name, value)
    sets = {}
    for label, given in value.items():
        parts = dict(given) if isinstance(given, Mapping) else {"shards": given}
        for part in parts.keys() - SET_KEYS.keys():
            raise unknown(f"entry of {name}.{label}", part, SET_KEYS)
        if "shards" not in parts:
            raise ConfigError(f"{name}.{label} needs an entry shards.")
        if f"{label}_".startswith("ema_"):
            raise ConfigError(f"val_{label}_loss would be the average's. Rename {name}.{label}.")
        parts["shards"] = as_shards(name, {label: parts["shards"]})[label]
        sets[label] = parts if isinstance(given, Mapping) else parts["shards"]
    return sets


def same_shards(one: Any, other: Any) -> bool:
    if isinstance(one, Mapping) and any(isinstance(each, Mapping) for each in one.values()):
        return False  # validation sets with parts of their own
    return one is not None and repr(as_source(one)) == repr(as_source(other))


def as_location(name: str, value: Any) -> str:
    return absolute(as_path(name, value))


def as_checkpoint(name: str, value: Any) -> Any:
    is_rays_checkpoint = hasattr(value, "filesystem")
    return value if is_rays_checkpoint else as_location(name, value)


def _as_name(name: str, value: Any) -> str:
    """A YAML library makes a number or a date of a name such as 42 or 2026-01-31."""
    if isinstance(value, list | tuple | Mapping):
        raise ConfigError(f"{name} must be text, not {value!r}.")
    if not str(value).strip():
        raise ConfigError(f"{name} is empty. Leave it out to get a new one.")
    return str(value)


def _as_condition(name: str, value: Any) -> Any:
    """Parse a condition now, so that a mistake shows where the config is written."""
    from ray_wds.views.conditions import Condition  # which loads pyarrow

    value = as_type(name, value, Named)
    if isinstance(value, str) and not is_name(value):
        Condition(value)
    return value


def _as_dict(name: str, value: Any) -> dict[str, Any] | None:
    if not hasattr(value, "items") or not all(isinstance(entry, str) for entry, _ in value.items()):
        raise ConfigError(f"{name} must be a dict of names, not {value!r}.")
    return _without_numpy(dict(value.items())) or None


def _without_numpy(value: Any) -> Any:
    """Searchers give NumPy's numbers."""
    if type(value) is dict:
        return {name: _without_numpy(entry) for name, entry in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy, value))
    return value.item() if isinstance(value, np.generic) else value


def _as_tuple(name: str, value: Any) -> tuple[Any, ...]:
    """Take a sequence, one item, or text with commas."""
    if isinstance(value, str):
        return tuple(part.strip() for part in value.split(","))
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _as_words(name: str, value: Any) -> tuple[str, ...]:
    return tuple(as_type(name, word, str) for word in _as_tuple(name, value))


def _as_steps(name: str, value: Any) -> Any:
    steps = [as_type(name, step, Named) for step in _as_tuple(name, value)]
    return steps[0] if len(steps) == 1 else steps or None


def _as_epochs(name: str, value: Any) -> tuple[float, ...]:
    epochs = _as_tuple(name, value) if np.ndim(value) == 0 else value
    return tuple(float(as_number(name, epoch)) for epoch in epochs)


def _as_sides(name: str, value: Any) -> int | tuple[int, ...]:
    if np.ndim(value) == 0:
        return as_count(name, value)
    return tuple(as_count(name, side) for side in value)


def _as_size(name: str, value: Any, may_be_zero: bool = True) -> Any:
    parse_size(name, value, may_be_zero)
    return value  # as it was written, which is how trackers should show it


def _as_schedule(name: str, value: Any) -> Any:
    if callable(value) or ":" in str(value):
        return as_type(name, value, Named)
    return as_choice(name, value, ("constant", "linear", "cosine", "multistep", "wsd"))


def _as_amp(name: str, value: Any) -> str | None:
    switch = meant_switch(value)
    if switch is None:
        return as_choice(name, value, ("bf16", "fp16"))
    return "bf16" if switch else None


@dataclass(frozen=True, kw_only=True)
class FirstRun:
    """A first run"""

    train_shards: Shards | DataSource | Keywords = key(
        "Pattern, glob, folder, URL, index or view file. For a mixture, train_shards.NAME each.",
        MISSING,
        read=as_shards,
    )
    val_shards: Shards | DataSource | Keywords | None = key(
        "Validation shards, or named sets.", read=_as_val_shards
    )
    model: Named = key(
        "torchvision's, timm/NAME, hf/NAME, trivial, small_cnn, module:factory.", "resnet18"
    )
    num_classes: int = key("Given to the model; a label outside it stops the run.", 1000)
    preset: Preset = key("How samples become inputs.", "imagenet")
    epochs: int | None = key("Epochs to train: 1 by default, or as many as max_steps takes.")
    batch_size: int | None = key("Samples per rank and forward pass; 64 by default.")
    lr: float = key("Peak learning rate.", Default(0.1))
    name: str | None = key("The run's folder. Running again under it resumes.", read=_as_name)


@dataclass(frozen=True, kw_only=True)
class Selecting:
    """Selecting and mixing"""

    train_select: Named | None = key(
        "A condition such as 'width >= 256', or a function of the raw sample.", read=_as_condition
    )
    val_select: Named | None = key("The same for validation.", read=_as_condition)
    val_split: float | None = key("Share of train_shards to validate on.", most=1)
    mix_weights: Keywords | None = key(
        "Name to weight, for a mixture's sources; by default their sizes.", read=_as_dict
    )
    mix_one_per_step: bool = key("Take each step from one of a mixture's sources.", False)


@dataclass(frozen=True, kw_only=True)
class Samples:
    """Samples and batches"""

    image_size: int | Sequence[int] | None = key("Side of the input in pixels.", read=_as_sides)
    image_field: str | Sequence[str] | None = key("The image's field, if it is not a usual one.")
    label_field: str = key("Field of the label, or a path in one: json.label.", "cls")
    transform: Named | None = key("Raw sample to (input, target), in place of the preset.")
    transform_args: Keywords | None = key("Keywords for the transform or preset.", read=_as_dict)
    augment: Named | None = key(
        "randaugment, trivialaugment, autoaugment, augmix, a callable, or a list.", read=_as_steps
    )
    val_transform: Named | None = key("For validation; by default, transform.")
    collate_fn: Named | None = key("Joins the samples of one forward pass; by default torch's.")
    val_collate_fn: Named | None = key("For validation; by default, collate_fn.")
    batch_transform: Named | None = key("Changes each training batch, or (inputs, targets).")
    mixup: float = key("MixUp's alpha, such as 0.8; 0 does not mix.", 0.0)
    cutmix: float = key("CutMix's alpha, such as 1; 0 does not mix.", 0.0)


@dataclass(frozen=True, kw_only=True)
class Model:
    """Model and loss"""

    model_args: Keywords | None = key("Keywords for the model's factory or library.", read=_as_dict)
    pretrained: bool = key("Start from published weights; a factory gets pretrained=True.", False)
    loss: Named | None = key("loss(output, target), a batch mean; by default cross-entropy.")
    compute_loss: Named | None = key("compute_loss(model, batch), for any batch; replaces loss.")
    encode: Named | None = key("encode(model, batch), which gives global_loss its tensors.")
    global_loss: Named | None = key("global_loss(*tensors) of the whole global batch.")
    loss_args: Keywords | None = key("Keywords for the loss, such as weight.", read=_as_dict)
    ema_decay: float | None = key("Keep a moving average of the weights, such as 0.999.", most=1)


@dataclass(frozen=True, kw_only=True)
class Optimizing:
    """Optimizer and schedule"""

    max_steps: int | None = key("Stop after so many optimizer steps, unless epochs end first.")
    global_batch_size: int | None = key("Samples per optimizer step, instead of batch_size.")
    grad_accum_steps: int = key("Forward passes per optimizer step.", 1)
    optimizer: Named = key("sgd, adamw or module:factory.", "sgd")
    optimizer_args: Keywords | None = key("Further keywords, such as betas.", read=_as_dict)
    momentum: float = key("SGD's momentum.", Default(0.9))
    weight_decay: float = key("Weight decay.", Default(0.0))
    no_decay: Sequence[str] = key(
        "Parameters without weight decay: bias, norm, embedding, or name patterns.",
        (),
        read=_as_words,
    )
    layer_decay: float | None = key(
        "Each layer's rate is this share of the next one's.", most=1, positive=True
    )
    clip_grad: float | None = key("Largest norm of the gradient; 0 does not clip.")
    lr_schedule: Named = key(
        "constant, linear, cosine, multistep, wsd, or a function from progress to a factor.",
        "constant",
        read=_as_schedule,
    )
    warmup_epochs: float = key("Epochs of linear warm-up; may be a fraction.", 0.0)
    warmup_steps: int = key("The same in optimizer steps.", 0, least=0)
    min_lr: float = key("The rate at which the schedule ends, instead of 0.", 0.0)
    cooldown: float | None = key(
        "Share of the run in which wsd decays; 0.2 by default.", most=1, positive=True
    )
    lr_milestones: Sequence[float] | None = key(
        "Epochs at which multistep decays; by default at 1/2 and 3/4 of the run.", read=_as_epochs
    )
    lr_gamma: float = key("multistep's factor.", 0.1)
    seed: int = key("Decides weights, order, augmentation and dropout.", 0, least=0)


@dataclass(frozen=True, kw_only=True)
class Validating:
    """Validation and early stopping"""

    val_steps: int | None = key("Validate on only the first so many batches.")
    val_every_steps: int | None = key("Validate every so many steps, besides each epoch.")
    metrics: Keywords | None = key(
        "Name to a torchmetrics object or a function(output, target).", read=_as_dict
    )
    best_metric: str | None = key("Keep the best checkpoint by this, such as val_acc, in best/.")
    best_mode: Literal["min", "max"] | None = key("Which end is best, if the metric does not tell.")
    patience: int | None = key(
        "Stop after so many validations without a better best_metric or val_loss."
    )
    callbacks: Sequence[str] | Sequence[Any] = key(
        "Objects, or module:Class, with after_step or after_validation.", (), read=_as_tuple
    )


@dataclass(frozen=True, kw_only=True)
class Keeping:
    """Checkpoints and logs"""

    storage_path: Location | None = key(
        "Folder or URL that holds runs; ./runs by default.", read=as_location
    )
    checkpoint_every_steps: int | None = key("Also checkpoint every so many steps.")
    checkpoint_every_s: float | None = key("The same in seconds; 0 does not.")
    keep_checkpoints: int | None = key("Keep only the latest so many.")
    save_frozen: bool = key("False leaves unchanged frozen parameters out of checkpoints.", True)
    resume_from: Location | None = key("Checkpoint or run to continue from.", read=as_checkpoint)
    init_from: Location | None = key(
        "Checkpoint, run or safetensors file to take weights from.", read=as_checkpoint
    )
    allow_changed_data: bool = key("Resume although the training shards have changed.", False)
    trackers: Sequence[str] | Sequence[Any] = key(
        "Any of jsonl, tensorboard, mlflow, wandb and neptune.",
        ("jsonl", "tensorboard"),
        read=_as_tuple,
    )
    log_every_s: float = key("Seconds between progress lines.", 20.0)


@dataclass(frozen=True, kw_only=True)
class Loading:
    """Loading"""

    loader_workers: int | None = key(
        "Loader processes per rank; by default its CPUs but one, from 2 to 8.", least=0
    )
    stall_timeout_s: float = key("Stop if one sample takes so many seconds; 0 never does.", 600.0)
    shuffle: bool = key("Shuffle the training samples.", True)
    shuffle_window: int | None = key("Whole shards mixed at a time; by default as many as fit.")
    streams: int | None = key("Parts that a pass is cut into; by default as the shards need.")
    drop_last: bool = key("Drop an epoch's short last step.", False)
    resampled: bool = key("Draw shards with replacement; needs steps_per_epoch.", False)
    steps_per_epoch: int | None = key("Epochs of this length, which carry on through the data.")
    on_error: Literal["raise", "skip"] = key("What a bad sample does.", "raise")
    max_skip_share: float = key("Stop when a rank has skipped a larger share.", 0.05)
    cache_dir: Location | None = key(
        "Cache folder; by default RAY_WDS_CACHE or the user's.", read=as_location
    )
    cache_size: Size | None = key(
        "Like 50GB, or 0 for no disk; by default half of the free disk.", read=_as_size
    )
    cache_key: str | None = key("Lets later jobs use copies of shards that have no version.")
    block_size: Size | None = key(
        "Fetch by range in blocks of this size, like 1MB; 0 for whole shards.", read=_as_size
    )
    fetch_memory: Size = key(
        "The most that a rank holds of data fetched ahead.", "1GB", read=_as_size, may_be_zero=False
    )
    decoded_cache: Size | None = key("Size of each node's cache of decoded samples.", read=_as_size)
    counts: Location | bool | None = key(
        "File of train_shards' counts, or false to scan.",
        read=lambda name, value: checked_counts(value),
    )
    timeout_s: float | None = key("Seconds of silence before a transfer is retried; 30 by default.")
    retries: int | None = key("Of a failing transfer; by default enough for 5 minutes.", least=0)


@dataclass(frozen=True, kw_only=True)
class Devices:
    """Devices and speed"""

    # What runs the loop reads these three. They are here so that a search space can hold them.
    num_workers: int | None = key("Ranks; by default the cluster's GPUs, or 1 in a trial.")
    num_cpus_per_worker: float | None = key("CPUs reserved for each rank; 1 by default.")
    use_gpu: bool | None = key("Train on GPUs; by default wherever there are any.")
    strategy: Literal["ddp", "fsdp"] = key(
        "fsdp shards the model and optimizer over the ranks.", "ddp"
    )
    shard_modules: Sequence[str] = key(
        "Class names of the blocks to shard or recompute.", (), read=_as_words
    )
    activation_checkpointing: bool = key("Recompute blocks in the backward pass.", False)
    amp: Literal["bf16", "fp16"] | bool | None = key("Autocast type; true is bf16.", read=_as_amp)
    compile: bool = key("torch.compile, once for each input shape.", False)
    channels_last: bool = key("Use the channels-last memory format.", False)
    tf32: bool | None = key("Let GPUs round float32 products to TF32; by default as torch does.")
    cudnn_benchmark: bool | None = key("Let cuDNN time its algorithms; runs may then differ.")
    sync_bn: bool = key("Use SyncBatchNorm on GPUs.", False)
    find_unused_parameters: bool = key("For models that skip parameters in some steps.", False)
    process_group_timeout_s: float | None = key(
        "Seconds that a rank waits for the others; 1,800 by default.", positive=True
    )


TOPICS = (FirstRun, Selecting, Samples, Model, Optimizing, Validating, Keeping, Loading, Devices)

# The keys that predicting reads: those that it takes from the checkpoint, and those of its own job.
# Of each pair, the first is the one that validation used, if it was given.
RECORDED_PAIRS = (
    ("val_transform", "transform"),
    ("val_collate_fn", "collate_fn"),
    ("compute_loss", "loss", "encode"),
    ("global_batch_size", "batch_size"),
)
RECORDED = (
    *("model", "model_args", "num_classes", "pretrained", "amp", "channels_last", "seed"),
    *("preset", "image_size", "image_field", "label_field", "transform_args", "loss_args"),
    *("metrics", "loader_workers", "on_error", "max_skip_share", "stall_timeout_s", "init_from"),
)
OF_THE_JOB = (
    *("cache_dir", "cache_size", "counts", "timeout_s", "retries", "compile", "log_every_s"),
    *("val_select", "cache_key", "block_size", "fetch_memory"),
    *("num_workers", "num_cpus_per_worker", "use_gpu"),
)
PREDICT_KEYS = {*RECORDED, *OF_THE_JOB, *(key for pair in RECORDED_PAIRS for key in pair)}
# The keys that exporting reads: those that build the model, and those of the transform.
MODEL_KEYS = {"model", "model_args", "num_classes", "pretrained", "image_size", "seed", "init_from"}
EXPORT_KEYS = MODEL_KEYS | {"preset", "transform", "val_transform", "transform_args"}
