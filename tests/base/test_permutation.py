"""The keyed permutations behind every shuffle."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ray_wds.base.permutation import derive, derive_each, permute


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_permute_is_a_permutation(size, key):
    assert sorted(permute(np.arange(size), size, key)) == list(range(size))
    assert derive_each(derive(key), np.array([size]))[0] == derive(key, size)


def test_small_permutations_are_uniform():
    keys = derive_each(1, np.arange(24_000))
    orders = permute(np.tile(np.arange(4), len(keys)), 4, keys.repeat(4)).reshape(-1, 4)
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert abs(counts - 1000).max() < 130  # four standard deviations
