"""`ray-wds select`."""

import os
import tempfile
from dataclasses import dataclass
from functools import partial
from typing import Literal

from ray_wds.base.errors import ConfigError
from ray_wds.cli.flags import flag_of, parse
from ray_wds.cli.output import say
from ray_wds.cli.shard_options import WhereOptions, named_shards
from ray_wds.cli.view_counts import count_view
from ray_wds.source.data_source import DataSource
from ray_wds.storage.fetcher import Fetcher
from ray_wds.storage.locations import redact, scheme

# Each of these flags needs one of the flags listed for it.
_NEEDS = {
    "join_key": ("join",),
    "join_fields": ("join",),
    "missing": ("join",),
    "by": ("keys",),
    "split": ("split_output",),
    "split_output": ("split",),
    "split_by": ("split",),
    "seed": ("split",),
    "pack": ("length",),
    "bucket": ("length",),
    "batch_budget": ("length",),
    "length": ("pack", "bucket", "batch_budget"),
    "too_long": ("pack", "bucket", "batch_budget"),
}
_RULES = ("batch_by", "batch_budget", "batch_shapes", "pack", "bucket")  # of which one may be given


@dataclass(frozen=True, kw_only=True)
class Options(WhereOptions):
    """Join, select, split and batch samples, and write a view that stands for the shards."""

    output: str
    """The .view file to write."""
    join: str | None = None
    """Tars or tables to join first."""
    join_key: str | None = None
    """The table's column of keys; by default key."""
    join_fields: tuple[str, ...] = ()
    """The joined fields to take, as NAME or NEW=NAME."""
    missing: Literal["raise", "drop", "keep"] | None = None
    """For a sample that the join lacks: raise by default, drop or keep."""
    only: tuple[str, ...] = ()
    """The fields to keep."""
    keys: str | None = None
    """Keep the samples that this .txt, .npy or .parquet file lists."""
    by: str | None = None
    """The column of --keys; by default __key__."""
    split: float | None = None
    """The share to hold out, such as 0.05."""
    split_output: str | None = None
    """The .view file for that share."""
    split_by: str | None = None
    """A column whose equal values stay together."""
    seed: int | None = None
    """Decides the split; by default 0."""
    repeat: str | None = None
    """Items per sample: a number, a column or module:function."""
    batch_by: str | None = None
    """Give each step one value of this column or module:function."""
    batch_budget: float | None = None
    """Give each step like lengths, whose count x longest is this at most."""
    batch_shapes: tuple[str, ...] = ()
    """Give each step the images nearest to one HEIGHTxWIDTH of these."""
    pack: float | None = None
    """Make groups whose lengths add up to this at most."""
    bucket: float | None = None
    """Make groups of like length, whose count x longest is this at most."""
    length: str | None = None
    """A sample's length: a column such as size(txt), or module:function."""
    too_long: Literal["raise", "alone", "drop", "split"] | None = None
    """For a sample over the budget: raise by default, alone, drop, or with --pack split."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "select", arguments)
    _check_flags(options)
    views = _views(options)
    _check_outputs(views)
    for _, view in views:
        len(view)  # This refuses an empty one before either file is written.
    for path, view in views:
        view.save(path)
        say(f"Wrote {redact(path)}: {count_view(view)}")


def _check_flags(options: Options) -> None:
    for name, others in _NEEDS.items():
        is_alone = all(getattr(options, other) is None for other in others)
        if is_alone and getattr(options, name) not in (None, ()):
            needed = " or ".join(map(flag_of, others))
            raise ConfigError(f"{flag_of(name)} needs {needed}. Give both, or neither.")
    rules = [flag_of(name) for name in _RULES if getattr(options, name) not in (None, ())]
    if len(rules) > 1:
        raise ConfigError(f"Give {rules[0]} or {rules[1]}, not both.")
    if named_shards(options.shards):
        raise ConfigError("A mixture has no file. Select from each source, and mix the files.")


def _views(options: Options) -> list[tuple[str, DataSource]]:
    """Return each file with its view. Nothing is computed yet."""
    source = options.source()
    if options.join is not None:
        pairs = (each.partition("=") for each in options.join_fields)
        fields = {new: old or new for new, _, old in pairs} or None
        key = "key" if options.join_key is None else options.join_key
        missing = options.missing or "raise"
        source = source.join(options.join, key=key, fields=fields, missing=missing)
    if options.keys is not None:
        source = source.select(keys=options.keys, by=options.by)
    source = options.selected(source, "length", "repeat", "batch_by")
    views = [(options.output, source)]
    if options.split is not None and options.split_output is not None:
        by = "__key__" if options.split_by is None else options.split_by
        rest, share = source.split(options.split, options.seed or 0, by)
        views = [(options.output, rest), (options.split_output, share)]
    return [(path, _as_items(view, options)) for path, view in views]


def _as_items(view: DataSource, options: Options) -> DataSource:
    """Repeat the samples, batch or group them, and choose their fields."""
    too_long = options.too_long or "raise"
    if options.repeat is not None:
        view = options.call(view.repeat, "repeat")
    if options.batch_shapes:
        view = view.batch_by_shape([each.lower().split("x") for each in options.batch_shapes])  # type: ignore[misc]
    elif options.batch_by is not None:
        view = options.call(view.batch_by, "batch_by")
    elif options.batch_budget is not None:
        rule = partial(view.batch_by_length, budget=options.batch_budget, too_long=too_long)
        view = options.call(rule, "length")
    elif options.pack is not None:
        view = options.call(partial(view.pack_sequences, options.pack, too_long=too_long), "length")
    elif options.bucket is not None:
        rule = partial(view.bucket_by_length, options.bucket, too_long=too_long)
        view = options.call(rule, "length")
    return view.only(*options.only) if options.only else view


def _check_outputs(views: list[tuple[str, DataSource]]) -> None:
    from ray_wds.source import view_file

    targets = [view_file.checked_target(path) for path, _ in views]
    if len(set(map(os.path.realpath, targets))) < len(targets):
        raise ConfigError(
            f"--output and --split-output are both {redact(targets[0])}. Name two files."
        )
    for target, (_, view) in zip(targets, views, strict=True):
        if scheme(target):
            Fetcher().check_writable(target)
        else:
            _check_writable(target)
        for url in view.shard_list.urls:
            view_file.stored_name(url, target)


def _check_writable(path: str) -> None:
    if os.path.isdir(path):
        raise ConfigError(f"Cannot write {path}: it is a folder. Name a file.")
    folder = os.path.dirname(path)
    while not os.path.lexists(folder):
        folder = os.path.dirname(folder)
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Name another place.") from None
