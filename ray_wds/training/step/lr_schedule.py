"""The learning rate, as a function of the config and the samples seen. It keeps no state."""

import math

from ray_wds.training.config import TrainConfig


def planned_epochs(config: TrainConfig) -> float:
    return config.epochs or (math.inf if config.max_steps else 1)


def lr_factor(
    config: TrainConfig, step: int, samples_seen: int, global_batch: int, epoch_samples: int
) -> float:
    """Return the share of the peak rate for the step that follows `step` and `samples_seen`.

    Where a length is set in steps, it stays that many steps when the batch size has changed.
    """
    if config.steps_per_epoch:
        samples_seen = step * global_batch
    warmup = config.warmup_epochs * epoch_samples
    if samples_seen < warmup:
        return min(1.0, (samples_seen + global_batch) / warmup)
    steps_left = (config.max_steps or math.inf) - step
    total = min(planned_epochs(config) * epoch_samples, samples_seen + steps_left * global_batch)
    if config.lr_schedule == "cosine":
        done = min(1.0, (samples_seen - warmup) / max(1, total - warmup))
        return (1 + math.cos(math.pi * done)) / 2
    if config.lr_schedule == "multistep":
        named = [epochs * epoch_samples for epochs in config.lr_milestones or ()]
        return config.lr_gamma ** sum(
            samples_seen >= at for at in named or (total / 2, total * 3 / 4)
        )
    return 1.0
