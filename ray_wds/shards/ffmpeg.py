"""Opens one track of a file with PyAV: from its bytes alone, and without threads."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any, Literal

import av

MOST_PIXELS = 8192 * 4352  # of a frame: the most that H.264 and HEVC have
SLACK_S = 0.1  # by which the lengths that a sound file gives in two places may differ

# FFmpeg would also take a playlist, and then open the files and URLs in it.
_FORMATS = {"audio": "mov,matroska,ogg,mp3,aac,flac,wav", "video": "mov,matroska"}
_IN_WORDS = {"audio": "wav, flac, mp3, ogg, opus or m4a", "video": "mp4, webm or mkv"}


class NoSuchTrack(ValueError):
    """The file has only other tracks."""


@contextlib.contextmanager
def open_track(data: bytes, kind: Literal["audio", "video"]) -> Iterator[Any]:
    """Yield the main stream of a kind. All of FFmpeg's errors become `ValueError`."""
    options = {"format_whitelist": _FORMATS[kind], "max_pixels": str(MOST_PIXELS)}
    if kind == "audio" and (data.startswith(b"OggS") or data.startswith(b"ftyp", 4)):
        # These have full headers. A trial decoding would cost as much as a second of sound.
        options["codec_whitelist"] = "none"
    try:
        container = av.open(io.BytesIO(data), "r", options=options)
    except (av.FFmpegError, OSError):
        cause = f"it is no whole {_IN_WORDS[kind]}. If it is of another format, convert it"
        raise ValueError(cause if data else "it is empty") from None
    with container:
        stream: Any = container.streams.best(kind)
        stream = stream or next((each for each in container.streams if each.type == kind), None)
        if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
            raise NoSuchTrack(f"it has no {kind} track")
        if stream.codec_context is None:
            raise ValueError("FFmpeg has no decoder for its codec")
        stream.codec_context.thread_count = 1
        indexes = [each.index_entries for each in container.streams] if is_mp4(stream) else []
        if any(len(index) and index[-1].pos + index[-1].size > len(data) for index in indexes):
            raise ValueError("it is cut short")
        try:
            yield stream
        except av.FFmpegError as error:
            raise ValueError(f"it is damaged ({error.strerror})") from None


def check_end(stream: Any, end_s: float, slack_s: float = SLACK_S) -> None:
    """Refuse a file whose header promises more than a track that ends at this time has."""
    container = stream.container
    if is_mp4(stream) or container.duration_estimation_method != "stream":
        return
    promised_s = (container.duration or 0) / av.time_base
    if end_s < promised_s - slack_s and len(container.streams) > 1:  # another may be longer
        container.seek(int(end_s / stream.time_base), stream=stream)
        for packet in container.demux():
            if packet.pts is not None:
                end_s = max(end_s, float((packet.pts + (packet.duration or 0)) * packet.time_base))
    if end_s < promised_s - slack_s:
        raise ValueError(f"it is cut short, at {end_s:.2f} of {promised_s:.2f} s")


def is_mp4(stream: Any) -> bool:
    """An mp4 has an index of all its packets, so none can go missing unseen."""
    return bool(stream.container.format.name.startswith("mov"))
