"""The kernel gives libjpeg's pixels and the libraries' crops, or else hands the file over."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import functional as F

from ray_wds import Loader, SampleError, decode
from ray_wds.vision import ImageClassification, Images, crops, decode_rgb
from ray_wds.vision import native as binding
from ray_wds.vision.crops import Crop, Interpolation, Span
from ray_wds.vision.encoded_image import decode_jpeg, jpeg_header
from ray_wds.vision.native import Status, route
from tests.support.jpegs import SAMPLINGS, by_libjpeg, jpeg_of, picture
from tests.support.shard_cases import encode
from tests.support.shards import open_image, write_shards

PHOTOS = [
    (files("sklearn.datasets.images") / name).read_bytes() for name in ("china.jpg", "flower.jpg")
]


def cropped(kernel, data, crop):
    """Return a crop, which must be the same from the file and from its decoded planes."""
    direct, later = np.empty((2, 3, crop.rows.kept, crop.columns.kept), np.uint8)
    assert kernel.crop_jpeg(data, crop, direct) == Status.OK
    status, pixels = kernel.decode_jpeg(data, *jpeg_header(data)[0])
    assert status == kernel.crop_pixels(pixels, crop, later) == Status.OK
    assert np.array_equal(direct, later)
    return direct


def assert_exact(kernel, data, boxes=3):
    expected, rng = by_libjpeg(data), random.Random(len(data))
    size = expected.shape[1:]
    for box in [(0, 0, *size), *(crops.random_box(*size, rng) for _ in range(boxes))]:
        top, left, rows, columns = box
        part = cropped(kernel, data, Crop.of_box(box, box[2:]))
        assert np.array_equal(part, expected[:, top : top + rows, left : left + columns]), box


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_size_equals_libjpeg(kernel, sampling):
    for height, width in itertools.product(
        [*range(1, 19), 31, 32, 33], [*range(5, 36), 63, 64, 65]
    ):
        assert_exact(kernel, jpeg_of(picture(height, width, width), sampling), boxes=1)


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("quality", [3, 30, 75, 96, 100])
def test_every_restart_interval_and_code_table_equals_libjpeg(kernel, sampling, quality):
    kinds = [{"restart_marker_blocks": n} for n in (1, 2, 3, 7, 8, 9, 50, 1000)]
    for options in [{}, {"optimize": True}, {"restart_marker_rows": 1}, *kinds]:
        assert_exact(kernel, jpeg_of(picture(83, 131, quality), sampling, quality, **options))


@pytest.mark.parametrize("photo", range(2))
def test_real_photographs_equal_libjpeg(kernel, photo):
    assert_exact(kernel, PHOTOS[photo], boxes=20)
    for sampling in SAMPLINGS:
        assert_exact(kernel, jpeg_of(np.asarray(open_image(PHOTOS[photo])), sampling))


def test_every_colour_converts_as_in_libjpeg(kernel):
    cb, cr = np.mgrid[:256, :256].repeat(8, 1).repeat(8, 2)
    planes = np.stack([(cb * 7 + cr * 13) % 256, cb, cr], axis=2).astype(np.uint8)
    image = Image.frombytes("YCbCr", (2048, 2048), planes.tobytes())
    assert_exact(kernel, encode(image, quality=100, subsampling=0), boxes=0)


def random_crop(image, size, seed):
    box = crops.random_box(*image, random.Random(seed))
    return Crop.of_box(box, size)._replace(flip=seed % 2)


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("shape", [(375, 500), (40, 33), (1300, 900)])
def test_crops_agree_with_the_libraries(kernel, sampling, shape):
    data = jpeg_of(picture(*shape), sampling)
    whole, image = by_libjpeg(data).transpose(1, 2, 0), open_image(data)
    for seed, size in enumerate([(224, 224), (224, 224), (17, 301), (31, 33), (600, 520)]):
        crop = random_crop(shape, size, seed)
        for each in (crops.zoomed_centre(shape, size, max(size) * 8 // 7), crop):
            ours = cropped(kernel, data, each).astype(int)
            assert np.abs(ours - crops.apply(each, whole).transpose(2, 0, 1)).max() <= 1
        box = crop.rows.start, crop.columns.start, crop.rows.length, crop.columns.length
        theirs = F.pil_to_tensor(F.resized_crop(image, *box, size)).numpy()
        assert np.abs(ours - (theirs[..., ::-1] if crop.flip else theirs)).mean() < 0.5


@pytest.mark.parametrize("kind", Interpolation)
@pytest.mark.parametrize("side", [1, 2, 3, 7, 50])
def test_a_filter_overshoots_at_an_edge_as_pillows_does(kernel, kind, side):
    stripes = np.random.default_rng(side).integers(2, size=(1, side), dtype=np.uint8) * 255
    for pixels in stripes.repeat(8, 0), stripes.T.repeat(8, 1):
        data = encode(Image.fromarray(pixels), quality=100)
        for size in (9, 13), (200, 200), pixels.shape:
            ours = cropped(
                kernel, data, crops.whole(pixels.shape, size)._replace(interpolation=kind)
            )
            theirs = open_image(data).resize(size[::-1], Image.Resampling[kind.name.upper()])
            assert np.abs(ours[0] - np.array(theirs, int)[..., 0]).max() <= 1


def test_fill_bytes_before_a_marker_are_passed_over(kernel):
    data = jpeg_of(picture(40, 56), "420", restart_marker_rows=1)
    assert_exact(kernel, data[:-2].replace(b"\xff\xd0", b"\xff\xff\xd0") + b"\xff\xff" + data[-2:])


def with_orientation(value, in_xmp):
    data, exif = jpeg_of(picture(40, 56), "420"), Image.Exif()
    exif[0x0112] = value
    xmp = b'http://ns.adobe.com/xap/1.0/\0<x tiff:Orientation="%d"/>' % value
    segment = xmp if in_xmp else exif.tobytes()
    return data[:2] + b"\xff\xe1" + (len(segment) + 2).to_bytes(2) + segment + data[2:]


def test_only_an_orientation_in_xmp_is_left_to_pillow():
    assert [jpeg_header(with_orientation(1, in_xmp)) for in_xmp in (0, 1)] == [((40, 56), 1)] * 2
    assert [jpeg_header(with_orientation(6, in_xmp)) for in_xmp in (0, 1)] == [((56, 40), 6), None]


@pytest.mark.parametrize("orientation", range(10))
def test_a_turned_jpeg_is_cropped_as_it_is_seen(either_route, tmp_path, orientation):
    data = with_orientation(orientation, False)
    seen = decode({"jpg": data})["jpg"]
    assert np.array_equal(decode_rgb(data), seen)
    turned = write_shards(tmp_path / "a", [8], lambda _: {"jpg": data})
    upright = write_shards(tmp_path / "b", [8], lambda _: {"png": encode(seen, "PNG")})
    for train, cache in itertools.product((True, False), (None, "10MB", "10MB")):
        transform = Images(train=train, size=(21, 30), mean=0, std=1 / 255, fields=["__crop__"])
        (ours,) = Loader(turned, 8, transform=transform, decoded_cache=cache)
        torch.testing.assert_close(
            [ours], list(Loader(upright, 8, transform=transform)), rtol=0, atol=1.01
        )


def unusual_files():
    pixels = picture(40, 56)
    image = Image.fromarray(pixels)
    yield jpeg_of(pixels, "420", progressive=True)
    yield jpeg_of(pixels, "411")
    yield jpeg_of(pixels[:, :3], "420")
    yield encode(image.convert("CMYK"))
    yield encode(image, qtables=[[300] * 64] * 2)


def test_unusual_files_go_to_the_libraries(kernel, use_route):
    crop, out = Crop.of_box((0, 0, 2, 2), (2, 2)), np.empty((3, 2, 2), np.uint8)
    preset, results = ImageClassification(size=16), []
    assert all(kernel.crop_jpeg(data, crop, out) == Status.UNSUPPORTED for data in unusual_files())
    for with_kernel in (True, False):
        use_route(with_kernel)
        odd = [*unusual_files(), with_orientation(6, True)]
        results.append([preset({"jpg": data, "cls": b"0"})[0] for data in odd])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"restart_marker_blocks": 3}])
def test_damage_is_handed_over_or_decoded_as_libjpeg_would(kernel, options):
    data, rng = jpeg_of(picture(40, 56), "420", **options), random.Random(0)
    crop, out = Crop.of_box((0, 0, 40, 56), (40, 56)), np.empty((3, 40, 56), np.uint8)
    assert all(kernel.crop_jpeg(data[:length], crop, out) for length in range(len(data)))
    taken = 0
    for _ in range(3000):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        if jpeg_header(bytes(damaged)) != ((40, 56), 1):
            continue
        if kernel.crop_jpeg(bytes(damaged), crop, out) == Status.OK:
            taken += 1
            expected = decode_jpeg(bytes(damaged), padded=False)
            expected = by_libjpeg(damaged) if expected is None else expected.transpose(2, 0, 1)
            assert np.array_equal(out, expected)
    assert 500 < taken < 2800


def test_each_length_and_bound_is_checked(kernel):
    data, whole = jpeg_of(picture(16, 16), "420"), Span(0, 16, 8, 0, 8)
    pixels, out = kernel.decode_jpeg(data, 16, 16)[1], np.empty((3, 8, 8), np.uint8)
    changes = [{"start": 1}, {"start": -1}, {"length": 0}, {"zoomed": 7}, {"first_kept": 2**31 - 1}]
    for change in changes:
        for crop in (Crop(whole._replace(**change), whole), Crop(whole, whole._replace(**change))):
            assert kernel.crop_jpeg(data, crop, out) == Status.BAD_ARGUMENT
    for kind in 0, 4:
        assert kernel.crop_jpeg(data, Crop(whole, whole, False, kind), out) == Status.BAD_ARGUMENT
    for step in (4, 1), (0, -1), (1, 8), (2, float("nan")), (3, 0.6):
        assert kernel.adjust_colours(out, [step]) == Status.BAD_ARGUMENT
    crop = Crop(whole, whole)
    assert kernel.crop_jpeg(data, crop, out[:2]) == Status.BAD_ARGUMENT
    for change in ({"data": pixels.data[:-1]}, {"layout": 9}, {"layout": 1}, {"height": 17}):
        assert kernel.crop_pixels(pixels._replace(**change), crop, out) == Status.BAD_ARGUMENT
    assert kernel.decode_jpeg(data, 8, 8)[0] == Status.BAD_ARGUMENT


def test_each_sample_of_a_batch_has_its_own_status(kernel, tmp_path, caplog):
    data = jpeg_of(picture(64, 64), "420")
    pattern = write_shards(
        tmp_path, [4], lambda n: {"jpg": data[: 900 if n == 2 else None], "cls": b"%d" % n}
    )
    transform = ImageClassification(train=True)
    with pytest.raises(SampleError, match=r"2\.jpg in .*truncated"):
        list(Loader(pattern, 4, transform=transform))
    ((_, labels),) = Loader(pattern, 4, transform=transform, on_error="skip")
    assert labels.tolist() == [0, 1, 3] and "2.jpg" in caplog.text


@pytest.mark.parametrize("size", [(32, 32), (28, 37), (3, 2), (1, 9)])
def test_every_padded_crop_equals_numpys(kernel, size):
    seeds = [*range(2 * 9 * 9), (1 << 64) - 1]
    images = np.random.default_rng(0).integers(1, 256, (len(seeds), 3, *size), np.uint8)
    shifts, out = crops.padded_shifts(seeds), np.ones_like(images)
    assert kernel.shift_images(images, shifts, out) == Status.OK
    assert (out == crops.padded_random(images, size, seeds)).all()
    assert kernel.shift_images(images, shifts[1:], out) == Status.BAD_ARGUMENT
    assert kernel.shift_images(images, shifts, out[1:]) == Status.BAD_ARGUMENT


def test_threads_do_not_share_their_memory(kernel):
    cases = [(data, random_crop((427, 640), (99, 99), n)) for n in range(40) for data in PHOTOS]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda case: cropped(kernel, *case), cases))
    assert np.array_equal(together, [cropped(kernel, *case) for case in cases])


@pytest.mark.parametrize("shape", [(1, 3, 5, 7), (9, 3, 224, 223)])
def test_normalising_equals_torchs(use_route, shape):
    images, results = torch.randint(256, shape, dtype=torch.uint8), []
    for with_kernel in (True, False):
        use_route(with_kernel)
        results.append(ImageClassification().finish_batch((images, None))[0])
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("content", "why"), [(None, "is not built"), (b"\x7fELF", "does not load")]
)
def test_without_a_usable_kernel_bench_says_why(kernel, run, monkeypatch, tmp_path, content, why):
    pattern = write_shards(tmp_path, [4], lambda _: {"jpg": PHOTOS[0], "cls": b"0"})
    words = ["bench", pattern, "--seconds", 0.01, "--loader-workers", 0]
    assert "by the compiled kernel" in run(*words)
    monkeypatch.setattr(binding, "PATH", tmp_path / "libkernel.so")
    if content:
        binding.PATH.write_bytes(content)
    route.cache_clear()
    assert f"by the libraries, since the kernel {why}" in run(*words)
