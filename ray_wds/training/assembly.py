"""Builds a run's components from its config. Each gets only the keys that it reads."""

import contextlib
import copy
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ray_wds.base.errors import ConfigError, listed
from ray_wds.base.seeding import seed_weights
from ray_wds.loader.loader import Loader
from ray_wds.source.mix import Mix
from ray_wds.training import transforms
from ray_wds.training.blocks import blocks_of, layer_scales, recompute_activations
from ray_wds.training.checkpoint import CheckpointFile
from ray_wds.training.global_loss import GlobalLearner, GlobalObjective
from ray_wds.training.group import Group
from ray_wds.training.learner import Learner
from ray_wds.training.losses import IGNORED_LABEL, Loss
from ray_wds.training.models import ModelRecipe, materialise
from ray_wds.training.modes import evaluating, start_training
from ray_wds.training.named import parameters, resolve
from ray_wds.training.objective import Context, Objective, OwnObjective, PairObjective, split_pair
from ray_wds.training.optimizers import (
    LossScaler,
    LrSchedule,
    Optimizer,
    OptimizerRecipe,
    without_decay,
)
from ray_wds.training.strategy import Strategy
from ray_wds.training.train_config import (
    TrainConfig,
    set_of_metric,
    takes_pairs,
    validation_sets,
)
from ray_wds.training.validation import Best, find_metrics, mode_of

log = logging.getLogger(__name__)

_AUTOCAST_TYPES: dict[Any, torch.dtype] = {"bf16": torch.bfloat16, "fp16": torch.float16}
_OWN_LOSSES = ("global_loss", "compute_loss")
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def planned_epochs(config: TrainConfig) -> float:
    return config.epochs or (math.inf if config.max_steps else 1)


def model_recipe(config: TrainConfig) -> ModelRecipe:
    return ModelRecipe(
        config.model, config.num_classes, config.pretrained, config.model_args, config.image_size
    )


def optimizer_recipe(config: TrainConfig) -> OptimizerRecipe:
    settings = {"lr": config.lr, "momentum": config.momentum, "weight_decay": config.weight_decay}
    return OptimizerRecipe(config.optimizer, settings, config.optimizer_args)


def new_model(config: TrainConfig, group: Group, files: list[CheckpointFile]) -> nn.Module:
    """Build the model where its factory does. Only rank 0's values count: it hands them out.

    `files` will be loaded into it. Published weights are fetched unless one of them is whole.
    """
    seed_weights(config.seed, group.device)
    fetch_weights = group.is_first and all(file.part("frozen") for file in files)
    with group.sharing_first_error():
        model = model_recipe(config).build(fetch_weights, needs_values=group.is_first)
        materialise(model, needs_values=group.is_first, is_loaded=bool(files))
    return model


def new_objective(config: TrainConfig, group: Group) -> Objective:
    device = group.device
    key = next((key for key in _OWN_LOSSES if getattr(config, key) is not None), "loss")
    loss = Loss(key, getattr(config, key), config.loss_args or {}, device)
    autocast: Context = contextlib.nullcontext()
    if config.amp:
        may_cache = config.strategy != "fsdp"  # It would hold a copy of every block that has run.
        autocast = torch.autocast(device.type, _AUTOCAST_TYPES[config.amp], cache_enabled=may_cache)
    if key == "global_loss":
        encode = resolve("encode", config.encode)
        return GlobalObjective(encode, group, loss, autocast, config.channels_last)
    if key == "compute_loss":
        return OwnObjective(loss, autocast, config.channels_last)
    objective = PairObjective(loss, autocast, config.channels_last)
    ignores_some = loss.ignored_label != IGNORED_LABEL
    objective.labels_are_checked = transforms.checks_labels(config) and not ignores_some
    return objective


def objective_for_set(
    its_config: TrainConfig, own: Mapping[str, Any], runs: Objective, group: Group
) -> Objective:
    """A validation set without a `compute_loss` of its own shares the run's trained loss."""
    if own.get("compute_loss") is not None:
        return new_objective(its_config, group)
    if isinstance(runs, PairObjective) and not transforms.checks_labels(its_config):
        runs = copy.copy(runs)
        runs.labels_are_checked = False
    return runs


def make_ready(
    config: TrainConfig, model: nn.Module, objective: Objective, example: Any, device: torch.device
) -> None:
    """Give lazy layers their sizes from a batch, and put the weights into the order asked for."""
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        with evaluating(model.to(device), objective.loss.module):
            objective.probe(model, example)
    for tensor in (*model.parameters(), *model.buffers()) if config.channels_last else ():
        if tensor.ndim in _CHANNELS_LAST:
            tensor.data = tensor.data.to(memory_format=_CHANNELS_LAST[tensor.ndim])


def new_strategy(config: TrainConfig, group: Group) -> Strategy:
    kind = Strategy
    if config.strategy == "fsdp" and group.size > 1:  # One rank has nothing to shard over.
        from ray_wds.training.fsdp import FullySharded

        kind = FullySharded
    return kind(group, sync_bn=config.sync_bn, find_unused_parameters=config.find_unused_parameters)


def compile_if_asked(config: TrainConfig, model: nn.Module) -> None:
    """Compile for each shape. A kernel for any shape would depend on which were seen before."""
    if not config.compile:
        return
    if torch.__version__ < "2.10" and type(model).forward.__module__.startswith("torch.nn."):
        raise ConfigError(
            f"torch {torch.__version__} would leave a plain {type(model).__name__} uncompiled. "
            "Give the model a forward method of your own, or upgrade torch."
        )
    torch.compiler.reset()  # a process may compile each function eight times, over all its runs
    model.compile(dynamic=False)


def new_learner(
    config: TrainConfig, model: nn.Module, strategy: Strategy, group: Group, loader: Loader
) -> Learner:
    """Make a model ready to train on a loader's batches."""
    device, objective = group.device, new_objective(config, group)
    batch_transform = find_batch_transform(config, device)
    example = batch_transform(loader.peek()[0])
    if takes_pairs(config):
        split_pair(example)  # which says what is wrong with any other batch
    make_ready(config, model, objective, example, device)
    start_training(model)
    model = strategy.converted(model)
    has_blocks = config.strategy == "fsdp" or config.activation_checkpointing
    if config.shard_modules and not has_blocks and group.is_first:
        log.warning("shard_modules has no effect without fsdp or activation_checkpointing.")
    blocks = blocks_of(model, config.shard_modules) if has_blocks else []
    if config.activation_checkpointing:
        recompute_activations(model, blocks)
    # This comes first, since FSDP changes the blocks' classes. It keeps the parameters' order.
    scales = layer_scales(model, config.layer_decay) if config.layer_decay else []
    if scales:
        group.say(f"layer_decay gives the first layer {min(scales):.2g} of the last one's rate.")
    strategy.place(model, blocks)

    recipe, of_loss = optimizer_recipe(config), objective.loss.trained_parameters(model)
    for name in recipe.unused:
        group.say(f"The optimizer takes no {name}, so that key has no effect.", logging.WARNING)
    if of_loss:
        group.say(f"The loss's parameters are trained too: {listed(of_loss)}.")
    is_fp16 = config.amp == "fp16"
    inner = recipe.build(
        model,
        list(of_loss.values()),
        fuse=is_fp16 and device.type == "cuda",  # which spares the scaler a wait on every step
        scales=dict(zip(model.parameters(), scales, strict=False)),
        exempt=without_decay([model, objective.loss.module], config.no_decay),
    )
    has_other_rows = loader.source.shard_list.is_grouped or config.collate_fn is not None
    kind = Learner if config.encode is None else GlobalLearner
    return kind(
        model=model,
        objective=objective,
        optimizer=Optimizer(inner),
        scaler=LossScaler(device.type, enabled=is_fp16),
        strategy=strategy,
        group=group,
        seed=config.seed,
        batch_transform=batch_transform,
        clip_grad=config.clip_grad,
        sizes_vary=config.on_error == "skip" or has_other_rows,
        example=example,
    )


def find_batch_transform(config: TrainConfig, device: torch.device) -> Callable[[Any], Any]:
    """Return all that changes a training batch: `batch_transform`, and then the mixing."""
    own = _own_batch_transform(config, device)
    if not (config.mixup or config.cutmix):
        return own
    from torchvision.transforms import v2

    alphas = ((v2.MixUp, config.mixup), (v2.CutMix, config.cutmix))
    classes = config.num_classes
    mix = v2.RandomChoice([kind(alpha=float(a), num_classes=classes) for kind, a in alphas if a])

    def mixed(batch: Any) -> Any:
        inputs, labels = split_pair(own(batch))
        if getattr(inputs, "ndim", None) not in (2, 5):
            return mix(inputs, labels)
        if inputs.ndim == 2 and config.cutmix:
            raise ConfigError("cutmix cuts boxes out of images or videos. For sounds, use mixup.")
        as_images = inputs.flatten(1, 2) if inputs.ndim == 5 else inputs[:, None, None]
        as_images, labels = mix(as_images, labels)
        return as_images.view(inputs.shape), labels

    return mixed


def _own_batch_transform(config: TrainConfig, device: torch.device) -> Callable[[Any], Any]:
    """Return it as a function of the batch. One that takes (inputs, targets) is given those."""
    if config.batch_transform is None:
        return lambda batch: batch
    function = resolve("batch_transform", config.batch_transform)
    if isinstance(function, nn.Module):
        function.to(device)
    positional = [p for p in parameters(function) if p.kind <= p.POSITIONAL_OR_KEYWORD]
    if sum(p.default is p.empty for p in positional) == 2:
        return lambda batch: function(*split_pair(batch))
    return function


def new_schedule(config: TrainConfig, loader: Loader, peak_lr: float) -> LrSchedule:
    kind = config.lr_schedule
    for key, its_kind in (("lr_milestones", "multistep"), ("cooldown", "wsd")):
        if getattr(config, key) and kind != its_kind and loader.rank == 0:
            log.warning('%s has no effect unless lr_schedule is "%s".', key, its_kind)
    if config.min_lr and kind == "constant" and loader.rank == 0:
        log.warning('min_lr has no effect while lr_schedule is "constant".')
    if config.min_lr > peak_lr:
        raise ConfigError(f"min_lr is {config.min_lr:g}, which is above the lr of {peak_lr:g}.")
    steps_vary = loader.source.shard_list.has_buckets
    mean_batch = loader.samples_per_epoch / len(loader) if steps_vary else loader.global_batch_size
    is_one_per_step = steps_vary and isinstance(loader.source, Mix)
    return LrSchedule(
        kind=resolve("lr_schedule", kind) if ":" in str(kind) else kind,
        warmup_epochs=config.warmup_epochs,
        warmup_steps=config.warmup_steps,
        floor=config.min_lr and config.min_lr / peak_lr,
        cooldown=config.cooldown or LrSchedule.cooldown,
        milestones=config.lr_milestones,
        gamma=config.lr_gamma,
        epochs=planned_epochs(config),
        max_steps=config.max_steps,
        fixed_steps_per_epoch=bool(config.steps_per_epoch) or is_one_per_step,
        global_batch=mean_batch,
        samples_per_epoch=loader.samples_per_epoch,
    )


def mode_for(config: TrainConfig, metric: str, hint: str) -> str:
    """Return which end of a metric is best. The name of its validation set says nothing of that."""
    name, bare = set_of_metric(config, metric)
    return mode_of(bare, find_metrics(validation_sets(config).get(name, config).metrics), hint)


def new_best(config: TrainConfig, saved: dict[str, Any]) -> Best:
    """Where nothing else tells the metric's direction, a run that resumes keeps its own."""
    metric = config.best_metric or "val_loss"
    try:
        mode = config.best_mode or mode_for(config, metric, 'Set best_mode to "min" or "max".')
    except ConfigError:
        if saved.get("metric") != metric:
            raise
        mode = saved["mode"]
    return Best(metric if config.best_metric or config.patience else None, mode, config.patience)
