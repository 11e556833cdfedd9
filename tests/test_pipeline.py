"""From decoded images to batches: preprocessing, the cache, sampling and augmentation."""

import numpy as np
import pytest
import timm.data
import torch
from helpers import assert_identical, coloured
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageOps
from torchvision.transforms.v2 import functional as T

from vitda import Augment, ImageSet
from vitda.data import cache
from vitda.data.operations import COLOUR
from vitda.data.preprocessing import Preprocessing, to_float
from vitda.data.sampling import batch_positions, stratified_sample

PREPROCESSING = Preprocessing((32, 32), (0.4, 0.5, 0.6), (0.2, 0.3, 0.4), 0.9, "bicubic")
STILL = {"area": (1.0, 1.0), "bend": 0.0, "aspect": 1.0, "operations": ()}


def noise(*shape):
    return np.random.default_rng(0).integers(20, 230, (*shape, 3), dtype=np.uint8)


@given(
    st.integers(8, 120),
    st.integers(8, 120),
    st.sampled_from([0.875, 0.9, 1.0]),
    st.sampled_from(["center", "squash"]),
)
def test_the_evaluation_view_is_timms(height, width, crop_pct, crop_mode):
    image, settings = (
        Image.fromarray(noise(height, width)),
        vars(PREPROCESSING) | {"crop_pct": crop_pct, "crop_mode": crop_mode},
    )
    preprocessing = Preprocessing(**settings)
    ours = preprocessing.centre(torch.tensor(preprocessing.resize(image))[None])[0]
    theirs = timm.data.create_transform(settings.pop("size"), **settings)(image)
    torch.testing.assert_close(ours, theirs, atol=2.1 / 255 / 0.2, rtol=0)


def test_a_cache_on_disk_equals_one_in_memory(monkeypatch):
    images, positions = ImageSet(coloured(50)), torch.tensor([149, 0, 128, 0])
    in_memory = cache.ImageCache(images, range(150), PREPROCESSING, progress=False)
    monkeypatch.setattr(cache, "MEMORY_LIMIT", 1000)
    on_disk = cache.ImageCache(images, range(150), PREPROCESSING, progress=False)
    assert on_disk._array is None and on_disk.checksum == in_memory.checksum
    expected = torch.from_numpy(np.stack([PREPROCESSING.resize(images.load(index)) for index in positions]))
    assert_identical([in_memory[positions], on_disk[positions]], [expected, expected])


def test_a_cache_larger_than_the_disk_is_refused_at_once():
    with pytest.raises(OSError, match="TMPDIR"):
        cache.ImageCache(ImageSet(coloured(1)), range(10**13), PREPROCESSING, progress=False)


@given(st.integers(1, 40), st.integers(1, 50))
def test_each_epoch_shows_every_image_once(count, batch_size):
    seen = torch.cat([batch_positions(count, batch_size, step, 7) for step in range(count)])
    assert (seen.view(batch_size, count).sort().values == torch.arange(count)).all()


def test_a_stratified_sample_caps_each_class():
    labels = torch.tensor([0] * 9 + [1] * 2 + [2, 0] * 5)
    sample = stratified_sample(labels, 4)
    assert labels[sample].bincount().tolist() == [4, 2, 4] and len(sample.unique()) == 10
    assert torch.equal(stratified_sample(labels, 4, total=6), sample)
    assert labels[stratified_sample(labels, 4, total=18)].bincount().tolist() == [6, 2, 5]


@pytest.mark.parametrize(
    ("name", "pillow"),
    [
        ("autocontrast", ImageOps.autocontrast),
        ("equalize", ImageOps.equalize),
        ("invert", ImageOps.invert),
        ("posterize", lambda image: ImageOps.posterize(image, 2)),
        ("solarize", lambda image: ImageOps.solarize(image, 128)),
        ("solarize_add", lambda image: timm.data.auto_augment.solarize_add(image, 55)),
        ("saturation", lambda image: ImageEnhance.Color(image).enhance(1.45)),
        ("contrast", lambda image: ImageEnhance.Contrast(image).enhance(1.45)),
        ("brightness", lambda image: ImageEnhance.Brightness(image).enhance(1.45)),
        ("sharpness", lambda image: ImageEnhance.Sharpness(image).enhance(1.45)),
        ("greyscale", lambda image: image.convert("L").convert("RGB")),
    ],
)
def test_colour_operations_equal_pillows(name, pillow):
    pixels = noise(48, 48)
    ours = COLOUR[name](to_float(torch.from_numpy(pixels)[None]), torch.full((1, 1, 1, 1), 0.5))[0]
    theirs = T.pil_to_tensor(pillow(Image.fromarray(pixels))) / 255
    torch.testing.assert_close(ours[:, 1:-1, 1:-1], theirs[:, 1:-1, 1:-1], atol=2 / 255, rtol=0)


def test_each_image_gets_its_own_flip_or_rotation():
    torch.manual_seed(0)
    pixels = torch.from_numpy(noise(32, 32)).expand(40, -1, -1, -1)
    plain = to_float(pixels[:1])[0]
    rotated = [T.rotate(plain, angle, T.InterpolationMode.BILINEAR) for angle in (-15, 15)]
    rotation = {"operations": ("rotate",), "strength": 0.5, "strength_std": 0}
    for options, outcomes in [({"flip": True}, [plain, plain.flip(2)]), (rotation, [plain, *rotated])]:
        images = Augment(**STILL | options)(pixels, (32, 32))
        matches = (images[:, None] - torch.stack(outcomes))[..., 8:24, 8:24].abs().amax(dim=(2, 3, 4)) < 1e-3
        assert (matches.sum(dim=1) == 1).all() and matches.any(dim=0).all()


def test_crops_and_erasing_cover_the_stated_areas():
    torch.manual_seed(0)
    across, down = torch.meshgrid(torch.arange(256), torch.arange(256), indexing="xy")
    pixels = torch.stack([across, down, down], dim=2).byte().expand(60, -1, -1, -1)
    crops = Augment(area=(0.2, 0.5), bend=0.0, operations=())(pixels, (128, 128))
    areas = (crops.amax(dim=(2, 3)) - crops.amin(dim=(2, 3)))[:, :2].prod(dim=1)
    assert 0.19 < areas.min() < 0.25 and 0.45 < areas.max() < 0.51
    erased = (Augment(**STILL, erase=0.5)(pixels * 0, (128, 128)) > 0).float().mean(dim=(1, 2, 3))
    assert 15 < erased.count_nonzero() < 45 and erased.max() <= 1 / 3


def test_all_operations_stay_in_range_even_on_blank_images():
    pixels = torch.from_numpy(noise(30, 35, 35))
    pixels[:10], pixels[10:20] = 0, 255
    images = Augment(operations=tuple(COLOUR), draws=9, strength=1.0)(pixels, (30, 30))
    assert images.min() >= 0 and images.max() <= 1 + 1e-6


def test_bending_moves_each_image_smoothly_and_differently():
    torch.manual_seed(0)
    pixels = torch.arange(256).byte()[None, None, :, None].expand(40, 256, 256, 3)
    moves = (Augment(**STILL | {"bend": 0.05})(pixels, (256, 256)) - to_float(pixels))[:, 0]
    sizes = moves.square().mean(dim=(1, 2)).sqrt()
    assert sizes.min() < 0.01 and 0.03 < sizes.max() < 0.08 and moves.diff(dim=1).abs().max() < 0.01
