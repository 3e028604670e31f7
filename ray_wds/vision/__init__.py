"""Image decoding and augmentation at full speed."""

from ray_wds.vision.classification import ImageClassification
from ray_wds.vision.images import Images

__all__ = ["ImageClassification", "Images"]
