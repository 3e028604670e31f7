"""Crop settings, the clip preset, several views, and the decoder for a user's own transform."""

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from torchvision import transforms as T
from torchvision.transforms import functional as F

from ray_wds import ConfigError, DataSource, Loader, SampleError, Stages, decode
from ray_wds.vision import ImageClassification, Images, decode_rgb
from ray_wds.vision.encoded_image import EncodedImage
from tests.support.jpegs import SAMPLINGS, jpeg_of
from tests.support.shard_cases import encode
from tests.support.shards import open_image, write_shards

PHOTO = load_sample_image("china.jpg")
AS_BYTES = {"mean": 0, "std": 1 / 255, "fields": ["__crop__"]}
VIEWS = [
    {"size": 48, "scale": (0.32, 1), "n": 2},
    {"size": (16, 24), "scale": (0.05, 0.32), "n": 3},
]


def photograph(number):
    pixels = PHOTO[10 * number :, 30 * number :][:250, : 330 - 20 * number]
    if number == 7:
        return encode(Image.fromarray(pixels), "PNG")
    return jpeg_of(pixels, SAMPLINGS[number % len(SAMPLINGS)], progressive=number == 6)


FILES = [photograph(number) for number in range(8)]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photographs")
    return write_shards(folder, [8], lambda number: {"jpg": FILES[number], "cls": b"1"})


def batch_of(shards, transform, **options):
    (batch,) = Loader(shards, 8, transform=transform, **options)
    return batch


def assert_cropped_as_pillow_would(images, numbers, interpolation):
    for data, image, (*box, flipped, height, width) in zip(
        FILES, images, numbers.tolist(), strict=True
    ):
        whole, mode = open_image(data), T.InterpolationMode(interpolation)
        expected = F.pil_to_tensor(F.resized_crop(whole, *box, list(image.shape[1:]), mode))
        assert whole.size == (width, height)
        assert (image - (expected.flip(2) if flipped else expected)).abs().mean() < 0.5


@pytest.mark.parametrize("size", [64, (300, 200)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
def test_each_interpolation_is_pillows(shards, either_route, interpolation, size):
    batch = batch_of(shards, Images(train=True, size=size, interpolation=interpolation, **AS_BYTES))
    assert_cropped_as_pillow_would(batch["image"], batch["__crop__"], interpolation)


def numbers_of(shards, transform):
    return torch.cat([batch_of(shards, transform, seed=n)["__crop__"] for n in range(20)]).T


def test_scale_ratio_and_flip_bound_the_draws(shards):
    transform = Images(train=True, size=8, scale=(0.1, 0.3), ratio=(1.5, 2), **AS_BYTES)
    _, _, rows, columns, flipped, height, width = numbers_of(shards, transform)
    assert torch.tensor((rows * columns / height / width).aminmax()) == pytest.approx(
        (0.1, 0.3), abs=0.02
    )
    assert torch.tensor((columns / rows).aminmax()) == pytest.approx((1.5, 2), abs=0.03)
    assert 50 < flipped.sum() < 110
    assert not numbers_of(shards, transform.with_options(flip=False))[4].any()


@pytest.mark.parametrize("preset", ["cifar", "plain"])
def test_any_preset_flips_or_not(shards, preset):
    transform = Images(preset, True, size=16, flip=False)
    still = batch_of(shards, transform)["image"]
    flipping = batch_of(shards, transform.with_options(flip=True))["image"]
    is_same = (still == flipping).flatten(1).all(1)
    assert 0 < is_same.sum() < 8 and torch.equal(flipping[~is_same], still[~is_same].flip(3))


def test_the_clip_preset_is_open_clips(shards, either_route):
    batch = batch_of(shards, Images("clip", train=True, **AS_BYTES))
    assert_cropped_as_pillow_would(batch["image"], batch["__crop__"], "bicubic")
    _, _, rows, columns, flipped, height, width = batch["__crop__"].T
    assert (rows * columns / height / width).min() > 0.89 and not flipped.any()
    normalise = T.Normalize(
        (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
    )
    steps = T.Resize(224, T.InterpolationMode.BICUBIC), T.CenterCrop(224), T.ToTensor(), normalise
    expected = torch.stack([T.Compose(steps)(open_image(data)) for data in FILES])
    assert (batch_of(shards, ImageClassification("clip"))[0] - expected).abs().mean() < 0.005


def test_crop_share_sets_evaluations_zoom_also_in_a_shared_cache(shards, either_route):
    for share, interpolation in (0.5, "bilinear"), (0.8, "bilinear"), (0.8, "lanczos"):
        transform = Images(
            size=40, crop_share=share, interpolation=interpolation, mean=0, std=1 / 255
        )
        steps = T.Resize(round(40 / share), T.InterpolationMode(interpolation)), T.CenterCrop(40)
        expected = torch.stack([F.pil_to_tensor(T.Compose(steps)(open_image(d))) for d in FILES])
        images = batch_of(shards, transform, decoded_cache="10MB")["image"]
        assert (images - expected).abs().mean() < 0.5


def test_only_a_crop_share_that_is_given_narrows_a_buckets_crop(shards):
    source, sides = DataSource(shards).batch_by_shape([(20, 20)]), []
    for share in None, 0.875, 0.5:
        batch = batch_of(source, Images(crop_share=share, **AS_BYTES))
        sides.append(batch["__crop__"][0, 2])
        alone = Images(crop_share=share, mean=0, std=1 / 255)
        assert torch.equal(batch_of(source, alone, decoded_cache="1MB")["image"], batch["image"])
    assert sides == [250, 219, 125]


def test_views_are_crops_of_their_own(shards, either_route):
    transform = Images(train=True, views=VIEWS, interpolation="bicubic", **AS_BYTES)
    batch = batch_of(shards, transform)
    assert [view.shape for view in batch["image"]] == [(8, 3, 48, 48)] * 2 + [(8, 3, 16, 24)] * 3
    for number, (images, numbers) in enumerate(zip(*batch.values(), strict=True)):
        assert_cropped_as_pillow_would(images, numbers, "bicubic")
        shares = numbers[:, 2:4].prod(1) / numbers[:, 5:].prod(1)
        assert shares.min() > 0.31 if number < 2 else shares.max() < 0.33
    assert len(torch.cat(batch["__crop__"]).unique(dim=0)) == 40
    for options in {"num_workers": 1}, {"decoded_cache": "9MB"}, {"decoded_cache": "9MB"}:
        torch.testing.assert_close(batch_of(shards, transform, **options), batch, rtol=0, atol=0)


def test_views_come_from_one_decoding(shards, use_route, monkeypatch):
    use_route(False)
    decoded, by_library = [], EncodedImage._by_library
    monkeypatch.setattr(
        EncodedImage, "_by_library", lambda *a, **k: decoded.append(1) or by_library(*a, **k)
    )
    batch_of(shards, Images(train=True, views=VIEWS))
    assert len(decoded) == 8


def test_a_view_has_the_shared_settings_unless_it_has_its_own(shards):
    views = [{}, {"augment": torch.zeros_like, "size": 4}, {"augment": None}]
    transform = ImageClassification(
        train=True, size=8, views=views, augment=torch.ones_like, mean=0, std=1 / 255
    )
    (first, second, third), labels = batch_of(shards, transform)
    assert (first.round() == 1).all() and not second.any() and third.max() > 100
    assert (first.shape, second.shape, labels.shape) == ((8, 3, 8, 8), (8, 3, 4, 4), (8,))
    evaluation = transform.with_options(train=False)
    centre = batch_of(shards, evaluation.with_options(views=None))[0]
    assert torch.equal(batch_of(shards, evaluation)[0][2], centre)
    assert torch.equal(evaluation(DataSource(shards)[3])[0][0], centre[3])


def test_batches_that_are_held_keep_their_memory(shards):
    loader = Loader(shards, 2, transform=Images(train=True, views=[{"size": 420, "n": 3}]))
    copies = [[view.clone() for view in batch["image"]] for batch in loader]
    loader.set_epoch(0)
    torch.testing.assert_close([batch["image"] for batch in loader], copies, rtol=0, atol=0)


@pytest.mark.parametrize("cache", [None, "10MB"])
def test_a_buckets_crop_takes_the_settings_around_its_shape(shards, either_route, cache):
    source = DataSource(shards).batch_by_shape([(32, 48)])
    settings = {"scale": (0.3, 0.5), "ratio": (1, 1), "interpolation": "lanczos"}
    transform = Images(train=True, views=[{}, {"size": 20}], **settings, **AS_BYTES)
    batch = batch_of(source, transform, decoded_cache=cache)
    for images, numbers, size in zip(*batch.values(), [(32, 48), (20, 20)], strict=True):
        assert images.shape[2:] == size
        assert (numbers[:, 3] / numbers[:, 2]).tolist() == pytest.approx(
            [size[1] / size[0]] * 8, abs=0.02
        )
        assert_cropped_as_pillow_would(images, numbers, "lanczos")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"scale": 0.5}, "scale must be two numbers"),
        ({"scale": (0, 1)}, "scale must be a number above 0 and at most 1"),
        ({"ratio": (2, 1)}, "its least first"),
        ({"crop_share": 87.5}, "crop_share must be"),
        ({"flip": 0.5}, "flip must be True or False"),
        ({"interpolation": "cubic"}, "bicubic"),
        ({"preset": "cifar", "scale": (0.5, 1)}, 'scale is for the presets "imagenet" and "clip"'),
        ({"views": {"size": 8}}, "views must be a list of dicts"),
        ({"views": []}, "views must be a list of dicts"),
        ({"views": [{"sise": 8}]}, "size"),
        ({"views": [{"n": 0}]}, "n must be"),
    ],
)
def test_a_bad_setting_is_refused_at_once(options, words):
    for kind in Images, ImageClassification:
        with pytest.raises(ConfigError, match=words):
            kind(train=True, **options)


def test_decode_rgb_gives_pillows_pixels_to_keep(either_route):
    for data in (*FILES, encode(Image.fromarray(PHOTO).convert("LA"), "PNG")):
        pixels = decode_rgb(data)
        assert np.array_equal(pixels, decode({"jpg": data})["jpg"])
        assert pixels.flags.writeable and pixels.flags.c_contiguous
    deep = encode(Image.fromarray(np.full((2, 2), 2000, np.uint16)), "PNG")
    assert (decode_rgb(deep, white=4000) == 128).all()
    with pytest.raises(ValueError, match="truncated"):
        decode_rgb(FILES[0][:2000])


def test_a_transform_of_ones_own_decodes_once(shards, tmp_path):
    decoded = []

    class Corners(Stages):
        def cache_key(self):
            return "corners"

        def prepare_sample(self, sample, seed):
            decoding = lambda data: decoded.append(1) or decode_rgb(data)  # noqa: E731
            return self.decoded_cache.get_or_decode(sample["jpg"], decoding)[:4, :4]

    for _ in range(2):
        corners = batch_of(shards, Corners(), decoded_cache="10MB")
        assert np.array_equal(corners, [np.array(open_image(data))[:4, :4] for data in FILES])
    assert len(decoded) == 8
    with pytest.raises(SampleError, match=r"sample 0 .*not an image"):
        batch_of(write_shards(tmp_path, [1], lambda _: {"jpg": b"?"}), Corners())
