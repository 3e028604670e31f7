"""torchvision's transforms draw the same numbers and give the same pixels on quicker functions."""

from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from torchvision import transforms as v1
from torchvision.transforms import v2

from ray_wds import Loader
from ray_wds.vision import Images
from tests.support.processes import python
from tests.support.shard_cases import encode
from tests.support.shards import write_shards

BILINEAR = v2.InterpolationMode.BILINEAR
JITTER = v2.ColorJitter(0.4, 0.4, 0.2, 0.1)


def common(T):
    yield from (T.ColorJitter(0.8, 0.8, 0.8, 0.5), T.ColorJitter(hue=(-0.5, -0.4)))
    yield from (T.GaussianBlur(23), T.GaussianBlur((3, 9), (1, 5)), T.GaussianBlur(5, 0.1))
    yield from (T.RandomGrayscale(0.5), T.Grayscale(3), T.RandomSolarize(127.5))
    yield from (T.RandomAdjustSharpness(2.5), T.RandomAutocontrast(), T.RandomEqualize())
    yield T.Compose([T.RandomApply(torch.nn.ModuleList([JITTER]), 0.8), T.RandomGrayscale(0.2)])
    yield T.RandomChoice([T.GaussianBlur(9), T.RandomOrder([JITTER, T.RandomSolarize(9)])])


QUICK = [
    *common(v1),
    *common(v2),
    *(v2.RandAugment(), v2.RandAugment(3, 15, interpolation=BILINEAR, fill=(124, 116, 104))),
    *(v2.TrivialAugmentWide(fill=128), v2.AutoAugment(), v2.AugMix()),
    *(v2.RandomErasing(), v2.RandomErasing(value=(1, 2, 3)), v2.RandomErasing(value="random")),
]


class Inverting(v2.ColorJitter):
    def forward(self, image):
        return 255 - image


OTHERS = [
    *(Inverting(), v1.RandAugment(), v2.RandomRotation(30), v2.ColorJitter((8, 9))),
    v2.Compose(
        [v2.ToDtype(torch.float32, True), JITTER, v2.RandAugment(), v2.ToDtype(torch.uint8, True)]
    ),
    v2.Compose([v2.ToPILImage(), JITTER, v2.PILToTensor()]),
    v2.Compose([v2.Grayscale(), v2.GaussianBlur(3), v2.RGB()]),
]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Parts of photographs, then noise, black, and grey. No side is a whole number of vectors."""
    photos, rng = (
        [load_sample_image(n) for n in ("china.jpg", "flower.jpg")],
        np.random.default_rng(0),
    )
    images = [photos[n % 2][3 * n :: 2, 4 * n :: 2][:75, :101] for n in range(61)]
    images += [rng.integers(256, size=(75, 101, 3), dtype=np.uint8), 0 * images[0]]
    images += [images[0][..., 0]]
    files = [encode(Image.fromarray(image), "PNG") for image in images]
    return write_shards(tmp_path_factory.mktemp("parts"), [64], lambda n: {"png": files[n]})


def run(shards, augment):
    """Return the images, and the number that each sample draws next."""
    fields = {"__key__": lambda _: torch.rand(())}
    transform = Images("plain", True, augment=augment, fields=fields, mean=0, std=1 / 255)
    (batch,) = Loader(shards, 64, transform=transform)
    return batch["image"].round(), batch["__key__"]


def errors(shards, transform):
    (ours, our_draws), (theirs, draws) = run(shards, transform), run(shards, lambda x: transform(x))
    assert torch.equal(our_draws, draws)
    return (ours - theirs).abs().mean((1, 2, 3))


def name_of(transform):
    return type(transform).__name__


@pytest.mark.parametrize("transform", QUICK, ids=name_of)
def test_a_common_transform_stays_close_to_torchvisions(shards, either_route, transform):
    each = errors(shards, transform)
    if "Aug" in name_of(transform):  # A shear has ties, and equalizing enlarges any difference.
        assert each.mean() < 0.6 and each.median() < 0.5
    else:
        assert each.max() < 0.5


@pytest.mark.parametrize("transform", QUICK, ids=name_of)
def test_it_does_none_of_torchvisions_work_on_floats(shards, kernel, transform):
    with torch.profiler.profile(record_shapes=True) as profile:
        run(shards, transform)
    on_images = {
        e.name for e in profile.events() if e.input_shapes and e.input_shapes[0][-1:] == [101]
    }
    slow = "pad grid_sampler clamp_ where gather unbind"
    assert on_images and on_images.isdisjoint(f"aten::{name}" for name in slow.split())


@pytest.mark.parametrize("transform", OTHERS, ids=name_of)
def test_any_other_runs_as_it_is(shards, transform):
    assert not errors(shards, transform).any()


def test_a_policy_keeps_its_own_fill_and_table(shards):
    policy = v2.RandAugment(fill={torch.Tensor: 200})
    policy._AUGMENTATION_SPACE = {"Rotate": policy._AUGMENTATION_SPACE["Rotate"]}
    assert not errors(shards, policy).any()
    with pytest.raises(Exception, match="bicubic"):
        run(shards, v2.RandAugment(interpolation=v2.InterpolationMode.BICUBIC))


def test_a_list_runs_in_order_and_spares_the_users_tensors(shards):
    kept, seen = torch.full((3, 75, 101), 200, dtype=torch.uint8), []
    steps = [lambda _: kept, v2.RandomSolarize(128, 1), lambda image: seen.append(image) or image]
    assert (run(shards, steps)[0] == 55).all() and (kept == 200).all()
    assert type(seen[0]) is torch.Tensor and seen[0].is_contiguous()


def test_a_transform_may_be_changed_between_batches(shards):
    inner = v2.RandomApply([v2.RandomSolarize(0, 1)], 0)
    transform = Images("plain", True, augment=v2.Compose([inner]))
    (before,) = Loader(shards, 64, transform=transform)
    with mock.patch.object(inner, "p", 1):
        (after,) = Loader(shards, 64, transform=transform)
    torch.testing.assert_close(after["image"], -before["image"])


@pytest.mark.slow
def test_opencvs_threads_stay_the_users_and_hang_no_worker(shards):
    program = """if True:
        import sys, cv2, numpy as np
        from torchvision.transforms import v2
        from ray_wds import Loader
        from ray_wds.vision import Images

        cv2.setNumThreads(4)
        cv2.GaussianBlur(np.zeros((2000, 2000, 3), np.uint8), (9, 9), 2)
        transform = Images(train=True, size=600, augment=[v2.RandAugment(), v2.GaussianBlur(9)])
        for workers, threads in (0, 4), (2, 4), (2, 0):
            cv2.setNumThreads(threads)
            loader = Loader(sys.argv[1], 8, transform=transform, num_workers=workers)
            print(len(list(loader)), cv2.getNumThreads())
    """
    assert python("-c", program, shards).stdout.split() == list("848481")
