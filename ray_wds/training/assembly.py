"""Builds a run's components from its config. Each gets only the keys that it reads."""

import logging
import math
from typing import Any

import torch
from torch import nn

from ray_wds.data.loader.loader import Loader
from ray_wds.training.config import TrainConfig
from ray_wds.training.group import Group
from ray_wds.training.named import resolve
from ray_wds.training.step.learner import Learner, StepOptions
from ray_wds.training.step.lr_schedule import LrSchedule
from ray_wds.training.step.models import build_model
from ray_wds.training.step.objective import PairObjective, split_pair
from ray_wds.training.step.optimizers import LossScaler, Optimizer
from ray_wds.training.step.seeds import seed_weights

log = logging.getLogger(__name__)


def planned_epochs(config: TrainConfig) -> float:
    return config.epochs or (math.inf if config.max_steps else 1)


def new_model(config: TrainConfig, device: torch.device) -> nn.Module:
    """Build the model, with the same weights on every rank."""
    seed_weights(config.seed, device)
    return build_model(config.model, config.num_classes).to(device)


def new_learner(config: TrainConfig, model: nn.Module, group: Group, example: Any) -> Learner:
    """Make a model ready to train. `example` is a batch, from which lazy layers take their size."""
    device = group.device
    inputs, _ = split_pair(example)
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        with torch.no_grad():
            model.eval()(inputs)
    if config.sync_bn and device.type == "cuda":
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    elif config.sync_bn and group.rank == 0:
        log.info("sync_bn is skipped: SyncBatchNorm needs GPUs.")
    model.train()

    loss = resolve("loss", config.loss or nn.functional.cross_entropy)
    settings = {"lr": config.lr, "momentum": config.momentum, "weight_decay": config.weight_decay}
    is_fp16 = config.amp == "fp16"
    learner = Learner(
        model,
        PairObjective(loss, str(config.amp) if config.amp else None, device),
        # A fused optimizer spares the loss scaler a wait for the GPU on every step.
        Optimizer(config.optimizer, model, settings, fuse=is_fp16 and device.type == "cuda"),
        LossScaler(device.type, enabled=is_fp16),
        group,
        StepOptions(
            seed=config.seed,
            clip_grad=config.clip_grad,
            find_unused_parameters=config.find_unused_parameters,
            may_skip=config.on_error == "skip",
        ),
    )
    learner.join_ranks(example)
    return learner


def new_schedule(config: TrainConfig, loader: Loader) -> LrSchedule:
    return LrSchedule(
        kind=config.lr_schedule,
        warmup_epochs=config.warmup_epochs,
        milestones=config.lr_milestones,
        gamma=config.lr_gamma,
        epochs=planned_epochs(config),
        max_steps=config.max_steps,
        fixed_steps_per_epoch=bool(config.steps_per_epoch),
        global_batch=loader.global_batch_size,
        samples_per_epoch=loader.samples_per_epoch,
    )
