"""The places bytes come from. Each kind has a module, loaded when first needed."""

from ray_wds.data.locations import scheme
from ray_wds.data.stores.base import Store


def store_for(url: str, timeout_s: float) -> Store:
    kind = scheme(url)
    if not kind:
        from ray_wds.data.stores.local import LocalStore

        return LocalStore(url, timeout_s)
    if kind == "pipe":
        from ray_wds.data.stores.pipe import PipeStore

        return PipeStore(url, timeout_s)
    if kind in ("http", "https"):
        from ray_wds.data.stores.http import HttpStore

        return HttpStore(url, timeout_s)
    from ray_wds.data.stores.buckets import BucketStore

    return BucketStore(url, timeout_s)
