"""Masks, boxes and paired images follow the image's crop and flip."""

import io
import json

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from ray_wds import ConfigError, DataSource, Loader, SampleError
from ray_wds.vision import Images
from tests.support.shard_cases import encode
from tests.support.shards import write_shards

FOLLOWERS = {"masks": ["mask.png"], "boxes": ["json.boxes"], "paired": ["target.png"]}
AS_BYTES = {"mean": 0, "std": 1 / 255}
BOXES = [[12, 8, 44, 30], [0, 0, 2.5, 2]]
MASK = np.zeros((40, 60), np.uint8)
MASK[8:30, 12:44] = 7


def png(array, mode=None):
    image = Image.fromarray(array)
    if mode == "P":
        image.putpalette(bytes(range(256))[::-1] * 3)
    return encode(image.convert(mode) if mode else image, "PNG")


def scene(number):
    """A white box on black, which is class 7 in the mask, and red in the paired image."""
    white = np.dstack([MASK // 7 * 255] * 3)
    return {
        "jpg": encode(Image.fromarray(white), quality=100),
        "mask.png": png(MASK, "P"),
        "target.png": png(white * np.uint8([1, 0, 0])),
        "json": json.dumps({"boxes": BOXES if number else []}).encode(),
    }


def scenes(folder, **third):
    """Eight samples, of which number 3 may differ."""
    changes = {name.replace("_", "."): value for name, value in third.items()}

    def make(number):
        fields = scene(number) | (changes if number == 3 else {})
        return {name: value for name, value in fields.items() if value is not None}

    return DataSource(write_shards(folder, [8], make))


def batch_of(source, transform, **options):
    (batch,) = Loader(source, 8, transform=transform, **options)
    return batch


@pytest.mark.parametrize("shape", [None, (24, 48)])
@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("preset", ["imagenet", "clip", "cifar", "plain"])
def test_all_of_them_stay_on_the_image(tmp_path, either_route, preset, train, shape):
    source = scenes(tmp_path).batch_by_shape([shape]) if shape else scenes(tmp_path)
    size = 90 if preset in ("imagenet", "clip") and not shape else None
    alone = Images(preset, train, size=size, flip=True, **AS_BYTES)
    transform = alone.with_options(**FOLLOWERS)
    batch = batch_of(source, transform)
    assert torch.equal(batch["image"], batch_of(source, alone)["image"])
    assert batch["mask.png"].dtype == torch.int64 and batch["json.boxes"][0].shape == (0, 4)
    assert (batch["target.png"][:, 0] - batch["image"][:, 0]).abs().mean() < 0.5
    assert not batch["target.png"][:, 1:].any()
    for image, mask, boxes in list(
        zip(*(batch[n] for n in ("image", "mask.png", "json.boxes")), strict=True)
    )[1:]:
        assert (mask[image[0] > 200] == 7).all() and (mask[image[0] < 55] == 0).all()
        rows, columns = torch.where(mask)
        edges = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert boxes.shape == (2, 4) and (boxes[0] - torch.tensor(edges)).abs().max() <= 0.501
    for options in {"num_workers": 1}, {"decoded_cache": "9MB"}, {"decoded_cache": "9MB"}:
        torch.testing.assert_close(batch_of(source, transform, **options), batch, rtol=0, atol=0)


def test_they_equal_torchvisions_for_the_crop_that_is_reported(tmp_path):
    views = [{"size": (21, 33)}, {"size": 100, "n": 2}]
    transform = Images(train=True, views=views, fields=["__crop__"], **FOLLOWERS)
    batch = batch_of(scenes(tmp_path), transform)
    boxes = tv_tensors.BoundingBoxes(
        BOXES, format="XYXY", canvas_size=(40, 60), dtype=torch.float32
    )
    for view, size in enumerate([(21, 33), (100, 100), (100, 100)]):
        for row in range(1, 8):
            *box, flipped, height, width = batch["__crop__"][view][row].tolist()
            turn = F.horizontal_flip if flipped else lambda value: value
            expected = turn(F.resized_crop(boxes, *box, size)).as_subclass(torch.Tensor)
            torch.testing.assert_close(batch["json.boxes"][view][row], expected, rtol=0, atol=1e-3)
            mask = F.resized_crop(Image.fromarray(MASK), *box, size, v2.InterpolationMode.NEAREST)
            differs = batch["mask.png"][view][row].numpy() != np.array(turn(mask))
            assert differs.sum() <= max(size) and (height, width) == (40, 60)  # a tie, in one line
    single = transform(scenes(tmp_path / "b")[1])
    assert [mask.shape for mask in single["mask.png"]] == [(21, 33), (100, 100), (100, 100)]
    assert (single["json.boxes"][0].shape, single["__crop__"][2].shape) == ((2, 4), (7,))


def test_evaluation_reports_the_part_that_it_keeps(tmp_path):
    batch = batch_of(scenes(tmp_path), Images(size=10, crop_share=0.5, fields=["__crop__"]))
    assert batch["__crop__"].tolist() == [[10, 20, 20, 20, 0, 40, 60]] * 8


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("field", "data", "expected"),
    [
        *(("png", png(MASK, mode), MASK) for mode in ("L", "P", "LA", "RGB", "RGBA")),
        ("png", png(MASK > 0), MASK > 0),
        ("png", png(MASK.astype(np.uint16) * 9000), MASK.astype(int) * 9000),
        ("tif", encode(Image.fromarray(MASK / np.float32(3)), "TIFF"), MASK / np.float32(3)),
        ("npy", npy(MASK.astype(np.int8) - 1), MASK.astype(int) - 1),
        ("npy", npy(MASK[None]), MASK),
    ],
    ids=range(10),
)
def test_a_mask_keeps_its_stored_values(tmp_path, field, data, expected):
    shards = write_shards(tmp_path, [2], lambda _: {"webp": png(MASK), field: data})
    for _ in range(2):
        masks = batch_of(shards, Images("plain", masks=field), decoded_cache="1MB")[field]
        assert masks.dtype == (torch.float32 if field == "tif" else torch.int64)
        assert np.array_equal(masks[1], expected)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"mask_png": png(MASK.T)}, r"3\.mask\.png .*40 x 60 pixels, and its image 60 x 40"),
        ({"target_png": png(MASK[:20])}, r"3\.target\.png .*60 x 20 pixels"),
        ({"mask_png": png(np.dstack([MASK, MASK, 0 * MASK]))}, "one number for each pixel"),
        ({"mask_png": png(MASK)[:50]}, r"3\.mask\.png"),
        ({"mask_png": None}, "sample 3 .* has no field mask.png"),
        ({"target_png": None}, "sample 3 .* has no field target.png"),
        ({"json": b"{}"}, "no key 'boxes'"),
        *(
            ({"json": b'{"boxes": %b}' % boxes}, r"sample 3 .*\[left, top, right, bottom\]")
            for boxes in (
                b"[[30, 20, 5, 5]]",
                b"[[1, 2, 3]]",
                b'[{"x": 1}]',
                b"null",
                b"[[0.1, 0.2, 0.6, 1]]",
            )
        ),
    ],
    ids=range(12),
)
def test_what_cannot_follow_is_a_bad_sample(tmp_path, change, words):
    transform = Images(train=True, size=8, fields=["__key__", "__crop__"], **FOLLOWERS)
    good, bad = scenes(tmp_path / "a"), scenes(tmp_path / "b", **change)
    with pytest.raises(SampleError, match=words):
        batch_of(bad, transform)
    batch, rows = batch_of(bad, transform, on_error="skip"), [0, 1, 2, 4, 5, 6, 7]
    assert batch.pop("__key__") == list(map(str, rows))
    for name, values in batch.items():
        expected = batch_of(good, transform)[name]
        torch.testing.assert_close(list(values), [expected[row] for row in rows])


def test_a_sample_that_augment_fails_on_takes_its_followers_with_it(tmp_path):
    source = scenes(tmp_path, jpg=png(0 * MASK))
    transform = Images(
        "plain", True, augment=lambda image: image * (255 // int(image.max()) > 0), **FOLLOWERS
    )
    batch = batch_of(source, transform, on_error="skip")
    assert {name: len(values) for name, values in batch.items()} == dict.fromkeys(batch, 7)


def test_a_second_image_in_fields_is_refused_under_a_random_crop(tmp_path):
    words = r"would not follow the random crop. Name it in masks=\['mask.png'\] or paired="
    with pytest.raises(ConfigError, match=words):
        Images(train=True, fields={"mask.png": np.array})
    evaluation, source = Images(fields=["mask.png"]), scenes(tmp_path, png=png(MASK))
    assert batch_of(source, evaluation)["mask.png"][0].size == (60, 40)
    with pytest.raises(ConfigError, match=words):
        batch_of(source, evaluation.with_options(train=True), on_error="skip")
    with pytest.raises(ConfigError, match="names the image png"):
        Images("cifar", True, fields=["png"])(source[3])
    assert Images(train=True, fields={"jpg": np.shape})(source[3])["jpg"] == (40, 60, 3)


@pytest.mark.parametrize(
    "moving",
    [
        v2.RandAugment(),
        v1.RandomVerticalFlip(),
        v1.functional.hflip,
        [v2.RandomApply([v2.Compose([v2.RandomRotation(9)])])],
    ],
)
def test_an_augment_that_moves_pixels_is_refused(moving):
    with pytest.raises(ConfigError, match="which moves pixels"):
        Images(train=True, boxes=["json"], augment=moving)
    Images(train=True, fields=["__crop__"], augment=moving)


def test_augment_changes_the_image_alone(tmp_path):
    source, plain = scenes(tmp_path), Images(train=True, size=8, **FOLLOWERS, **AS_BYTES)
    before, after = (
        batch_of(source, plain.with_options(augment=a)) for a in (None, v2.RandomInvert(1))
    )
    torch.testing.assert_close(after, before | {"image": 255 - before["image"]})


def test_a_name_serves_once():
    with pytest.raises(ConfigError, match="'json' would be in the batch twice"):
        Images(fields=["json"], boxes=["json"])
    with pytest.raises(ConfigError, match="masks must be a list"):
        Images(masks={"mask.png": None})
