"""Sounds and videos keep the loader's promises, have columns, and work in configs and commands."""

import os
import pickle
import sys

import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch import nn

from ray_wds import ConfigError, DataSource, Loader, SampleError, predict, train_loop
from ray_wds.media import Audio, AudioClassification, Video, VideoClassification
from tests.support.media import numbered, sound_file, video_file, voice
from tests.support.processes import on_ranks, python
from tests.support.runs import assert_same_weights, load
from tests.support.shards import keys, ranks, write_shards

SOUNDS = [("flac", 16_000), ("mp3", 24_000), ("opus", 48_000), ("m4a", 22_050), ("wav", 8_000)]
FILMS = [{}, {"kind": "webm"}, {"kind": "mkv"}, {"kind": "webm", "codec": "libsvtav1"}]
CLIP = {"frames": 3, "stride": 2, "size": 16}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Sound n lasts 1 + n / 4 seconds, and video n 10 + 5 n frames."""
    folder = tmp_path_factory.mktemp("media")

    def sound(number):
        kind, rate = SOUNDS[number % 5]
        data = sound_file(voice(1 + number / 4, rate, seed=number), rate, kind)
        return {kind: data, "cls": b"%d" % (number % 3)}

    def video(number):
        options = FILMS[number % 4]
        data = video_file(numbered(10 + 5 * number, 64, 80), **options)
        return {options.get("kind", "mp4"): data, "cls": b"%d" % (number % 3)}

    makers = {"audio": sound, "video": video}
    return {name: write_shards(folder / name, [7, 3], make) for name, make in makers.items()}


def transform_of(kind, **options):
    usual = {"seconds": 0.5} if kind == "audio" else CLIP
    return (Audio if kind == "audio" else Video)(**usual | {"fields": ["__key__"]} | options)


def by_key(kind, batches):
    pairs = (zip(batch["__key__"], batch[kind], strict=True) for batch in batches)
    return {key: clip for pair in pairs for key, clip in pair}


@pytest.mark.parametrize("kind", ["audio", "video"])
def test_resuming_on_other_ranks_gives_the_same_clips(shards, kind):
    options = {"global_batch_size": 4, "shuffle": True, "transform": transform_of(kind, train=True)}
    loader = Loader(shards[kind], **options)
    batches = iter(loader)
    first, state = next(batches), loader.state_dict()
    rest = by_key(kind, batches)
    options["transform"] = pickle.loads(pickle.dumps(options["transform"]))
    resumed = ranks(shards[kind], 2, state, num_workers=1, **options)
    torch.testing.assert_close(by_key(kind, [*resumed[0], *resumed[1]]), rest, rtol=0, atol=0)
    first, again = by_key(kind, [first]), by_key(kind, loader)
    assert not all(again[key].equal(clip) for key, clip in (first | rest).items())


@pytest.mark.parametrize("kind", ["audio", "video"])
def test_workers_start_no_threads(shards, kind):
    counts = set()

    class Counting(type(transform_of(kind))):
        def prepare_sample(self, sample, seed):
            before = len(os.listdir("/proc/self/task"))
            sys.setprofile(lambda *_: counts.add(len(os.listdir("/proc/self/task")) - before))
            try:
                clips, extra = super().prepare_sample(sample, seed)
            finally:
                sys.setprofile(None)
            return clips, extra | {"__key__": max(counts)}

    transform = Counting(**transform_of(kind).options)
    loader = Loader(shards[kind], 10, transform=transform, num_workers=1)
    assert next(iter(loader))["__key__"].tolist() == [0] * 10


@pytest.mark.parametrize(
    ("kind", "options"),
    [("audio", {"seconds": None}), ("audio", {}), ("audio", {"train": True}), ("video", {})],
)
def test_the_cache_spares_all_decoding_and_changes_no_batch(
    shards, kind, options, tmp_path, monkeypatch
):
    source = DataSource(shards[kind], cache_dir=tmp_path).repeat(6)

    def epoch(number, size, **more):
        loader = Loader(
            source, 7, transform=transform_of(kind, **options | more), decoded_cache=size
        )
        loader.set_epoch(number)
        return [batch[kind] for batch in loader]

    plain, without_room = epoch(1, None), epoch(1, "10kB")
    epoch(0, "100MB")
    other = {"sample_rate": 8_000} if kind == "audio" else {"stride": 1}
    assert not any(map(torch.equal, epoch(1, "100MB", **other), plain))
    for opener in ("sounds.open_sound", "videos.open_video"):
        monkeypatch.setattr(f"ray_wds.shards.{opener}", None)
    cached = epoch(1, "100MB")
    torch.testing.assert_close(cached, without_room, rtol=0, atol=0)
    torch.testing.assert_close(cached, plain, rtol=0, atol=0.02 if options.get("train") else 0)


def test_cached_crops_of_a_long_sound_span_its_blocks(tmp_path):
    data = sound_file(voice(65, 8_000), 8_000, "flac")
    source = DataSource(write_shards(tmp_path, [1], lambda _: {"flac": data}), tmp_path).repeat(20)
    transform = Audio(seconds=31, train=True)
    plain, cached = (
        Loader(source, 20, transform=transform, decoded_cache=size) for size in (0, "1GB")
    )
    torch.testing.assert_close(next(iter(cached)), next(iter(plain)), rtol=0, atol=1e-6)


def test_random_clips_refuse_the_cache(shards):
    with pytest.raises(ConfigError, match="Video with train=False"):
        Loader(shards["video"], transform=Video(train=True), decoded_cache="1GB")


def test_durations_and_other_facts_are_columns(shards):
    sounds, videos = DataSource(shards["audio"]), DataSource(shards["video"])
    assert keys(sounds.select("1.4 < duration < 2.6")) == [2, 3, 4, 5, 6]
    assert keys(sounds.select("mp3.sample_rate == 24000 and mp3.channels == 1")) == [1, 6]
    assert keys(sounds.select("len(wav) > 0")) == [4, 9]
    assert keys(videos.select("duration == 0.6 or duration == 1.2")) == [1, 4]
    assert keys(videos.select("mkv.width == 80 and mkv.height == 64 and mkv.fps == 25")) == [2, 6]
    batches = list(Loader(sounds.batch_by_length("duration", 7.0), transform=Audio()))
    assert sum(len(batch["audio"]) for batch in batches) == 10 > len(batches)
    assert max(batch["audio"].numel() for batch in batches) <= 7 * 16_000


def test_a_stated_duration_comes_first_and_two_files_need_a_name(tmp_path):
    one, two = (sound_file(voice(seconds, 8_000), 8_000, "wav") for seconds in (1, 2))
    samples = [{"wav": one, "json": b'{"duration": 2}'}, {"wav": two, "json": b"{}"}, {"wav": one}]
    samples += [{"wav": b""}, {"a.wav": one, "b.wav": two}]
    first, second = (
        DataSource(write_shards(tmp_path / str(count), [count], samples.__getitem__))
        for count in (4, 5)
    )
    assert keys(first.select("duration == 2")) == [0, 1]
    with pytest.raises(SampleError, match=r"sample 3 .* has no length"):
        len(first.batch_by_length("duration", 10))
    with pytest.raises(ConfigError, match=r"Name one, as in a.wav.duration"):
        len(second.select("duration == 2"))
    assert keys(second.select("b.wav.duration == 2")) == [4]
    texts = DataSource(write_shards(tmp_path / "texts", [5])).join(
        write_shards(tmp_path / "5", [5], samples.__getitem__)
    )
    assert keys(texts.select("wav.duration == 1")) == [0, 2]


def pooling(num_classes):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(num_classes))


def config_of(shards, kind, folder):
    arguments = {"seconds": 0.5} if kind == "audio" else CLIP
    config = {"train_shards": shards[kind], "val_shards": shards[kind], "preset": kind}
    config |= {"transform_args": arguments | {"clips": 3}, "model": pooling, "num_classes": 3}
    place = {"storage_path": str(folder), "name": "run", "trackers": [], "loader_workers": 0}
    return config | place | {"global_batch_size": 4, "lr": 1e-3}


@pytest.mark.parametrize("kind", ["audio", "video"])
def test_validation_and_predict_average_the_clips_on_any_ranks(shards, kind, tmp_path):
    config = config_of(shards, kind, tmp_path) | {"decoded_cache": "100MB"}
    metrics = on_ranks(3, lambda: train_loop(config))[0]
    one = (AudioClassification if kind == "audio" else VideoClassification)(
        **config["transform_args"] | {"clips": 1}
    )
    inputs, labels = Loader(DataSource(shards[kind]).repeat(3), 30, transform=one).peek()
    model = pooling(3)
    model.load_state_dict(load(tmp_path / "run")["model"])
    outputs = model(inputs).view(10, 3, 3).mean(1)
    loss = nn.functional.cross_entropy(outputs, labels[::3]).item()
    assert (metrics["val_samples"], metrics["val_loss"]) == (10, pytest.approx(loss, rel=1e-4))

    scores = predict(tmp_path / "run", shards[kind], tmp_path / "out.parquet", model=pooling)
    rows = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert rows["key"] == list("0123456789") and scores["val_loss"] == pytest.approx(loss, rel=1e-4)
    assert rows["probability"] == pytest.approx(outputs.softmax(1).amax(1).tolist(), rel=1e-4)
    middle = predict(
        tmp_path / "run", shards[kind], None, model=pooling, transform_args={"clips": 1}
    )
    loss = nn.functional.cross_entropy(model(inputs[1::3]), labels[::3]).item()
    assert middle["val_loss"] == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("kind", ["audio", "video"])
def test_a_run_resumes_to_the_same_weights(shards, kind, tmp_path):
    config = config_of(shards, kind, tmp_path) | {"epochs": 2}
    train_loop(config | {"max_steps": 1})
    train_loop(config)
    train_loop(config | {"name": "unbroken"})
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("kind", "key"), [("audio", "mixup"), ("video", "mixup"), ("video", "cutmix")]
)
def test_mixing_keeps_each_input_with_its_labels(shards, kind, key, tmp_path):
    def by_label(inputs, labels):
        return labels.float().view(-1, *[1] * (inputs.ndim - 1)).expand(inputs.shape), labels

    def compute_loss(model, batch):
        inputs, shares = batch
        if shares.ndim == 2:
            mixed.append(shares.amax(1).min() < 1)
            torch.testing.assert_close(inputs.flatten(1).mean(1), shares @ torch.arange(3.0))
        return model(inputs).sum()

    mixed, config = [], config_of(shards, kind, tmp_path) | {"val_shards": None, key: 4}
    train_loop(config | {"batch_transform": by_label, "compute_loss": compute_loss})
    assert any(mixed)


def test_with_fields_the_preset_gives_dicts(shards, tmp_path):
    def compute_loss(model, batch):
        assert batch.keys() == {"audio", "lengths", "cls"}
        return nn.functional.cross_entropy(model(batch["audio"]), batch["cls"])

    config = config_of(shards, "audio", tmp_path)
    pairs = train_loop(config | {"transform_args": {"seconds": 1}})
    config |= {"compute_loss": compute_loss, "transform_args": {"seconds": 1, "fields": ["cls"]}}
    for name, transform in {"preset": None, "class": "ray_wds.media:Audio"}.items():
        dicts = train_loop(config | {"name": name, "transform": transform})
        assert dicts["val_loss"] == pytest.approx(pairs["val_loss"])


@pytest.mark.parametrize(
    "key", [{"image_size": 8}, {"image_field": "png"}, {"augment": "augmix"}, {"cutmix": 1}]
)
def test_keys_for_images_are_refused(shards, key, tmp_path):
    with pytest.raises(ConfigError, match=next(iter(key))):
        train_loop(config_of(shards, "audio", tmp_path) | key)


@pytest.mark.slow
def test_torchvisions_video_models_have_names(shards, tmp_path):
    config = config_of(shards, "video", tmp_path) | {"model": "r3d_18", "image_size": 24}
    train_loop(config | {"transform_args": {"frames": 2}, "max_steps": 1, "val_steps": 1})
    assert load(tmp_path / "run")["model"]["fc.weight"].shape == (3, 512)


def test_inspect_shows_hours_rates_and_sizes(shards, run):
    shown = " ".join(run("inspect", shards["audio"], "--verify").split())
    assert "mp3: 0.001 hours, in files of 1.3 to 2.5 s" in shown
    assert "1 channel 24,000 Hz 2" in shown and "Every sample decodes" in shown
    shown = " ".join(
        run("inspect", shards["video"], "--preset", "video", "--preview", "a.png").split()
    )
    assert "mp4: 0.001 hours, in files of 0.4 to 2.0 s" in shown and "80 x 64 25 fps 3" in shown
    assert "Drew 10 samples" in shown and Image.open("a.png").width > 1000


def test_inspect_names_bad_files(run):
    flac = sound_file(voice(2, 8_000), 8_000, "flac")
    files = [{"flac": flac}, {"flac": flac[: len(flac) // 2]}, {"flac": b""}]
    shards = write_shards("data", [3], files.__getitem__)
    shown = run("inspect", shards, status=1)
    assert "bad: 2.flac" in shown and "1.flac" not in shown
    assert "bad: 1.flac" in run("inspect", shards, "--verify", status=1)
    assert "has no video" in run("inspect", shards, "--verify", "--preset", "video", status=1)


@pytest.mark.parametrize(("kind", "argument"), [("audio", "seconds=0.5"), ("video", "frames=2")])
def test_bench_times_them(shards, run, kind, argument):
    words = "bench", shards[kind], "--seconds", 0.01, "--loader-workers", 0, "--batch-size", 2
    assert "transform and collate" in run(*words, "--preset", kind, "--transform-args", argument)
    assert "nothing" in run(*words, "--preset", kind, "--transform-args", "nothing=1", status=1)
    assert 'set preset to "audio" or "video"' in run(*words, status=1)


def test_without_the_extras_only_these_files_need_them(shards):
    code = (
        "import sys; sys.modules['av'] = None\n"
        "import ray_wds.media, ray_wds.training.transforms, ray_wds.cli.main as cli\n"
        f"assert cli.main(['inspect', {shards['audio']!r}]) == 0\n"
        "try: ray_wds.media.Video()\n"
        "except ray_wds.ConfigError as error: print(error)"
    )
    shown = " ".join(python("-c", code).stdout.split())
    assert "pip install 'ray_wds[audio]'" in shown and "pip install 'ray_wds[video]'" in shown
