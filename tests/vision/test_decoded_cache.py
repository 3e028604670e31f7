"""The decoded cache spares decoding, and never changes a batch."""

import os
import random
import time

import pytest
import torch
from PIL import Image

from ray_wds import ConfigError, DataSource, Loader
from ray_wds.vision import ImageClassification, cropper
from ray_wds.vision.encoded_image import EncodedImage
from tests.support.jpegs import SAMPLINGS, jpeg_of, picture
from tests.support.processes import Ranks, on_ranks, wait_until
from tests.support.shard_cases import encode
from tests.support.shards import write_shards

COUNTS = [25, 15]


def of_every_kind(number, seed=0):
    pixels, kind = picture(48, 64, number + seed), number % 8
    if kind < len(SAMPLINGS):
        data = jpeg_of(pixels, SAMPLINGS[kind])
    elif kind == len(SAMPLINGS):
        data = jpeg_of(pixels, "420", progressive=True)
    else:
        data = encode(Image.fromarray(pixels // 64), "PNG")
    return {"jpg": data, "cls": b"%d" % number}


@pytest.fixture
def source(tmp_path):
    return DataSource(write_shards(tmp_path / "data", COUNTS, of_every_kind), tmp_path / "cache")


@pytest.fixture
def decoded(monkeypatch):
    """List the images that this process decodes."""
    images = []

    def counting(data, white=None, found=None):
        images.extend([data] if found is None else [])
        return EncodedImage(data, white, found)

    monkeypatch.setattr(cropper, "EncodedImage", counting)
    return images


def epochs(source, count, preset="imagenet", train=True, size=32, **options):
    transform = ImageClassification(preset, train, size=size)
    loader = Loader(source, 8, shuffle=True, transform=transform, **options)
    return [batch for _ in range(count) for batch in loader]


def assert_same(batches, expected):
    torch.testing.assert_close(batches, expected, rtol=0, atol=0)


def records(tmp_path):
    return list(tmp_path.glob("cache/**/*.records"))


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize(("preset", "size"), [("imagenet", 32), ("cifar", 30), ("plain", None)])
def test_the_same_bytes_from_one_decoding(source, either_route, decoded, preset, size, train):
    expected = epochs(source, 4, preset, train, size)
    decoded.clear()
    for _ in "first trial", "second trial":
        assert_same(epochs(source, 4, preset, train, size, decoded_cache="10MB"), expected)
        assert len(decoded) == 40


def test_other_sizes_and_presets_do_not_meet(source):
    for options in ("imagenet", False, 16), ("imagenet", False, 24), ("plain", False, 24):
        assert_same(epochs(source, 3, *options, decoded_cache="10MB"), epochs(source, 3, *options))


def test_small_images_of_turned_shapes_keep_them(tmp_path):
    def make(number):  # the records have one length
        return {"jpg": jpeg_of(picture(*(8, 16)[:: 1 if number < 4 else -1]), "444"), "cls": b"0"}

    source = DataSource(write_shards(tmp_path, [8], make), tmp_path / "cache")
    loader = Loader(source, 4, transform=ImageClassification("plain"), decoded_cache="1MB")
    for _ in range(3):
        assert [images.shape[2:] for images, _ in loader] == [(8, 16), (16, 8)]


def test_ranks_and_workers_fill_it_for_each_other(source, decoded):
    def read():
        transform = ImageClassification(train=True)
        return len(list(Loader(source, 4, transform=transform, num_workers=2, decoded_cache="9MB")))

    on_ranks(2, read)
    batches = epochs(source, 1, decoded_cache="9MB")
    assert decoded == []
    assert_same(batches, epochs(source, 1))


def test_a_cache_for_half_keeps_its_bound_and_spares_half(source, decoded, tmp_path):
    limit = 20 * (3 * 48 * 64 + 64) + 9000  # with the headers and the table
    expected = epochs(source, 3, "plain", size=None)
    decoded.clear()
    assert_same(epochs(source, 3, "plain", size=None, decoded_cache=limit), expected)
    assert len(decoded) == 40 + 20 + 20
    assert sum(path.stat().st_size for path in records(tmp_path)) <= limit


def test_an_idle_recipe_gives_up_its_room(source, decoded, tmp_path):
    on_ranks(1, lambda: len(epochs(source, 1, "plain", size=50, decoded_cache=400_000)))
    epochs(source, 3, "plain", size=52, decoded_cache=400_000)
    assert len(decoded) == 40
    assert len(records(tmp_path)) == 1


def test_a_changed_shard_gets_its_own_pixels(source, tmp_path):
    before = epochs(source, 1, decoded_cache="10MB")
    write_shards(tmp_path / "data", COUNTS, lambda n: of_every_kind(n, 800 * (n == 30)))
    changed = DataSource(tmp_path / "data", tmp_path / "cache")
    after = epochs(changed, 1, decoded_cache="10MB")
    assert_same(after, epochs(changed, 1))
    assert sum(not torch.equal(a[0], b[0]) for a, b in zip(before, after, strict=True)) == 1


def test_a_bad_image_is_skipped_in_every_epoch(tmp_path):
    def make(number):
        sample = of_every_kind(number)
        return sample | {"jpg": sample["jpg"][:900]} if number == 9 else sample

    source = DataSource(write_shards(tmp_path, COUNTS, make), tmp_path / "cache")
    for options in ("imagenet", True), ("cifar", True):
        expected = epochs(source, 3, *options, on_error="skip")
        assert sum(len(labels) for _, labels in expected) == 3 * 39
        assert_same(epochs(source, 3, *options, on_error="skip", decoded_cache="9MB"), expected)


@pytest.mark.parametrize("damage", ["zeros", "cut", "table"])
def test_damage_is_decoded_again(source, tmp_path, damage):
    on_ranks(1, lambda: len(epochs(source, 1, decoded_cache="10MB")))
    (path,) = records(tmp_path)
    with open(path, "r+b") as file:
        if damage == "cut":
            file.truncate(100_000)
        else:
            file.seek(520 if damage == "table" else 60_000)
            file.write(random.Random(0).randbytes(3000) if damage == "table" else bytes(50_000))
    assert_same(epochs(source, 2, decoded_cache="10MB"), epochs(source, 2))


def test_a_kill_between_a_slot_and_its_record(source, decoded, tmp_path):
    def fill():
        pwrite = os.pwrite

        def stalling(fd, data, position):
            if position > 100_000:
                (tmp_path / "stalled").touch()
                time.sleep(600)
            return pwrite(fd, data, position)

        os.pwrite = stalling
        epochs(source, 1, decoded_cache="10MB")

    filler = Ranks(1, fill)
    wait_until((tmp_path / "stalled").exists)
    filler.kill()
    expected = epochs(source, 3)
    decoded.clear()
    assert_same(epochs(source, 3, decoded_cache="10MB"), expected)
    assert 0 < len(decoded) == len(set(decoded)) < 40


def test_a_transform_that_cannot_use_it_is_refused(source):
    with pytest.raises(ConfigError, match="decoded_cache needs a transform"):
        Loader(source, 8, transform=len, decoded_cache="1GB")
