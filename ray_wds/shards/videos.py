"""Finds a video's frames by their time stamps, and decodes only what the wanted ones need."""

import bisect
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from ray_wds.shards.ffmpeg import MOST_PIXELS, SLACK_S, check_end, open_track
from ray_wds.shards.shard import Turn

VERSIONS = av.ffmpeg_version_info
MOST_FRAMES = 250_000  # over two hours at 30 a second


@contextlib.contextmanager
def open_video(data: bytes) -> Iterator["OpenVideo"]:
    with open_track(data, "video") as stream:
        yield OpenVideo(stream)


class OpenVideo:
    """It lists its packets, since a header's count of frames may be wrong. Errors are `ValueError`.

    Attributes:
        size: Its height and width, as it is shown.
        period_s: The usual time from one frame to the next, whatever pauses or bursts it has.
        periods: How many of those lie between its first frame and its last.
    """

    def __init__(self, stream: Any) -> None:
        self._codec = codec = stream.codec_context
        self._stored_size = height, width = codec.height, codec.width
        if not 0 < height * width <= MOST_PIXELS:
            raise ValueError(f"its frames are {width} x {height}, and may have 8192 x 4352 pixels")
        self.turn = _turn_of(codec.coded_side_data.get("display_matrix"))
        self.size = (width, height) if self.turn.transposed else (height, width)
        # H.264 marks its damaged frames, and would take the start of an open group for damage.
        self._is_h264 = codec.name == "h264"
        checks = "crccheck" if self._is_h264 else "explode"
        codec.options = {"err_detect": checks, "max_pixels": str(MOST_PIXELS)}

        self._packets = packets = _listed(stream)
        self._keys = [number for number, packet in enumerate(packets) if packet.is_keyframe]
        self._key_stamps = [packets[number].pts for number in self._keys]
        # An edit list hides some frames, and VP8 has hidden ones with the stamp of the next.
        self._number_of = {
            packet.pts: number
            for number, packet in enumerate(packets)
            if packet.pts >= self._key_stamps[0] and not packet.is_discard
        }
        if not self._number_of:
            raise ValueError("it shows no frame")
        self._stamps, tick_s = np.array(sorted(self._number_of)), float(stream.time_base)
        self._times = (self._stamps - self._stamps[0]) * tick_s
        last_s = (packets[self._number_of[self._stamps[-1]]].duration or 0) * tick_s
        gaps = np.diff(self._times) if len(self._times) > 1 else np.array([last_s or 1.0])
        middle = np.sort(gaps)[len(gaps) // 2]
        self.period_s = float(gaps[abs(gaps - middle) < middle / 3].mean())  # stamps are rounded
        self.periods, self._leeway_s = round(self._times[-1] / self.period_s), 0.49 * gaps.min()
        self._last_s = last_s or self.period_s
        check_end(stream, self._stamps[-1] * tick_s + self._last_s, SLACK_S + gaps.max())

    def facts(self) -> dict[str, float]:
        height, width = self.size
        duration, fps = round(float(self._times[-1]) + self._last_s, 6), round(1 / self.period_s, 2)
        return {"duration": duration, "width": width, "height": height, "fps": fps}

    def frames_at(self, seconds: np.ndarray) -> np.ndarray:
        """Return the numbers of the frames that are shown then. Stamps may have been rounded."""
        return np.searchsorted(self._times, seconds + self._leeway_s) - 1

    def verify(self) -> None:
        for _ in self._frames(self._stamps.tolist()):
            pass

    def planes(self, numbers: np.ndarray) -> Iterator[list[np.ndarray]]:
        """Yield the red, green and blue of frames whose numbers rise, as they are stored."""
        (height, width), reformatter = self._stored_size, VideoReformatter()
        for frame in self._frames(self._stamps[numbers].tolist()):
            planar: Any = reformatter.reformat(frame, width, height, "gbrp", threads=1)
            green, blue, red = planar.planes
            rows = (np.frombuffer(plane, np.uint8) for plane in (red, green, blue))
            yield [plane.reshape(height, -1)[:, :width] for plane in rows]

    def _frames(self, stamps: list[int]) -> Iterator[Any]:
        """Decode from each key frame that is the last before a wanted one."""
        for key, run in itertools.groupby(stamps, self._key_before):
            wanted = list(run)
            # A key frame that only begins a gradual refresh needs earlier ones.
            for first in dict.fromkeys([self._keys[key], self._keys[max(0, key - 2)]]):
                for frame in self._decode(first, set(wanted)):
                    if not wanted or frame.pts != wanted[0]:
                        break
                    del wanted[0]
                    yield frame
                if not wanted:
                    break
            else:
                time = self._times[np.searchsorted(self._stamps, wanted[0])]
                raise ValueError(f"its frame at {time:.2f} s is damaged")

    def _key_before(self, stamp: int) -> int:
        return bisect.bisect(self._key_stamps, stamp) - 1

    def _decode(self, first: int, stamps: set[int]) -> Iterator[Any]:
        """Yield the frames with these stamps, up to any damage."""
        codec, last = self._codec, max(self._number_of[stamp] for stamp in stamps)
        codec.flush_buffers()
        for packet in [*self._packets[first : last + 1], None]:
            if self._is_h264 and packet is not None:  # In HEVC, higher layers may refer to those.
                codec.skip_frame = "DEFAULT" if packet.pts in stamps else "NONREF"
            for frame in codec.decode(packet):
                if frame.is_corrupt:
                    return
                if frame.pts in stamps:
                    yield frame


def _listed(stream: Any) -> list[Any]:
    """Return the packets from the first key frame on."""
    every = (packet for packet in stream.container.demux(stream) if packet.size)
    packets = itertools.dropwhile(lambda packet: not packet.is_keyframe, every)
    listed = list(itertools.islice(packets, MOST_FRAMES + 1))
    if len(listed) > MOST_FRAMES:
        raise ValueError(f"it has over {MOST_FRAMES:,} frames. Cut it up")
    if any(packet.pts is None for packet in listed):
        raise ValueError("its frames lack time stamps")
    return listed


def _turn_of(matrix: bytes | None) -> Turn:
    """Read a display matrix, which takes (x, y) to (ax + cy, bx + dy)."""
    if matrix is None:
        return Turn()
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    return Turn(True, b < 0, c < 0) if abs(b) > abs(a) else Turn(False, d < 0, a < 0)
