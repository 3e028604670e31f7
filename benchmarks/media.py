"""Times `Audio` and `Video` through the loader, beside the libraries, on one core.

python -m benchmarks.media [--only sounds|videos] [--files FILE ...]

The libraries are called on bytes in memory. For a crop, webdataset decodes the whole sound with
soundfile, or with PyAV for m4a, and slices it. PyAV's and torchcodec's frames are cropped with
torchvision. A video's clip is one for training.
"""

import argparse
import contextlib
import functools
import io
import itertools
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import soundfile
import soxr
import torch
import webdataset
from torchvision.transforms import v2

from benchmarks import DATA
from benchmarks.datasets import photographs
from ray_wds import DataSource, Loader, pack
from ray_wds.media import Audio, Video
from ray_wds.shards.media import VIDEO
from tests.support.media import sound_file, video_file, voice

RATE, CROP, FRAMES, STRIDE = 16_000, 32_000, 16, 4
CACHE = {"decoded_cache": "2GB"}
ROUNDS, ROUND_S = 5, 0.25
SOUNDS = [("wav", 16_000, 1), ("flac", 16_000, 1), ("mp3", 24_000, 1), ("ogg", 16_000, 1)]
SOUNDS += [("opus", 48_000, 1), ("m4a", 16_000, 1)]
SOUNDS += [(kind, 48_000, 2) for kind in ("wav", "flac", "mp3", "ogg", "m4a")]
VIDEOS = list(itertools.product([(256, 340), (720, 1280)], (250, 30)))
NORMALISE = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.45] * 3, [0.225] * 3)]
AUGMENT = v2.Compose([v2.RandomResizedCrop(224), *NORMALISE])


def by_soundfile(data):
    sound, rate = soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)
    return to_mono(sound.T, rate)


def by_pyav(data):
    with av.open(io.BytesIO(data)) as container:
        fifo = av.AudioFifo()
        for frame in container.decode(audio=0):
            frame.pts = None
            fifo.write(frame)
    frame = fifo.read()
    sound = frame.to_ndarray()
    sound = sound if frame.format.is_planar else sound.reshape(frame.samples, -1).T
    is_int = sound.dtype.kind == "i"
    return to_mono(sound * np.float32(1 / 32768) if is_int else sound, frame.sample_rate)


def to_mono(channels, rate):
    mono = channels[0] if len(channels) == 1 else sum(channels[1:], channels[0]) / len(channels)
    return mono if rate == RATE else soxr.resample(mono, rate, RATE)


def by_torchcodec(data):
    from torchcodec.decoders import AudioDecoder

    return AudioDecoder(data, sample_rate=RATE, num_channels=1).get_all_samples().data


def sliced(decode, data):
    sound = decode(data)
    return sound[random.randint(0, len(sound) - CROP) :][:CROP]


def clip_by_pyav(data):
    with av.open(io.BytesIO(data)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        frames = list(container.decode(video=0))
    reformatter = av.video.reformatter.VideoReformatter()
    taken = (
        reformatter.reformat(frames[n], format="rgb24", threads=1) for n in clip_in(len(frames))
    )
    pixels = torch.from_numpy(np.stack([frame.to_ndarray() for frame in taken]))
    return AUGMENT(pixels.permute(0, 3, 1, 2)).transpose(0, 1)


def clip_by_torchcodec(data):
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(data, num_ffmpeg_threads=1)
    return AUGMENT(decoder.get_frames_at(clip_in(len(decoder))).data).transpose(0, 1)


def clip_in(count):
    start = random.randint(0, max(0, count - 1 - (FRAMES - 1) * STRIDE))
    return [min(count - 1, start + STRIDE * number) for number in range(FRAMES)]


def panning(size, key_every, seed):
    """Return 10 s of H.264: a camera that drifts over a photograph, with a sensor's noise."""
    photo, rng = photographs()[seed], np.random.default_rng(seed)
    noise = rng.integers(0, 5, (7, *size, 3), np.uint8)

    def frame(number):
        share, turn = 0.7 + 0.1 * np.sin(number / 70), number / 40
        width, height = photo.width * share, photo.width * share * size[0] / size[1] * 0.8
        left = (photo.width - width) * (1 + np.sin(turn)) / 2
        top = (photo.height - height) * (1 + np.cos(turn)) / 2
        pixels = np.asarray(photo.resize(size[::-1], 2, (left, top, left + width, top + height)))
        return np.minimum(pixels, 250) + noise[number % 7]

    return video_file(map(frame, range(300)), fps=30, g=str(key_every))


def source_of(name, field, make, count):
    folder = DATA / "media" / name
    if not folder.exists():
        files = [make(seed) for seed in range(4)]
        pack(({field: files[number % 4]} for number in range(count)), folder, shuffle=False)
    return DataSource(folder)


def ours(source, batch_size, transform, **options):
    loader = Loader(source, batch_size, shuffle=True, transform=transform, **options)
    return lambda: sum(loader.batch_info.samples for _ in loader)


def theirs(source, batch_size, field, decode):
    urls = source.shard_list.urls
    samples = webdataset.WebDataset(urls, shardshuffle=False).map(lambda s: decode(s[field]))
    loader = torch.utils.data.DataLoader(samples, batch_size)
    return lambda: sum(map(len, loader))


def bare(files, decode):
    return lambda: sum(decode(data) is not None for data in files)


def race(contenders):
    """Return the median CPU ms a sample. One whose library cannot read the files is left out."""
    rounds = {}
    for name, epoch in contenders.items():
        with contextlib.suppress(*[] if name.startswith("ours") else [ImportError, RuntimeError]):
            epoch()
            rounds[name] = []
    for _, name in itertools.product(range(ROUNDS), rounds):
        samples, start = 0, time.process_time()
        while time.process_time() - start < ROUND_S:
            samples += contenders[name]()
        rounds[name].append(1e3 * (time.process_time() - start) / samples)
    return {name: statistics.median(each) for name, each in rounds.items()}


def time_sounds(name, source, field, cached):
    files = [sample[field] for sample in source]
    libraries = {"soundfile": by_soundfile, "PyAV": by_pyav, "torchcodec": by_torchcodec}
    whole = race(
        {"ours": ours(source, 16, Audio()), "ours cached": ours(cached, 16, Audio(), **CACHE)}
        | {library: bare(files, decode) for library, decode in libraries.items()}
    )
    best = min(whole.keys() & libraries.keys(), key=whole.get)
    slicing = functools.partial(sliced, by_soundfile if "soundfile" in whole else by_pyav)
    crop = Audio(seconds=2, train=True)
    crops = race({"ours": ours(source, 16, crop), "webdataset": theirs(source, 16, field, slicing)})
    print(
        f"| {name} | {whole['ours']:.2f} | {whole[best]:.2f} {best} "
        f"| {whole['ours'] / whole[best]:.2f} | {crops['ours']:.2f} | {crops['webdataset']:.2f} "
        f"| {crops['webdataset'] / crops['ours']:.1f} "
        f"| {whole['ours'] / whole['ours cached']:.0f} |",
        flush=True,
    )


def time_videos(name, source, field, cached):
    ms = race(
        {
            "ours": ours(source, 4, Video(train=True)),
            "PyAV": theirs(source, 4, field, clip_by_pyav),
            "torchcodec": theirs(source, 4, field, clip_by_torchcodec),
            "ours evaluating": ours(source, 4, Video()),
            "ours cached": ours(cached, 4, Video(), **CACHE),
        }
    )
    others = [
        f"{ms[other]:.0f} | {ms[other] / ms['ours']:.1f}" if other in ms else "missing |"
        for other in ("PyAV", "torchcodec")
    ]
    saved = ms["ours evaluating"] / ms["ours cached"]
    print(f"| {name} | {ms['ours']:.1f} | {' | '.join(others)} | {saved:.0f} |", flush=True)


def works(files, scratch):
    """Yield a name, a source and its field."""
    for path in map(Path, files or ()):
        field = path.suffix[1:].lower()
        pack([{field: path.read_bytes()}] * 16, Path(scratch, path.name))
        yield path.name, DataSource(Path(scratch, path.name)), field
    for kind, rate, channels in () if files else SOUNDS:
        name = f"{kind}, {rate / 1000:g} kHz {'mono' if channels == 1 else 'stereo'}"

        def make(seed, kind=kind, rate=rate, channels=channels):
            return sound_file(voice(10, rate, channels, seed), rate, kind)

        count = (256 if kind == "wav" else 128) // (1 if rate < 48_000 else 4)
        yield name, source_of(f"{kind}-{rate}", kind, make, count), kind
    for size, keys in () if files else VIDEOS:
        source = source_of(f"{size[0]}-{keys}", "mp4", functools.partial(panning, size, keys), 8)
        yield f"{size[1]} x {size[0]}, key frames {keys} apart", source, "mp4"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["sounds", "videos"])
    parser.add_argument("--files", nargs="+", help="sounds and videos of your own")
    options = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    print(
        "| Sound | Whole, ms | Fastest library | Ours over it | Crop | webdataset | Times | Cache |"
    )
    print("| Video | Clip, ms | PyAV | Times | torchcodec | Times | Cache |")
    with tempfile.TemporaryDirectory() as scratch:
        for name, source, field in works(options.files, scratch):
            kind, run = ("videos", time_videos) if field in VIDEO else ("sounds", time_sounds)
            if options.only in (None, kind):
                run(name, source, field, source.with_options(cache_dir=f"{scratch}/cache"))


if __name__ == "__main__":
    main()
