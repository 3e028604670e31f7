"""The keys that decide what the model is given of each sample, in training and in validation."""

import io
import os
import time
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import cross_entropy
from torch.utils.data import default_collate
from torchvision.transforms import v2

from ray_wds import ConfigError, Loader, SampleError
from ray_wds.vision import ImageClassification, Images
from ray_wds.vision.encoded_image import EncodedImage
from tests.support.shards import flat, write_shards
from tests.training.keys.toy import EPOCH, by_hand, collated, in_batches, numbered, pair, unreadable


def plus_100(sample):
    number, label = numbered(sample)
    return number + 100, label


@pytest.mark.keys("val_shards")
def test_val_shards_are_scored_once_each_by_the_final_weights(train, val_shards):
    run = train(val_shards=val_shards)
    inputs, targets = collated(range(10))
    output = by_hand()(inputs)
    assert flat(run.val_batches) == list(range(10))
    assert run.metrics["val_samples"] == 10
    assert run.metrics["val_loss"] == pytest.approx(cross_entropy(output, targets).item())
    assert run.metrics["val_acc"] == pytest.approx((output.argmax(1) == targets).sum().item() / 10)


@pytest.mark.keys("transform")
def test_validation_falls_back_on_transform(train, val_shards):
    run = train(transform=plus_100, val_shards=val_shards)
    assert flat(run.batches) == list(range(100, 124))
    assert flat(run.val_batches) == list(range(100, 110))


@pytest.mark.keys("val_transform")
@pytest.mark.parametrize("val_transform", [plus_100, f"{__name__}:plus_100"])
def test_val_transform_is_for_validation_alone(train, val_shards, val_transform):
    run = train(val_transform=val_transform, val_shards=val_shards)
    assert run.batches == EPOCH
    assert flat(run.val_batches) == list(range(100, 110))


def backwards(pairs):
    return default_collate(pairs[::-1])


@pytest.mark.keys("collate_fn")
@pytest.mark.parametrize("collate_fn", [backwards, f"{__name__}:backwards"])
def test_collate_fn_joins_training_and_validation_batches(train, val_shards, collate_fn):
    run = train(collate_fn=collate_fn, val_shards=val_shards)
    assert run.batches == [batch[::-1] for batch in EPOCH]
    assert run.val_batches == [[3, 2, 1, 0], [7, 6, 5, 4], [9, 8]]


@pytest.mark.keys("seed")
def test_the_seed_decides_what_a_transform_draws(train, train_shards, val_shards):
    def noise(sample):
        return torch.rand(()), 0

    def loaded(shards):
        return [inputs.tolist() for inputs, _ in Loader(shards, 4, seed=7, transform=noise)]

    run = train(transform=noise, seed=7, val_shards=val_shards)
    assert (run.batches, run.val_batches) == (loaded(train_shards), loaded(val_shards))


@pytest.mark.keys("loader_workers")
@pytest.mark.parametrize("workers", [0, 1, 3])
def test_loader_workers_is_the_number_of_processes_that_transform(train, val_shards, workers):
    run = train(
        transform=lambda sample: pair(os.getpid()), loader_workers=workers, val_shards=val_shards
    )
    for batches in (run.batches, run.val_batches):
        processes = set(flat(batches))
        assert len(processes) == max(1, workers)
        assert (os.getpid() in processes) == (workers == 0)


def test_a_bad_sample_stops_the_run_by_default(train):
    with pytest.raises(SampleError, match="unreadable"):
        train(transform=unreadable(5))


@pytest.mark.keys("on_error")
def test_on_error_skip_leaves_bad_samples_out_of_training_and_validation(train, val_shards):
    run = train(transform=unreadable(5, 6, 20), on_error="skip", val_shards=val_shards)
    good = [[number for number in batch if number not in (5, 6, 20)] for batch in EPOCH]
    run.assert_weights_of(by_hand(good))
    assert flat(run.val_batches) == [0, 1, 2, 3, 4, 7, 8, 9]
    assert (run.metrics["skipped_samples"], run.metrics["val_samples"]) == (3, 8)


@pytest.mark.keys("max_skip_share")
@pytest.mark.parametrize("key", ["transform", "val_transform"])
def test_max_skip_share_is_the_most_that_may_be_skipped(train, val_shards, key):
    keys = {"val_transform": numbered, "val_shards": val_shards, "on_error": "skip"}
    keys["max_skip_share"] = 0.002  # two samples, as a share is judged over at least 1,000
    assert train(**keys | {key: unreadable(1, 5)}, name="two").metrics["step"] == 6
    with pytest.raises(SampleError, match=r"max_skip_share=0\.002"):
        train(**keys | {key: unreadable(1, 5, 9)}, name="three")


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


PHOTOS, SKETCHES = np.random.default_rng(0).integers(0, 256, (2, 8, 32, 32, 3), np.uint8)


def normalised(pixels):
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Config keys for eight samples, each with two images and two labels."""

    def make(number):
        images = {"png": png(PHOTOS[number]), "sketch.png": png(SKETCHES[number])}
        return images | {"cls": b"0", "json": b'{"label": %d}' % (number % 3)}

    shards = write_shards(tmp_path_factory.mktemp("pictures"), [8], make)
    return {"train_shards": shards, "val_shards": shards, "transform": None, "preset": "plain"}


def assert_given(run, training, validation):
    torch.testing.assert_close(torch.cat(run.model.trained_on), training)
    torch.testing.assert_close(torch.cat(run.model.validated_on), validation)


def images_of(shards, transform):
    return torch.cat([images for images, _ in Loader(shards, 4, transform=transform)])


@pytest.mark.keys("preset")
def test_the_plain_preset_only_normalises(train, pictures):
    assert_given(train(**pictures), normalised(PHOTOS), normalised(PHOTOS))


@pytest.mark.keys("preset")
def test_a_preset_augments_in_training_alone(train, pictures):
    augmented = images_of(pictures["train_shards"], ImageClassification("cifar", train=True))
    assert not torch.allclose(augmented, normalised(PHOTOS), atol=0.1)
    assert_given(train(**pictures | {"preset": "cifar"}), augmented, normalised(PHOTOS))


@pytest.mark.keys("image_size")
@pytest.mark.parametrize(("size", "shape"), [(12, (12, 12)), ((6, 10), (6, 10))])
def test_image_size_replaces_the_presets(train, pictures, size, shape):
    resized = images_of(pictures["train_shards"], ImageClassification("plain", size=size))
    assert resized.shape == (8, 3, *shape)
    assert_given(train(**pictures, image_size=size), resized, resized)


@pytest.mark.keys("image_field")
def test_image_field_chooses_the_image(train, pictures):
    run = train(**pictures, image_field="sketch.png")
    assert_given(run, normalised(SKETCHES), normalised(SKETCHES))


@pytest.mark.keys("label_field")
def test_label_field_chooses_the_label(train, pictures):
    labels = []

    def loss(output, target):
        labels.append(target.tolist())
        return cross_entropy(output, target)

    train(**pictures, label_field="json.label", loss=loss)
    assert labels == in_batches([0, 1, 2, 0, 1, 2, 0, 1], 4) * 2  # training, then validation


@pytest.mark.keys("collate_fn")
def test_collate_fn_joins_what_a_preset_makes(train, pictures):
    reordered = normalised(PHOTOS[[3, 2, 1, 0, 7, 6, 5, 4]])
    assert_given(train(**pictures, collate_fn=backwards), reordered, reordered)


@pytest.mark.keys("val_transform")
def test_val_transform_leaves_training_to_the_preset(train, pictures):
    run = train(**pictures, val_transform=numbered)
    assert_given(run, normalised(PHOTOS), torch.arange(8.0))


@pytest.mark.keys("stall_timeout_s")
@pytest.mark.timeout(60)
def test_a_stuck_sample_stops_the_run(train):
    def transform(sample):
        time.sleep(600 if sample["__key__"] == "9" else 0)
        return numbered(sample)

    with pytest.raises(TimeoutError, match="sample 9"):
        train(transform=transform, loader_workers=1, stall_timeout_s=0.5)


def inverted(image):
    return 255 - image


@pytest.mark.keys("augment")
@pytest.mark.parametrize(
    "augment", [inverted, f"{__name__}:inverted", [inverted, f"{__name__}:inverted", inverted]]
)
def test_augment_is_for_training_alone(train, pictures, augment):
    assert_given(train(**pictures, augment=augment), -normalised(PHOTOS), normalised(PHOTOS))


@pytest.mark.keys("augment")
def test_augment_takes_a_policys_name_and_refuses_what_it_cannot_reach(train, pictures):
    policy = ImageClassification("plain", train=True, augment=v2.RandAugment())
    augmented = images_of(pictures["train_shards"], policy)
    assert_given(train(**pictures, augment="randaugment"), augmented, normalised(PHOTOS))
    with pytest.raises(ConfigError, match="does not go with another transform"):
        train(augment="randaugment", name="own")


@pytest.mark.keys("preset", "transform_args")
def test_transform_args_set_the_presets_crop(train, pictures):
    crop = {"scale": [0.5, 0.6], "ratio": [1, 1], "flip": True, "interpolation": "lanczos"}
    preset = ImageClassification("clip", size=6, crop_share=0.5, **crop)
    keys = {"preset": "clip", "image_size": 6, "transform_args": crop | {"crop_share": 0.5}}
    expected = [images_of(pictures["train_shards"], preset.with_options(train=t)) for t in (1, 0)]
    assert_given(train(**pictures | keys), *expected)


@pytest.mark.keys("transform_args")
def test_views_and_followers_come_from_plain_values(train, pictures):
    batches = []

    def compute_loss(model, batch):
        batches.append(batch)
        return sum(weight.sum() for weight in model.parameters())

    views = [{"size": 4, "augment": [f"{__name__}:inverted"]}, {"size": 2, "n": 2}]
    arguments = {"views": views, "paired": ["sketch.png"], "mean": 0.5, "std": 0.5}
    keys = pictures | {"transform": "ray_wds.vision:Images", "compute_loss": compute_loss}
    train(**keys | {"preset": "clip"}, transform_args=arguments)
    plain = Images("clip", **arguments | {"views": [{"size": 4}, views[1]]})
    for batch, is_training in (batches[0], True), (batches[-2], False):
        transform = plain.with_options(train=is_training)
        expected = next(iter(Loader(pictures["train_shards"], 4, transform=transform)))
        expected["image"][0] *= -1 if is_training else 1
        torch.testing.assert_close(batch, expected)
    for wrong, words in [
        ({"train": False}, "augment needs a transform that was made with train="),
        ({"preset": "cifar"}, "preset is 'plain', but the transform's is 'cifar'"),
        ({"augment": inverted}, "augment is 'randaugment', but the transform's is"),
    ]:
        with pytest.raises(ConfigError, match=words):
            train(**keys, transform_args=arguments | wrong, augment="randaugment", name="other")


@pytest.mark.keys("decoded_cache")
def test_decoded_cache_spares_a_later_run_its_decoding(train, pictures, tmp_path):
    keys = pictures | {"decoded_cache": "1MB", "cache_dir": tmp_path / "cache"}
    train(**keys)
    with mock.patch("ray_wds.vision.cropper.EncodedImage", wraps=EncodedImage) as decode:
        assert_given(train(**keys, name="second"), normalised(PHOTOS), normalised(PHOTOS))
    assert decode.call_count == 4  # the example batch that a run begins with
    with pytest.raises(ConfigError, match="decoded_cache needs a transform"):
        train(decoded_cache="1MB", name="own")
