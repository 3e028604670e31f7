"""Image decoding and augmentation at full speed."""

from ray_wds.vision.classification import ImageClassification

__all__ = ["ImageClassification"]
