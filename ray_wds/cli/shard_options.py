"""The flags of the commands that read shards: which ones, which samples, and what preset."""

import glob
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tyro.conf import Positional

from ray_wds.base.errors import ConfigError
from ray_wds.cli.flags import find_modules_here, flag_of, like_key, take_dict_flags
from ray_wds.source.data_source import DataSource
from ray_wds.source.mix import Mix
from ray_wds.storage.locations import redact
from ray_wds.training.config_keys import MEDIA_PRESETS, Preset
from ray_wds.training.named import is_name, resolve
from ray_wds.training.train_config import TrainConfig

_NAMED = re.compile(r"([\w.-]+)=(.+)", re.DOTALL)  # a mixture's web=PATTERN, or web=0.7


@dataclass(frozen=True, kw_only=True)
class ShardOptions:
    """Which shards to read, and through which cache."""

    shards: Positional[tuple[str, ...]]
    """Patterns, folders, URLs or an index."""
    cache_dir: str | None = like_key("cache_dir")
    cache_size: str | None = like_key("cache_size")
    cache_key: str | None = None
    """Lets the cache keep a command's output or a function's results. Change it with them."""

    def source(self, counts: bool = True) -> DataSource:
        return DataSource(
            self.shards, self.cache_dir, self.cache_size, counts=counts, cache_key=self.cache_key
        )


@dataclass(frozen=True, kw_only=True)
class WhereOptions(ShardOptions):
    """Which shards to read, and which of their samples."""

    where: str | None = None
    """A condition such as 'width >= 256', or module:function of the raw sample."""
    fields: tuple[str, ...] = ()
    """The only fields that a module:function needs."""

    def selected(self, source: DataSource, *others: str) -> DataSource:
        """Apply --where. `others` are the further options that --fields is for."""
        names = ["where", *others]
        if self.fields and not any(is_name(getattr(self, name)) for name in names):
            flags = " or ".join(map(flag_of, names))
            raise ConfigError(f"--fields is for a module:function in {flags}. Columns need none.")
        return source if self.where is None else self.call(source.select, "where")

    def call(self, operation: Callable[..., DataSource], name: str) -> DataSource:
        """Give an operation the text of an option, or the function that this names."""
        text = getattr(self, name)
        if not is_name(text):
            return operation(text)
        find_modules_here()
        function = resolve(flag_of(name), text)
        # The cache tells functions apart only by their bare names, which two modules may share.
        cache_key = None if self.cache_key is None else f"{text} {self.cache_key}"
        return operation(function, fields=self.fields or None, cache_key=cache_key)


@dataclass(frozen=True, kw_only=True)
class MixOptions(WhereOptions):
    """Which samples to read, of one source or of a mixture."""

    shards: Positional[tuple[str, ...]]
    """Patterns, folders, URLs or an index; NAME=SHARDS for a mixture."""
    mix_weights: tuple[str, ...] = ()
    """NAME=WEIGHT for each source; by default their sizes."""
    mix_one_per_step: bool = like_key("mix_one_per_step")

    def source(self, counts: bool = True) -> DataSource:
        named = named_shards(self.shards)
        if named:
            weights = _named_weights(self.mix_weights) or None
            mix = Mix(named, weights, one_per_step=self.mix_one_per_step or None)
            options = {"cache_dir": self.cache_dir, "cache_size": self.cache_size, "counts": counts}
            return self.selected(mix.with_options(**options, cache_key=self.cache_key))
        if self.mix_weights or self.mix_one_per_step:
            flag = "--mix-weights" if self.mix_weights else "--mix-one-per-step"
            raise ConfigError(
                f"{flag} needs a mixture. Write NAME=SHARDS for each source, with a NAME= "
                "that no file here begins with."
            )
        return self.selected(super().source(counts))


@dataclass(frozen=True, kw_only=True)
class PresetOptions(MixOptions):
    """Which shards to read, and how to make inputs and labels of them."""

    preset: Preset = like_key("preset")
    train: bool = True
    """With training's augmentation."""
    image_size: int | None = like_key("image_size")
    image_field: str | None = like_key("image_field")
    label_field: str = like_key("label_field")
    white: float | None = None
    """Value that is white in images of over 8 bits, such as 4095."""
    transform_args: tuple[str, ...] = ()
    """NAME=VALUE for the preset, such as frames=8."""

    @property
    def is_for_media(self) -> bool:
        return self.preset in MEDIA_PRESETS

    def made_transform(self, named: str | None = None) -> Any:
        """Return it as a config would. Sounds and videos need no label unless one is named."""
        from ray_wds.training.transforms import unchecked_transform

        words = ["--transform-args", *self.transform_args] if self.transform_args else []
        entries, others = take_dict_flags(words)
        for word in others:
            raise ConfigError(f"Cannot read {word!r} in --transform-args. Write NAME=VALUE.")
        keys = ("preset", "image_size", "image_field", "label_field")
        values = {key: getattr(self, key) for key in keys} | {"transform": named}
        if self.white is not None:
            values["transform_args.white"] = self.white
        if self.is_for_media and self.label_field == "cls" and not named:
            values["transform_args.fields"] = []
        config = TrainConfig.from_dict({"train_shards": "/"} | values | entries)
        return unchecked_transform(config, self.train, {})


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    """How a loader is to batch and fetch."""

    batch_size: int | None = None
    """Samples or groups per rank; 64 by default, unless a budget decides."""
    block_size: str | None = like_key("block_size")

    def batch_size_for(self, source: DataSource) -> int | None:
        needs_one = self.batch_size is None and not source.shard_list.has_budget
        return 64 if needs_one else self.batch_size


def named_shards(words: Sequence[str]) -> dict[str, list[str]]:
    """Return each source's patterns, or nothing if the words are plain locations."""
    sources: dict[str, list[str]] = {}
    unnamed = []
    for word in words:
        match = _NAMED.fullmatch(word)
        if match and not _begins_a_path(match[1]):
            sources.setdefault(match[1], []).append(match[2])
        else:
            unnamed.append(word)
    if sources and unnamed:
        raise ConfigError(
            f"{redact(unnamed[0])} is read as a location, but {next(iter(sources))}= names a "
            "source of a mixture. Write NAME=SHARDS for each source, with a NAME= that no file "
            "here begins with, or begin a path with ./"
        )
    return sources


def _named_weights(words: Sequence[str]) -> dict[str, str]:
    weights = {}
    for word in words:
        match = _NAMED.fullmatch(word)
        if not match:
            raise ConfigError(f"Cannot read {redact(word)!r} in --mix-weights. Write NAME=WEIGHT.")
        if match[1] in weights:
            raise ConfigError(f"--mix-weights has {match[1]} twice. Keep one.")
        weights[match[1]] = match[2]
    return weights


def _begins_a_path(name: str) -> bool:
    """Tell a folder such as `split=train`, or a pattern of such folders, from a source's name."""
    return any(glob.iglob(f"{name}=*"))
