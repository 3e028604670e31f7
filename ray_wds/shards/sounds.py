"""Decodes a sound, or only a part of it, to the mean of its channels at any rate.

libsndfile reads the lossless formats, which FFmpeg is slow to open. FFmpeg reads the others:
libsndfile has no m4a, and ends an mp3 without a header where its first frame's bit rate suggests.
"""

import contextlib
import io
import itertools
import math
import re
import wave
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import av
import numpy as np
import soundfile
import soxr

from ray_wds.shards.ffmpeg import SLACK_S, check_end, is_mp4, open_track

VERSIONS = av.ffmpeg_version_info, soxr.__version__
LONGEST_S = 3600  # that is decoded at once
_MOST_VALUES = 1 << 29  # likewise, over all channels: an hour of stereo at 48 kHz fits

_LOSSLESS = (b"RIFF", b"RIFX", b"RF64", b"riff", b"fLaC", b"FORM", b"NIST")
_PLAIN = ("PCM", "FLOAT", "DOUBLE", "ULAW", "ALAW")
_UNKNOWN = 0x7F000000  # a size from here on is what a writer to a pipe puts, who cannot know
_SHORT_CHUNK = re.compile(r"(?:data|SSND) : (\d+) \(should be \d+\)")  # in libsndfile's log
_FILTER_REACH = 128  # soxr's, in samples of the lower rate
# A decoder gives the same samples as from the start once it has had three packets. Opus also needs
# so many seconds, and mp3 so many bytes, since a frame's data may begin 511 before it.
_WARM_UP = {"opus": (0.5, 0), "mp3": (0, 700)}
_WARM_UP_PACKETS, _WARM_UP_MOST_S = 3, 0.7
_EVEN = ("aac", "opus")  # their packets are of one length, and their stamps may be rounded
_FIRST_PAGE = b"OggS\0\2"
_TAIL_S, _TAIL_PACKETS = 0.2, 4  # that are read, and decoded, to find the last sample
_DRIFT = 0.01  # the share by which a recorder's time stamps may run ahead of its samples


class Sound(ABC):
    """An open sound. A bad one raises `ValueError`."""

    rate: int
    channels: int

    @abstractmethod
    def _frames(self, exact: bool) -> int:
        """Return its length at its own rate."""

    @abstractmethod
    def _decode(self, start: int, stop: int | None) -> np.ndarray:
        """Return channels x frames. Without a `stop` that is all, and with one up to the end."""

    def facts(self) -> dict[str, float]:
        duration = self._frames(exact=False) / self.rate
        return {"duration": duration, "sample_rate": self.rate, "channels": self.channels}

    def length(self, rate: int, exact: bool) -> int:
        """Return its length at a rate. Unless `exact`, a header will do that is a packet off."""
        return (2 * self._frames(exact) * rate + self.rate) // (2 * self.rate)  # as soxr rounds

    def read(self, rate: int | None = None) -> np.ndarray:
        """Return all of it as float32."""
        return self._mono(0, None, rate or self.rate)

    def read_part(self, rate: int, start: int, stop: int) -> np.ndarray:
        """Return `read(rate)[start:stop]`, to rounding."""
        # It begins where a sample of each rate falls, early enough for the filter to settle.
        common = math.gcd(rate, self.rate)
        reach = 0 if rate == self.rate else _FILTER_REACH * math.ceil(rate / self.rate)
        period = max(0, start - reach) * common // rate
        last = math.ceil((stop + reach) * self.rate / rate)
        part = self._mono(period * self.rate // common, last, rate)
        return part[start - period * rate // common :][: stop - start]

    def _mono(self, start: int, stop: int | None, rate: int) -> np.ndarray:
        channels = self._decode(start, stop)
        if not channels.size:
            raise ValueError("it holds no sound")
        mono = channels[0].astype(np.float32, copy=False)
        for channel in channels[1:]:  # several times quicker than `mean`
            mono = mono + channel.astype(np.float32, copy=False)
        full_scale = -np.iinfo(channels.dtype).min if channels.dtype.kind == "i" else 1
        if full_scale * len(channels) != 1:
            mono *= np.float32(1 / (full_scale * len(channels)))
        return mono if rate == self.rate else soxr.resample(mono, self.rate, rate)

    @property
    def _most_frames(self) -> int:
        return min(LONGEST_S * self.rate, _MOST_VALUES // self.channels)

    def _check_length(self, frames: float) -> None:
        if frames > self._most_frames:
            raise ValueError(
                f"it is over the {self._most_frames / self.rate:,.0f} s that are decoded at once. "
                "Take crops with seconds, or cut it up"
            )


def open_sound(data: bytes, stack: contextlib.ExitStack) -> Sound:
    """Open a file of any format, for as long as `stack` is."""
    with contextlib.suppress(wave.Error, EOFError, RuntimeError, ValueError):
        if data.startswith(b"RIFF"):
            return _PlainWav(data)
    with contextlib.suppress(soundfile.LibsndfileError):  # FFmpeg knows more codecs
        if data.startswith(_LOSSLESS):
            file = stack.enter_context(soundfile.SoundFile(io.BytesIO(data)))
            # A flac that was written to a pipe states no length.
            if file.subtype.startswith(_PLAIN) and file.frames < 1 << 62:
                return _Lossless(file)
    return _Lossy(data, stack)


class _PlainWav(Sound):
    """A whole file of 16 bits is an array already. libsndfile would double the cost of a crop."""

    def __init__(self, data: bytes) -> None:
        with wave.open(file := io.BytesIO(data)) as header:
            self.channels, width, self.rate, frames = header.getparams()[:4]
        if width != 2 or not (self.rate and frames):
            raise ValueError
        self._values = np.frombuffer(data, "<i2", frames * self.channels, file.tell())

    def _frames(self, exact: bool) -> int:
        return len(self._values) // self.channels

    def _decode(self, start: int, stop: int | None) -> np.ndarray:
        frames = self._values.reshape(-1, self.channels)[start:stop]
        self._check_length(len(frames))
        return frames.T


class _Lossless(Sound):
    def __init__(self, file: soundfile.SoundFile) -> None:
        self._file, self.rate, self.channels = file, file.samplerate, file.channels
        short = _SHORT_CHUNK.search(file.extra_info)
        if short and 0 < int(short[1]) < _UNKNOWN:
            raise ValueError("it is cut short")

    def _frames(self, exact: bool) -> int:
        return int(self._file.frames)

    def _decode(self, start: int, stop: int | None) -> np.ndarray:
        file = self._file
        count = min(stop or file.frames, file.frames) - start
        self._check_length(count)
        try:
            if start != file.tell():  # in a flac, even a seek to where it is decodes a frame
                file.seek(start)
            # libsndfile is slower than NumPy at making floats.
            read = file.read(count, "int16" if file.subtype == "PCM_16" else "float32", True)
        except soundfile.LibsndfileError as error:
            raise ValueError(f"it is damaged ({error.error_string.rstrip('.')})") from None
        if len(read) < count:
            raise ValueError("it is cut short")
        if file.subtype in ("FLOAT", "DOUBLE") and not np.isfinite(read).all():
            raise ValueError("some of its values are not finite")
        return read.T


class _Lossy(Sound):
    """Its first frames tell its rate, and time stamps its places. A header may misstate both."""

    def __init__(self, data: bytes, stack: contextlib.ExitStack) -> None:
        is_ogg = data.startswith(b"OggS")
        if is_ogg and _ends_inside_page(data):
            raise ValueError("it is cut short")
        self._open = lambda: stack.enter_context(open_track(data, "audio"))
        self._stream = stream = self._open()
        codec, container = stream.codec_context, stream.container
        rest = _decoded(container.demux(stream))
        head = [first := _first(rest), *itertools.islice(rest, 1)]
        self._unread: Iterator[Any] | None = itertools.chain(head, rest)
        self.rate, self.channels = first.sample_rate, first.layout.nb_channels
        self._codec, self._tick_s = codec.codec.canonical_name, float(stream.time_base)
        # The first frame begins after the samples that only prime the decoder.
        self._origin, self._lead = first.pts, first.samples
        self._step = head[-1].samples if self._codec in _EVEN else 1
        # Elsewhere stamps are too coarse, or wrong after a seek, or begin anew as Ogg files chain.
        is_exact = self._codec in ("mp3", *_EVEN) or (self._codec == "vorbis" and is_ogg)
        self._can_seek = is_exact and not (is_ogg and data.count(_FIRST_PAGE) > 1)

        whole_s = (container.duration or 0) / av.time_base
        self._header_s = stream.duration * self._tick_s if stream.duration else whole_s
        is_stated = stream.duration and container.duration_estimation_method == "stream"
        stated_bytes = self._header_s * (codec.bit_rate or 0) / 8 if self._codec == "mp3" else 0
        self._trusts_header = is_stated and stated_bytes < len(data) * (1 + _DRIFT)

    def _frames(self, exact: bool) -> int:
        if not self._can_seek:
            return int(self._decode(0, None).shape[1])
        if self._trusts_header and not exact:
            return round(self._header_s * self.rate)
        packets = deque(self._packets_from(self._header_s - _TAIL_S), maxlen=_TAIL_PACKETS)
        last = _first(reversed(list(_decoded(packets))))
        return self._end(last.pts, last.samples)

    def _decode(self, start: int, stop: int | None) -> np.ndarray:
        seeks = self._can_seek and start > _WARM_UP_MOST_S * self.rate
        self._check_length((stop or self._header_s * self.rate) - (start if seeks else 0))
        if seeks:
            frames = _decoded(self._warmed_up(start / self.rate))
        else:
            frames = self._unread or _decoded(self._packets_from(0))
        self._unread, first, fifo = None, _first(frames), av.AudioFifo()
        begin = self._place(first.pts)
        skipped, count = max(0, start - begin), (stop or self._most_frames + 1) - start
        wanted = skipped + count
        for frame in itertools.chain([first], frames):
            stamp, frame.pts = frame.pts, None  # or the fifo would refuse stamps that were rounded
            fifo.write(frame)
            if fifo.samples >= wanted:
                self._check_length(0 if stop else fifo.samples)
                break
        else:
            wanted = self._end(stamp, frame.samples) - begin
        gap = max(wanted - fifo.samples, begin - start)
        if gap > max(SLACK_S * self.rate, _DRIFT * wanted) and not is_mp4(self._stream):
            raise ValueError(f"it lacks {gap / self.rate:.2f} s of its sound")
        return _as_channels(fifo.read())[:, skipped : skipped + count]

    def _place(self, stamp: int) -> int:
        """Return the number of a frame's first sample."""
        place = (stamp - self._origin) * self._tick_s * self.rate
        return int(place and self._lead + round((place - self._lead) / self._step) * self._step)

    def _end(self, stamp: int, samples: int) -> int:
        check_end(self._stream, stamp * self._tick_s + samples / self.rate)
        return self._place(stamp) + samples

    def _packets_from(self, seconds: float) -> Iterator[Any]:
        """Return the packets from some time before."""
        self._unread = None
        if seconds > 0:
            stamp = self._origin + int(seconds / self._tick_s)
            self._stream.container.seek(stamp, stream=self._stream)
        else:  # A seek would not always skip the priming again.
            self._stream = self._open()
        return iter(self._stream.container.demux(self._stream))

    def _warmed_up(self, seconds: float) -> Iterator[Any]:
        """Return the packets from no earlier than the decoder needs them."""
        least_s, least_bytes = _WARM_UP.get(self._codec, (0, 0))
        warm = self._origin + (seconds - least_s) / self._tick_s
        packets, before = self._packets_from(seconds - _WARM_UP_MOST_S), []
        for packet in packets:
            before.append(packet)
            if not packet.size or packet.pts > warm:
                break
        first, size = max(0, len(before) - 1 - _WARM_UP_PACKETS), 0
        while first and size < least_bytes:
            first -= 1
            size += before[first].size
        return itertools.chain(before[first:], packets)


def _first(frames: Iterator[Any]) -> Any:
    frame = next(frames, None)
    if frame is None or frame.pts is None:
        raise ValueError("it holds no sound where it should")
    return frame


def _decoded(packets: Iterable[Any]) -> Iterator[Any]:
    """Yield the frames. An mp3 may have any junk at its end, and tags where two were joined."""
    failure = None
    for packet in packets:
        if failure and packet.size:
            raise failure
        try:
            yield from packet.decode()
        except av.InvalidDataError as error:
            failure = None if bytes(packet).startswith((b"ID3", b"TAG")) else error


def _as_channels(frame: Any) -> np.ndarray:
    values = frame.to_ndarray()
    values = (values ^ 0x80).view(np.int8) if values.dtype == np.uint8 else values
    return values if frame.format.is_planar else values.reshape(frame.samples, -1).T


def _ends_inside_page(ogg: bytes) -> bool:
    """An Ogg file states no length, so only this shows that it was cut."""
    sizes = ogg.rfind(b"OggS\0") + 27  # which follow the page's header, whose last byte counts them
    body = sizes + sum(ogg[sizes - 1 : sizes])
    return body + sum(ogg[sizes:body]) > len(ogg)
