"""`Images` gives the classifier's pixels with any other fields, and runs the user's code seeded."""

import json
import pickle
import random
import re

import pytest
import torch
from torchvision.transforms import v2

from ray_wds import ConfigError, DataSource, Loader, SampleError
from ray_wds.vision import ImageClassification, Images
from tests.support.jpegs import jpeg_of, picture
from tests.support.shards import write_shards


def captioned(number):
    facts = {"width": number, "tags": ["a"] * number}
    fields = {"txt": b"caption %d" % number, "json": json.dumps(facts).encode(), "cls": b"1"}
    return fields | {"jpg": jpeg_of(picture(40, 50 + number, number), "420")}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("captioned"), [5, 3], captioned)


def whole(shards, transform, **options):
    return next(iter(Loader(shards, 8, transform=transform, **options)))


def tokenize(text):
    return [ord(character) for character in text]


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("preset", ["imagenet", "clip", "cifar", "plain"])
def test_the_pixels_are_the_classifiers(shards, either_route, preset, train):
    batch = whole(shards, Images(preset, train, size=24))
    assert list(batch) == ["image"]
    images, _ = whole(shards, ImageClassification(preset, train, size=24))
    assert torch.equal(batch["image"], images)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_fields_are_decoded_converted_and_joined(shards, num_workers):
    fields = {"txt": tokenize, "__key__": None, "json.width": None, "json.tags": None}
    batch = whole(shards, Images(size=8, fields=fields), num_workers=num_workers)
    assert batch["txt"].tolist() == [tokenize(f"caption {number}") for number in range(8)]
    assert batch["__key__"] == list("01234567")
    assert torch.equal(batch["json.width"], torch.arange(8))
    assert batch["json.tags"] == [["a"] * number for number in range(8)]


def test_a_tokenizers_dict_of_lists_gives_rows(shards):
    batch = whole(shards, Images(size=8, fields={"txt": lambda text: {"ids": tokenize(text)}}))
    assert batch["txt"]["ids"].tolist() == [tokenize(f"caption {number}") for number in range(8)]


def test_one_sample_and_a_collate_function(shards):
    transform = pickle.loads(pickle.dumps(Images(size=8, fields=["txt"])))
    alone, batch = transform(DataSource(shards)[2]), whole(shards, transform)
    assert alone["txt"] == batch["txt"][2] == "caption 2"
    assert torch.equal(alone["image"], batch["image"][2])
    assert torch.equal(whole(shards, transform, collate_fn=list)[2]["image"], alone["image"])


def test_augment_gets_each_crop_as_bytes_and_only_in_training(shards):
    def inverted(image):
        assert (image.dtype, image.shape) == (torch.uint8, (3, 8, 8))
        return 255 - image

    for train, sign in (True, -1), (False, 1):
        plain = Images(train=train, size=8, mean=0.5, std=0.5)
        changed = whole(shards, plain.with_options(augment=inverted))["image"]
        torch.testing.assert_close(changed, sign * whole(shards, plain)["image"])


def test_a_samples_draws_depend_on_its_place_alone(shards):
    fields = {"txt": lambda text: random.random()}
    transform = Images(train=True, size=16, augment=v2.RandAugment(magnitude=20), fields=fields)
    before = torch.get_rng_state()
    expected = whole(shards, transform)
    assert torch.equal(before, torch.get_rng_state())
    assert len(set(expected["txt"].tolist())) == 8
    assert not torch.equal(whole(shards, transform, seed=1)["txt"], expected["txt"])
    parts = list(Loader(shards, 2, transform=transform, num_workers=2))
    for name in expected:
        assert torch.equal(torch.cat([part[name] for part in parts]), expected[name])


def test_a_failing_function_names_its_sample_or_skips_it(shards):
    transform = Images(size=8, fields={"json.width": lambda n: 6 // (n - 3), "__key__": None})
    with pytest.raises(SampleError, match=r"sample 3 .*ZeroDivisionError"):
        whole(shards, transform)
    batch, all_ = whole(shards, transform, on_error="skip"), whole(shards, Images(size=8))
    assert batch["__key__"] == list("0124567")
    assert torch.equal(batch["image"], all_["image"][[0, 1, 2, 4, 5, 6, 7]])


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"fields": ["caption"]}, SampleError, "has no field caption. Check that the"),
        ({"fields": ["json.height"]}, SampleError, "no key 'height'"),
        ({"fields": {"image": None}}, ConfigError, "other than the image"),
        ({"fields": {"txt": "tokenize"}}, ConfigError, "a function or None"),
        ({"fields": {"json.width": torch.ones}}, ConfigError, "json.width cannot be joined"),
        ({"augment": v2.RandAugment}, ConfigError, "a callable such as"),
        ({"augment": torch.Tensor.float}, ConfigError, "must return what it gets"),
        ({"augment": v2.CenterCrop(4)}, ConfigError, "must return what it gets"),
    ],
)
def test_what_is_wrong_is_named(shards, options, error, words):
    with pytest.raises(error, match=words):
        whole(shards, Images(train=True, size=8, **options))


def test_a_pickle_names_only_what_is_public():
    for transform in Images(size=8, fields=["txt"]), ImageClassification("cifar", True):
        data = pickle.dumps(transform, protocol=0)
        assert re.findall(rb"ray_wds\S*", data) == [b"ray_wds.vision"]
        assert pickle.loads(data).options == transform.options


def test_a_pickle_in_which_train_is_none_opens(shards):
    transform, sample = Images(size=8), DataSource(shards)[0]
    names = ["preset", "fields", "size", "mean", "std", "image_field"]
    arguments = {name: transform.options[name] for name in names} | {"train": None}
    (old := Images()).__setstate__({"_arguments": arguments})
    assert torch.equal(old(sample)["image"], transform(sample)["image"])
