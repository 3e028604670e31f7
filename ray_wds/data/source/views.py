"""The views that a `DataSource` can have. `plan.view.View` says what each must offer."""

from functools import cached_property

import numpy as np

from ray_wds.data.source.catalog import Catalog


class AllSamples:
    """The view that selects every sample of every shard."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def __str__(self) -> str:
        return str(self._catalog)

    @property
    def counts(self) -> np.ndarray:
        return self._catalog.counts

    @cached_property
    def fingerprint(self) -> str:
        return self._catalog.fingerprint(self.counts)

    def resolve(self, shards: np.ndarray, selected: np.ndarray) -> np.ndarray:
        return selected
