"""Seeds the global generators from a run's seed, so that no generator's state is stored."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ray_wds.base.permutation import derive

_WEIGHTS, _STEPS, _VALIDATION = 100, 101, 102  # uses of the seed, numbered apart from the loader's


def seed_globals(seed: int) -> None:
    """Seed all three from 64 bits.

    NumPy and torch use the same algorithm, so each gets its own half, or they would draw alike.
    """
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed & 0xFFFFFFFF)  # torch.manual_seed is 20 times slower


@contextlib.contextmanager
def preserved_globals() -> Iterator[None]:
    """Leave the three generators as they were found."""
    python, generator = random.getstate(), torch.get_rng_state()
    numpy: Any = np.random.get_state(legacy=False)
    if "key" in numpy["state"]:  # NumPy takes a list back four times as quickly as its own array
        numpy["state"]["key"] = numpy["state"]["key"].tolist()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(generator)


def seed_weights(seed: int, device: torch.device) -> None:
    _seed(derive(seed, _WEIGHTS), device)


def seed_step(seed: int, step: int, rank: int, device: torch.device, part: int = 0) -> None:
    """A `part` above 0 gives other draws within the same step."""
    _seed(derive(seed, _STEPS, step, rank, *([part] if part else [])), device)


def seed_validation(seed: int, rank: int, device: torch.device) -> None:
    _seed(derive(seed, _VALIDATION, rank), device)


def _seed(seed: int, device: torch.device) -> None:
    seed_globals(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
