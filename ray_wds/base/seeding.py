"""Seeds the global generators of Python, NumPy and torch, and puts them back afterwards."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


def seed_globals(seed: int) -> None:
    """Seed all three from 64 bits.

    NumPy and torch use the same algorithm, so each gets its own half, or they would draw alike.
    """
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed & 0xFFFFFFFF)  # torch.manual_seed is 20 times slower


@contextlib.contextmanager
def preserved_globals() -> Iterator[None]:
    python, numpy, generator = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(generator)
