"""`Video` takes the right frames of each format, upright, and names a bad file."""

import functools
import io

import av
import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from ray_wds import ConfigError, DataSource, Loader, SampleError
from ray_wds.media import Video
from tests.support.jpegs import picture
from tests.support.media import numbered, numbers_in, sound_file, video_file, voice
from tests.support.shards import write_shards
from tests.vision.conftest import either_route, use_route  # noqa: F401

QUIET_HEVC = {"codec": "libx265", "x265-params": "log-level=0:keyint=20:scenecut=0:pools=none"}
KINDS = {
    "mp4": {"g": "20"},
    "one key frame": {"g": "250"},
    "open groups": {"g": "20", "x264-params": "open-gop=1:scenecut=0:b-adapt=0"},
    "gradual refresh": {"g": "20", "x264-params": "intra-refresh=1:scenecut=0"},
    "mkv at 29.97": {"kind": "mkv", "fps": "30000/1001", "g": "30"},
    "hevc": QUIET_HEVC,
    "vp9": {"kind": "webm", "g": "20"},
    "vp8": {"kind": "webm", "codec": "libvpx", "g": "20", "b": "500k"},
    "av1": {"kind": "webm", "codec": "libsvtav1", "g": "20"},
}
AS_BYTES = {"mean": 0, "std": 1 / 255}


@functools.cache
def made(name):
    return video_file(numbered(100, 64, 64), **KINDS[name])


def clip_of(data, marks=None, **options):
    sample = {"__key__": "a", "__url__": "shard.tar", "mp4": data} | (marks or {})
    return Video(**{"size": 64, "crop_share": 1} | options)(sample)["video"]


def remuxed(data, change=lambda packets: packets, kind="mp4", sound=None, **muxing):
    with av.open(io.BytesIO(data)) as old, av.open(file := io.BytesIO(), "w", kind, muxing) as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        packets = [(p, stream) for p in change([p for p in old.demux(video=0) if p.size])]
        if sound:
            other = av.open(io.BytesIO(sound))
            track = new.add_stream_from_template(other.streams.audio[0])
            packets += [(packet, track) for packet in other.demux() if packet.size]
        for packet, its in packets:
            packet.stream = its
            new.mux(packet)
    return file.getvalue()


@pytest.mark.parametrize("name", KINDS)
def test_each_format_gives_the_frames_that_are_asked_for(name):
    data, clip = made(name), {"frames": 5, "stride": 3}
    assert numbers_in(clip_of(data, **clip)) == [43, 46, 49, 52, 55]
    for start in range(88):
        part = {"__part__": start, "__parts__": 88}
        assert numbers_in(clip_of(data, part, **clip)) == [*range(start, start + 13, 3)]
    ends = [numbers_in(each) for each in clip_of(data, frames=2, stride=45, clips=3)]
    assert ends == [[0, 45], [27, 72], [54, 99]]


def test_a_short_video_repeats_its_last_frame():
    assert numbers_in(clip_of(video_file(numbered(7, 64, 64)), frames=4)) == [0, 4, 6, 6]
    assert numbers_in(clip_of(video_file(numbered(1, 64, 64)), frames=3, fps=8)) == [0, 0, 0]


@pytest.mark.parametrize("kind", ["mp4", "mkv"])
def test_it_goes_by_time_stamps(kind):
    times = [*range(0, 2000, 40), *range(2000, 4001, 200)]  # 25 a second, and then 5
    data = video_file(numbered(len(times), 64, 64), kind, times=times)
    expected = [0, 10, 20, 30, 40, 50, 52, 54, 56, 58, 60]
    assert numbers_in(clip_of(data, frames=11, fps=2.5)) == expected
    assert numbers_in(clip_of(data, frames=11, stride=10)) == expected
    assert numbers_in(clip_of(made("mp4"), frames=4, fps=50)) == [49, 49, 50, 50]


def test_frames_that_an_edit_list_hides_are_not_counted():
    def earlier(packets):
        tick = packets[0].duration
        for packet in packets:
            packet.pts, packet.dts = packet.pts - 12 * tick, packet.dts - 12 * tick
        return packets

    data = remuxed(made("mp4"), earlier)
    assert av.open(io.BytesIO(data)).streams.video[0].frames == 100
    assert [numbers_in(each) for each in clip_of(data, frames=1, clips=2)] == [[12], [99]]


def test_a_longer_sound_track_is_no_damage():
    data = remuxed(made("vp9"), kind="webm", sound=sound_file(voice(6, 48_000), 48_000, "opus"))
    assert numbers_in(clip_of(data, frames=1)) == [49]


@pytest.mark.usefixtures("either_route")
@pytest.mark.parametrize("kind", ["mp4", "mkv"])
@pytest.mark.parametrize(
    "turn", [None, (90, False), (180, False), (-90, False), (0, True), (90, True)]
)
def test_pixels_are_those_of_pyav_and_torchvision_when_upright(kind, turn):
    data = video_file([np.asarray(picture(90, 120))] * 2, kind, turn=turn)
    frame = next(av.open(io.BytesIO(data)).decode(video=0))
    pixels = torch.from_numpy(frame.to_ndarray(format="rgb24")).permute(2, 0, 1)
    if turn:
        pixels = pixels.rot90(turn[0] // 90, (1, 2))
        pixels = pixels.flip(2) if turn[1] else pixels
    expected = v2.Compose([v2.Resize(48), v2.CenterCrop(42)])(pixels)
    clip = clip_of(data, frames=1, size=42, crop_share=None, **AS_BYTES)
    assert (clip[:, 0] - expected).abs().mean() < 0.5


def test_a_batch_is_normalised_and_has_its_fields(tmp_path):
    data = video_file(np.full((3, 48, 64, 3), (200, 100, 50), np.uint8))
    shards = write_shards(tmp_path, [2], lambda n: {"mp4": data, "json": b'{"label": %d}' % n})
    batch = Loader(shards, 2, transform=Video(fields=["json.label"])).peek()
    assert batch["video"].shape == (2, 3, 16, 224, 224) and batch["json.label"].tolist() == [0, 1]
    expected = (np.array([200, 100, 50]) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(batch["video"].mean((0, 2, 3, 4)), expected, atol=0.05)


def test_training_takes_any_clip_and_one_crop_for_its_frames(tmp_path):
    def clips(data, **options):
        source = DataSource(write_shards(tmp_path, [1], lambda _: {"mp4": data})).repeat(60)
        return Loader(source, 60, transform=Video(3, 2, 64, True, **options)).peek()["video"]

    whole = {"scale": (1, 1), "ratio": (1, 1)}
    taken = {tuple(numbers_in(clip)) for clip in clips(video_file(numbered(8, 64, 64)), **whole)}
    assert taken == {(start, start + 2, start + 4) for start in range(4)}

    still = video_file([np.asarray(picture(64, 64))] * 8, qp="0", profile="high444")
    cropped = clips(still)
    assert (cropped == cropped[:, :, :1]).all() and len(cropped.unique(dim=0)) > 50
    kept, flipped = (clips(still, flip=flip, **whole).unique(dim=0) for flip in (False, True))
    assert len(kept) == 1 and flipped[0].equal(flipped[1].flip(3))


def test_steps_of_one_shape(tmp_path):
    files = [video_file(numbered(2, *size)) for size in ((32, 64), (64, 32))]
    files.append(video_file(numbered(2, 32, 64), turn=(90, False)))
    source = DataSource(write_shards(tmp_path, [3], lambda number: {"mp4": files[number]}))
    source = source.batch_by_shape([(16, 24), (24, 16)], "mp4.width / mp4.height")
    shapes = {batch["video"].shape for batch in Loader(source, 4, transform=Video(2))}
    assert shapes == {(1, 3, 2, 16, 24), (2, 3, 2, 24, 16)}


def noisy(**options):
    frames = np.random.default_rng(0).integers(0, 256, (60, 64, 64, 3), np.uint8)
    return video_file(frames, **{"g": "20"} | options)


@pytest.mark.parametrize("name", ["mp4", "hevc", "vp9"])
def test_damage_is_found_in_a_clip_and_what_lies_outside_one_is_not_decoded(name):
    def damage(packets):
        data = memoryview(packets[0])
        start = len(data) // 2 if name == "mp4" else 1  # The others decode nearly any bytes.
        data[start:] = b"\xff" * (len(data) - start)
        return packets

    sound = noisy(**KINDS[name])
    data, last = remuxed(sound, damage, "matroska"), {"__part__": 1, "__parts__": 2}
    assert clip_of(data, last, frames=4).equal(clip_of(sound, last, frames=4))
    with pytest.raises(SampleError, match=r"^a\.mp4 in shard\.tar is bad: it.* damaged"):
        clip_of(data, {"__part__": 1, "__parts__": 8}, frames=4)


@pytest.mark.parametrize("share", [0, 0.001, 0.7])
@pytest.mark.parametrize("kind", ["mp4", "faststart", "matroska"])
def test_a_file_that_was_cut_is_named(kind, share, tmp_path):
    data = noisy() if kind == "mp4" else remuxed(noisy(), kind="matroska")
    if kind == "faststart":  # which needs a real file
        new = av.open(tmp_path / "a.mp4", "w", options={"movflags": "faststart"})
        with new, av.open(io.BytesIO(noisy())) as old:
            stream = new.add_stream_from_template(old.streams.video[0])
            for packet in (packet for packet in old.demux() if packet.size):
                packet.stream = stream
                new.mux(packet)
        data = (tmp_path / "a.mp4").read_bytes()
    with pytest.raises(
        SampleError, match=r"a\.mp4 in shard\.tar is bad: it (is empty|is cut|is no|has no)"
    ):
        clip_of(data[: int(share * len(data))], frames=2)


def test_too_many_frames_and_a_sound_alone_are_refused():
    def many(packets):
        for number in range(250_001):
            packet = av.Packet(bytes(packets[0]))
            packet.pts = packet.dts = number * packets[0].duration
            packet.time_base, packet.is_keyframe = packets[0].time_base, True
            yield packet

    with pytest.raises(SampleError, match="over 250,000 frames"):
        clip_of(remuxed(video_file(numbered(2, 16, 16), **KINDS["vp9"]), many, "webm"))
    with pytest.raises(SampleError, match="no video track"):
        clip_of(sound_file(voice(1, 16_000), 16_000, "m4a"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"stride": 4, "fps": 8}, "not both"), ({"frames": 0}, "frames"), ({"std": 0}, "std")],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ConfigError, match=message):
        Video(**arguments)
