"""Image decoding and augmentation at full speed."""

from ray_wds.vision.encoded_image import decode_rgb
from ray_wds.vision.images import ImageClassification, Images

__all__ = ["ImageClassification", "Images", "decode_rgb"]
