"""Seeds the model's randomness from the run's seed, so that no generator's state is stored."""

import torch

from ray_wds.base.permutation import derive
from ray_wds.base.seeding import seed_globals

_WEIGHTS, _STEPS, _VALIDATION = 100, 101, 102  # uses of the seed, numbered apart from the loader's


def seed_weights(seed: int, device: torch.device) -> None:
    _seed(derive(seed, _WEIGHTS), device)


def seed_step(seed: int, step: int, rank: int, device: torch.device) -> None:
    _seed(derive(seed, _STEPS, step, rank), device)


def seed_validation(seed: int, rank: int, device: torch.device) -> None:
    _seed(derive(seed, _VALIDATION, rank), device)


def _seed(seed: int, device: torch.device) -> None:
    seed_globals(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
