"""The flags of every command that reads shards, and of those that read them as images."""

from dataclasses import dataclass
from typing import Any, Literal

from tyro.conf import Positional

from ray_wds.data.source.data_source import DataSource


@dataclass(frozen=True, kw_only=True)
class ShardOptions:
    """Which shards to read, and through which cache."""

    shards: Positional[tuple[str, ...]]
    """Patterns, globs, folders, URLs or an index."""
    cache_dir: str | None = None
    """Cache folder; by default RAY_WDS_CACHE or the user's."""
    cache_size: str | None = None
    """Like 50GB; by default half of the free disk."""

    def source(self, counts: bool = True) -> DataSource:
        return DataSource(self.shards, self.cache_dir, self.cache_size, counts=counts)


@dataclass(frozen=True, kw_only=True)
class ImageOptions(ShardOptions):
    """Which shards to read, and how to make images and labels of them."""

    preset: Literal["imagenet", "cifar", "plain"] = "imagenet"
    """Image pipeline."""
    train: bool = True
    """With training's augmentation."""
    image_size: int | None = None
    """Side in pixels, if not the preset's."""
    image_field: str | None = None
    """Field of the image, if not jpg, jpeg, png or webp."""
    label_field: str = "cls"
    """Field of the label, or a path in one: json.label."""

    def images(self) -> Any:
        from ray_wds.vision import ImageClassification

        return ImageClassification(
            self.preset,
            self.train,
            size=self.image_size,
            image_field=self.image_field,
            label_field=self.label_field,
        )
