"""Sounds and videos whose content says where in them one is, and their files."""

import io
from fractions import Fraction

import av
import numpy as np
import torch

# Extension -> container and codec.
SOUNDS = {
    "wav": ("wav", "pcm_s16le"),
    "flac": ("flac", "flac"),
    "mp3": ("mp3", "libmp3lame"),
    "ogg": None,  # which libsndfile writes
    "opus": ("ogg", "libopus"),
    "m4a": ("ipod", "aac"),
    "webm": ("webm", "libopus"),
}
VIDEOS = {"mp4": ("mp4", "libx264"), "mkv": ("matroska", "libx264"), "webm": ("webm", "libvpx-vp9")}


def voice(seconds, rate, channels=1, seed=0):
    """Return channels x frames that never repeat: syllables of a gliding pitch, and some breath."""
    rng, time = np.random.default_rng(seed), np.arange(round(seconds * rate)) / rate
    knots = np.arange(0, seconds + 0.2, 0.1)

    def glide(low, high):
        return np.interp(time, knots, rng.uniform(low, high, len(knots)))

    def channel():
        phase = 2 * np.pi * np.cumsum(glide(100, 240)) / rate
        tones = sum(glide(0, 1 / n) * np.sin(n * phase) for n in range(1, 13))
        return 0.2 * glide(-0.3, 1).clip(0) * tones + glide(0, 0.004) * rng.normal(size=len(time))

    return np.array([channel() for _ in range(channels)], np.float32)


def sound_file(sound, rate, kind, codec=None, muxing=None, **options):
    """Encode channels x frames."""
    file = io.BytesIO()
    if SOUNDS[kind] is None:
        import soundfile

        with soundfile.SoundFile(file, "w", rate, len(sound), format="OGG") as writer:
            for start in range(0, sound.shape[1], rate):  # libvorbis overflows its stack on more
                writer.write(sound.T[start : start + rate])
        return file.getvalue()
    layout = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}[len(sound)]
    with av.open(file, "w", SOUNDS[kind][0], container_options=muxing) as container:
        stream = container.add_stream(codec or SOUNDS[kind][1], rate, options, layout=layout)
        if kind == "mp3" and not options:
            stream.codec_context.bit_rate = 32_000 * len(sound) * (1 + (rate > 24_000))
        for start in range(0, sound.shape[1], 4096):
            frame = av.AudioFrame.from_ndarray(sound[:, start:][:, :4096].copy(), "fltp", layout)
            frame.sample_rate, frame.pts = rate, start
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def numbered(count, height=48, width=64):
    """Return grey frames with the bits of their numbers in stripes, which survive any codec."""
    bits = np.arange(count)[:, None] >> np.arange(8) & 1
    rows = np.repeat(40 + 170 * bits, width // 8, axis=1).astype(np.uint8)
    return np.broadcast_to(rows[:, None, :, None], (count, height, width, 3))


def numbers_in(clip):
    """Read them back from a clip of 3 x T x H x W that shows whole frames, at any normalising."""
    stripes = clip[0].mean(1).unflatten(1, (8, -1)).mean(2)
    return ((stripes > 0).long() << torch.arange(8)).sum(1).tolist()


def video_file(frames, kind="mp4", fps=25, codec=None, times=None, turn=None, **options):
    """Encode T x H x W x 3 bytes. `times` are in ms, and `turn` is (degrees, mirrored)."""
    file = io.BytesIO()
    with av.open(file, "w", VIDEOS[kind][0]) as container:
        stream = container.add_stream(codec or VIDEOS[kind][1], Fraction(fps), options)
        context = stream.codec_context
        if times is not None:
            context.time_base = Fraction(1, 1000)
        if turn:
            stream.set_display_rotation(turn[0], hflip=turn[1])
        for number, pixels in enumerate(frames):
            if not number:
                context.height, context.width, context.thread_count = *pixels.shape[:2], 1
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts = number if times is None else times[number]
            container.mux(stream.encode(frame.reformat(format="yuv420p", threads=1)))
        container.mux(stream.encode(None))
    return file.getvalue()
