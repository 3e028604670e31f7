"""Connects a loader's transform to the node's decoded cache."""

import copy
import os

from ray_wds.data.samples.decoded_cache import DecodedCache
from ray_wds.data.samples.stages import StagedTransform
from ray_wds.data.source.data_source import DataSource
from ray_wds.data.storage.locations import digest, unsigned


def with_decoded_cache(
    transform: StagedTransform, source: DataSource, limit: int, is_counted: bool
) -> StagedTransform:
    """Return a copy of a transform that keeps what it decodes. This may read from the shards.

    A record's key is its content, so a shard that changes can never get another's pixels. The name
    of the file only lets a data set's room be given back as a whole, once it is gone or rewritten.
    """
    catalog, view = source.catalog, source.view
    folders = sorted({os.path.dirname(unsigned(part.urls[0])) for part in catalog.parts})
    data = f"{folders} {catalog.names_fingerprint} {catalog.content.sample(patient=False).marks}"
    if not view.is_whole:
        samples = sum(selection.rows for selection in view.selections)
    else:
        samples = int(catalog.counts.sum()) if is_counted else limit
    folder = f"{catalog.storage.cache.folder}/decoded"
    connected = copy.copy(transform)
    connected.stages.keep_in(
        lambda recipe: DecodedCache(folder, digest(f"{data} {recipe}"), limit, samples)
    )
    return connected
