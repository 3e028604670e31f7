"""Which fields hold sounds and videos, and what such a file says of itself without decoding."""

import contextlib
from collections.abc import Iterable, Iterator

from ray_wds.base.errors import ConfigError
from ray_wds.shards.field_values import extension_of

AUDIO = ("wav", "flac", "mp3", "ogg", "opus", "m4a", "aac", "aiff", "oga", "sph", "audio")
VIDEO = ("mp4", "webm", "mkv", "mov", "m4v", "video")

Facts = dict[str, float]  # a duration, with sample_rate and channels, or width, height and fps


def fields_among(fields: Iterable[str], extensions: tuple[str, ...] = AUDIO + VIDEO) -> list[str]:
    return [field for field in fields if extension_of(field)[0] in extensions]


@contextlib.contextmanager
def from_extra(extra: str) -> Iterator[None]:
    """Import a reader here, since its libraries may not be installed."""
    try:
        yield
    except ImportError as error:
        raise ConfigError(
            f"Reading {extra} needs {error.name}: pip install 'ray_wds[{extra}]'."
        ) from None


def facts_of(field: str, data: bytes, verify: bool = False) -> Facts:
    """Describe a file, or raise `ValueError`. With `verify`, decode all of it too."""
    if fields_among([field], VIDEO):
        with from_extra("video"):
            from ray_wds.shards.ffmpeg import NoSuchTrack
            from ray_wds.shards.videos import open_video

        with contextlib.suppress(NoSuchTrack), open_video(data) as video:  # as a webm of speech
            if verify:
                video.verify()
            return video.facts()
    with from_extra("audio"):
        from ray_wds.shards.sounds import open_sound

    with contextlib.ExitStack() as stack:
        sound = open_sound(data, stack)
        if verify:
            sound.read()
        return sound.facts()
