"""`pack`: writes samples as shuffled WebDataset shards, with an index of their counts."""

import glob
import os
import pickle
import tempfile
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ray_wds.base.errors import ConfigError, SampleError
from ray_wds.base.permutation import derive, permute
from ray_wds.base.sizes import parse_size
from ray_wds.base.values import as_count, as_path, as_seed, as_truth
from ray_wds.data.shards.shard import Sample
from ray_wds.data.source.count_files import INDEX_NAME
from ray_wds.data.source.index_writer import write_index
from ray_wds.data.storage.locations import scheme
from ray_wds.data.storage.patterns import absolute


def pack(
    samples: Iterable[Mapping[str, Any]],
    folder: str | os.PathLike[str],
    *,
    prefix: str = "shard",
    max_samples: int = 10_000,
    max_size: int | str = "250MB",
    shuffle: bool = True,
    seed: int = 0,
    classes: Sequence[str] | None = None,
) -> list[str]:
    """Write `folder/PREFIX-000000.tar` and on, and `folder/index.json`. Return the shards' paths.

        pack(({"png": image, "cls": label} for image, label in pairs), "data/train")

    Bytes are written unchanged, and other values are encoded by their field's extension, as
    webdataset does. A sample without a `__key__` is numbered. Shuffling is over all samples, and
    needs their size again in `folder` for a while. If anything fails, no shard is left.

    Args:
        max_samples, max_size: A shard ends when it reaches either.
        classes: The labels' names, to be kept in the index.
    """
    max_samples = as_count("max_samples", max_samples)
    shuffle, seed = as_truth("shuffle", shuffle), as_seed("seed", seed)
    max_bytes = parse_size("max_size", max_size)
    folder = absolute(as_path("folder", folder))
    if scheme(folder):
        raise ConfigError("pack writes to a local folder. Pack there, and then upload the folder.")
    index = os.path.join(folder, INDEX_NAME)
    if os.path.exists(index) or glob.glob(f"{glob.escape(folder)}/*.tar"):
        raise ConfigError(f"{folder} already holds shards. Remove them, or pack to another folder.")
    os.makedirs(folder, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".packing-", dir=folder) as scratch:
        encoded = _encoded(samples)
        ordered = _shuffled(encoded, scratch, seed) if shuffle else encoded
        counts = _write(ordered, f"{scratch}/{prefix}", max_samples, max_bytes)
        if not counts:
            raise ConfigError("There are no samples to pack.")
        shards = []
        for draft, count in counts.items():
            path = os.path.join(folder, os.path.basename(draft))
            os.replace(draft, path)
            shards.append((path, count, os.path.getsize(path)))
    named = {"classes": list(classes)} if classes else {}
    write_index(index, shards, name=prefix, **named)
    return [path for path, _, _ in shards]


def _encoded(samples: Iterable[Mapping[str, Any]]) -> Iterator[Sample]:
    from webdataset.writer import make_encoder

    encode = make_encoder(True)
    for number, sample in enumerate(samples):
        if not isinstance(sample, Mapping):
            raise SampleError(
                f"Sample {number} is a {type(sample).__name__}, not a dict like "
                "{'jpg': ..., 'cls': ...}."
            )
        key = str(sample.get("__key__", f"{number:09d}"))
        name = key.rpartition("/")[2]
        if not name or "." in name or (key.startswith("__") and key.split("/")[0].endswith("__")):
            raise SampleError(
                f"The key {key!r} would not read back: a key's last part must be a name without "
                "a dot, and its first not like __this__."
            )
        fields = {field: value for field, value in sample.items() if not field.startswith("__")}
        if not fields or len({field.lower() for field in fields}) < len(fields):
            raise SampleError(f"Sample {key} has no fields, or two that differ only in case.")
        odd = [field for field in fields if field[:1] in ("", "_") or "/" in field]
        if odd:
            raise SampleError(f"Sample {key} has a field {odd[0]!r}, which is not an extension.")
        try:
            yield {"__key__": key, **encode(fields)}
        except (ValueError, TypeError, AssertionError) as error:
            raise SampleError(f"Sample {key} cannot be encoded: {error}.") from error


def _shuffled(samples: Iterator[Sample], scratch: str, seed: int) -> Iterator[Sample]:
    offsets = array("q")
    with tempfile.TemporaryFile(dir=scratch) as spool:
        for sample in samples:
            offsets.append(spool.tell())
            pickle.dump(sample, spool)
        for number in permute(np.arange(len(offsets)), len(offsets), derive(seed)):
            spool.seek(offsets[number])
            yield pickle.load(spool)


def _write(
    samples: Iterator[Sample], stem: str, max_samples: int, max_bytes: int
) -> dict[str, int]:
    from webdataset import TarWriter

    counts: dict[str, int] = {}
    sample = next(samples, None)
    while sample is not None:
        path, keys, size = f"{stem}-{len(counts):06d}.tar", set[str](), 0
        # PAX adds a header only where a name needs one, given a whole-numbered time.
        with (
            open(path, "wb") as file,
            TarWriter(file, encoder=False, mtime=0, format="PAX_FORMAT") as writer,
        ):
            while sample is not None and len(keys) < max_samples and size < max_bytes:
                if sample["__key__"] in keys:
                    raise SampleError(f"Two samples have the key {sample['__key__']!r}.")
                keys.add(sample["__key__"])
                size += writer.write(sample)
                sample = next(samples, None)
        counts[path] = len(keys)
    return counts
