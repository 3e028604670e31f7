"""`Audio` gives each format's sound, whole or cropped, and names a bad file."""

import functools
import io
import struct
import tracemalloc

import numpy as np
import pytest
import soundfile
import soxr
import torch

from ray_wds import ConfigError, DataSource, Loader, SampleError
from ray_wds.media import Audio, AudioClassification
from tests.support.media import numbered, sound_file, video_file, voice
from tests.support.shards import write_shards

RATE = 16_000
NO_NOISE = {"aac_pns": "0"}  # AAC may stand for noise by its level alone
KINDS = {  # the name -> its rate, channels, and how it is encoded
    "wav": (16_000, 1, "wav", {}),
    "wav of 24 bits": (44_100, 6, "wav", {"codec": "pcm_s24le"}),
    "wav of 8 bits": (8_000, 2, "wav", {"codec": "pcm_u8"}),
    "wav of floats": (22_050, 2, "wav", {"codec": "pcm_f32le"}),
    "flac": (48_000, 2, "flac", {}),
    "mp3": (24_000, 1, "mp3", {}),
    "thin mp3": (8_000, 1, "mp3", {"b": "16k"}),
    "stereo mp3": (48_000, 2, "mp3", {}),
    "ogg": (44_100, 2, "ogg", {}),
    "opus": (48_000, 2, "opus", {}),
    "opus for speech": (16_000, 1, "opus", {"b": "24k", "application": "voip"}),
    "webm": (48_000, 1, "webm", {}),
    "flac in ogg": (44_100, 1, "opus", {"codec": "flac"}),
    "m4a": (44_100, 2, "m4a", NO_NOISE),
    "m4a of 8 channels": (32_000, 8, "m4a", NO_NOISE),
}


@functools.cache
def made(name, seconds=4.3):
    rate, channels, kind, options = KINDS[name]
    sound = voice(seconds, rate, channels)
    return sound_file(sound, rate, kind, **options), soxr.resample(sound.mean(0), rate, RATE)


def sound_of(data, transform=None, field="wav", **marks):
    sample = {"__key__": "a", "__url__": "shard.tar", field: data} | marks
    return (transform or Audio())(sample)["audio"].numpy()


def error_of(one, other):
    return np.linalg.norm(one - other) / np.linalg.norm(other)


@pytest.mark.parametrize("name", KINDS)
def test_each_format_gives_the_mean_of_its_channels_whatever_its_field_is_named(name):
    data, expected = made(name)
    sound = sound_of(data, field="mp3" if "wav" in name else "wav")
    sound = sound[-len(expected) :] if "mp3" in name else sound  # Its header omits some delay.
    assert sound.dtype == np.float32 and abs(len(sound) - len(expected)) <= 1
    is_lossless = "wav" in name or "flac" in name
    bound = 0.3 if "8 bits" in name or not is_lossless else 1e-3
    assert error_of(sound[:60_000], expected[:60_000]) < bound * (2 if "speech" in name else 1)


@pytest.mark.parametrize("rate", [RATE, 44_100])
@pytest.mark.parametrize("name", KINDS)
def test_a_crop_is_that_part_of_the_whole(name, rate):
    data, _ = made(name)
    whole, crop = sound_of(data, Audio(rate)), Audio(rate, 0.5)
    room, close = len(whole) - rate // 2, functools.partial(np.testing.assert_allclose, atol=1e-4)
    close(sound_of(data, crop), whole[room // 2 :][: rate // 2])
    for part in range(14):
        taken = sound_of(data, crop, __part__=part, __parts__=14)
        close(taken, whole[room * part // 13 :][: rate // 2])


@pytest.mark.parametrize("name", ["flac", "mp3", "ogg", "opus", "m4a"])
def test_a_crop_does_not_decode_what_lies_far_before_it(name):
    data = bytearray(made(name, 12)[0])
    at, crop = len(data) // 6, Audio(seconds=1)
    expected = sound_of(bytes(data), crop)
    if name == "mp3":  # Its frames are counted on the way, so they keep their headers.
        at = data.index(b"\xff\xf3\x44\xc4", at) + 4
        data[at : at + 60] = b"\xff" * 60
    else:
        data[at : at + 3000] = b"\x11" * 3000
    np.testing.assert_array_equal(sound_of(bytes(data), crop), expected)
    with pytest.raises(SampleError):
        sound_of(bytes(data))


def test_an_mp3_of_varying_rate_without_a_header_gives_all_its_sound():
    sound = voice(8, 24_000)
    sound[:, :12_000] += np.random.default_rng(0).uniform(-0.3, 0.3, 12_000)  # large first frames
    varying = {"flags": "+qscale", "global_quality": "472"}
    data = sound_file(sound, 24_000, "mp3", muxing={"write_xing": "0"}, **varying)
    assert soundfile.info(io.BytesIO(data)).duration < 7.5
    whole = sound_of(data, Audio(24_000))
    assert error_of(whole[1105:][12_000 : 8 * 24_000], sound[0, 12_000:]) < 0.2
    last = sound_of(data, Audio(24_000, 1), __part__=1, __parts__=2)
    np.testing.assert_allclose(last, whole[-24_000:], atol=1e-6)


def test_files_as_tools_leave_them():
    wav, flac, mp3 = (made(name)[0] for name in ("wav", "flac", "mp3"))
    at = wav.index(b"data") + 4
    tag = b"APETAGEX" + struct.pack("<4I", 2000, 64, 0, 0) + b"\x07" * 72
    pairs = {
        "a wav from a pipe": (wav[:4] + b"\xff" * 4 + wav[8:at] + b"\xff" * 4 + wav[at + 4 :], wav),
        "a flac from a pipe": (flac[:21] + bytes([flac[21] & 0xF0]) + bytes(4) + flac[26:], flac),
        "tags at the end": (mp3 + tag + b"TAG" + bytes(125), mp3),
        "a title that is not UTF-8": (mp3 + b"TAG" + b"Caf\xe9".ljust(125, b"\0"), mp3),
    }
    for what, (odd, clean) in pairs.items():
        for transform in (Audio(), Audio(seconds=1)):
            expected = sound_of(clean, transform)
            np.testing.assert_allclose(sound_of(odd, transform), expected, atol=1e-6, err_msg=what)


def test_files_that_were_joined_give_all_their_sound():
    for name in ("ogg", "mp3"):
        first, second = made(name)[0], made(name, 2)[0]
        whole = sound_of(first + second)
        assert 6.3 <= len(whole) / RATE < 6.5
        last = sound_of(first + second, Audio(seconds=1), __part__=1, __parts__=2)
        np.testing.assert_allclose(last, whole[-RATE:], atol=1e-4)


def test_mp3_in_a_wav():
    assert len(sound_of(sound_file(voice(2, RATE), RATE, "wav", "libmp3lame"))) >= 2 * RATE


def test_a_batch_is_padded_with_zeros(tmp_path):
    sounds = [voice(seconds, RATE) for seconds in (1.5, 0.25, 1)]

    def make(number):
        return {"flac": sound_file(sounds[number], RATE, "flac"), "txt": b"Ab", "cls": b"7"}

    shards = write_shards(tmp_path, [3], make)
    batch = Loader(shards, 3, transform=Audio(fields={"txt": str.lower, "__key__": None})).peek()
    assert batch["lengths"].tolist() == [24_000, 4_000, 16_000] and batch["txt"] == ["ab"] * 3
    assert batch["audio"].shape == (3, 24_000) and batch["__key__"] == ["0", "1", "2"]
    expected = np.pad(sounds[1][0], (0, 20_000))
    np.testing.assert_allclose(batch["audio"][1], expected, atol=1e-4)

    longer = Loader(shards, 3, transform=Audio(seconds=2, train=True)).peek()
    assert longer["audio"].shape == (3, 32_000) and longer["lengths"].equal(batch["lengths"])
    assert (
        longer["audio"][:, :24_000].equal(batch["audio"]) and not longer["audio"][:, 24_000:].any()
    )
    audio, labels = Loader(shards, 3, transform=AudioClassification()).peek()
    assert audio.equal(batch["audio"]) and labels.tolist() == [7] * 3
    singles = Loader(shards, 3, transform=Audio(seconds=1), collate_fn=list).peek()
    assert [int(single["lengths"]) for single in singles] == [16_000, 4_000, 16_000]


def test_training_crops_anywhere(tmp_path):
    ramp = np.arange(20, dtype=np.float32)[None] / 32_768
    shards = write_shards(tmp_path, [1], lambda _: {"wav": sound_file(ramp, RATE, "wav")})
    transform = Audio(seconds=0.001, train=True)
    crops = (
        Loader(DataSource(shards).repeat(100), 100, transform=transform).peek()["audio"] * 32_768
    )
    assert set(crops[:, 0].tolist()) == {0, 1, 2, 3, 4} and (crops.diff() == 1).all()


def test_which_field_is_the_sound():
    (wav, expected), mp3 = made("wav"), made("mp3")[0]
    pair = {"clean.wav": wav, "noisy.mp3": mp3, "__key__": "a"}
    with pytest.raises(ConfigError, match=r"has clean.wav, noisy.mp3. Name one as audio_field"):
        Audio()(pair)
    assert error_of(Audio(audio_field="clean.WAV")(pair)["audio"].numpy(), expected) < 1e-3
    assert len(sound_of(made("webm")[0], field="webm")) == len(expected)
    with pytest.raises(SampleError, match="has no audio under wav, flac"):
        sound_of(wav, field="bin")
    with pytest.raises(SampleError, match="no audio track"):
        sound_of(video_file(numbered(3)), field="mp4")


@pytest.mark.parametrize("name", ["wav", "flac", "mp3", "ogg", "opus", "webm", "m4a"])
@pytest.mark.parametrize("share", [0, 0.002, 0.6])
def test_a_file_that_was_cut_is_named(name, share):
    data = made(name)[0]
    last = {"__part__": 1, "__parts__": 2}
    for transform in (Audio(), Audio(seconds=1)):
        with pytest.raises(SampleError, match=r"^a\.wav in shard\.tar is bad: it"):
            sound_of(data[: int(share * len(data))], transform, **last)


def test_what_is_no_sound_is_named(tmp_path):
    (tmp_path / "real.mp3").write_bytes(made("mp3")[0])
    playlist = f"ffconcat version 1.0\nfile '{tmp_path}/real.mp3'\n".encode()
    files = {"it is no whole wav, flac": [b"<html>Not found</html>", playlist]}
    for values, cause in ([], "it holds no sound"), ([0.0, np.nan], "not finite"):
        soundfile.write(file := io.BytesIO(), np.array(values), RATE, "FLOAT", format="WAV")
        files[cause] = [file.getvalue()]
    for cause, each in files.items():
        for data in each:
            with pytest.raises(SampleError, match=cause):
                sound_of(data)


def test_an_overlong_sound_is_refused_unread_but_can_be_cropped():
    with soundfile.SoundFile(file := io.BytesIO(), "w", 1000, 1, format="FLAC") as writer:
        writer.write(np.full(3601 * 1000, 8192, np.int16))
    tracemalloc.start()
    try:
        with pytest.raises(SampleError, match="over the 3,600 s"):
            sound_of(file.getvalue())
        crop = sound_of(file.getvalue(), Audio(seconds=2))
        assert tracemalloc.get_traced_memory()[1] < 40e6  # the whole would be 230 MB
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(crop, np.full(32_000, 0.25), atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sample_rate": 0}, "sample_rate"),
        ({"seconds": 0}, "seconds"),
        ({"clips": 3}, "give their length as seconds"),
        ({"fields": ["lengths"]}, "in the batch twice"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ConfigError, match=message):
        Audio(**arguments)


def test_clips_are_the_parts_of_a_repeat():
    data, crop = made("flac")[0], Audio(seconds=1)
    clips = crop.with_options(clips=3)({"flac": data})["audio"]
    parts = [sound_of(data, crop, __part__=part, __parts__=3) for part in range(3)]
    np.testing.assert_array_equal(torch.stack(clips), parts)
