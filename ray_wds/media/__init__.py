"""Sounds and videos as batches. They need the extras `audio` and `video`."""

from ray_wds.media.audio import Audio, AudioClassification
from ray_wds.media.video import Video, VideoClassification

__all__ = ["Audio", "AudioClassification", "Video", "VideoClassification"]
