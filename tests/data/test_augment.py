"""The augmentations, against NumPy and Pillow."""

import colorsys

import jax
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from kauldron_lite import kd
from kauldron_lite._errors import UserError

augment = kd.data.augment
COUNT, HEIGHT, WIDTH = 32, 24, 32
RNG = np.random.default_rng(0)
IMAGES = RNG.integers(20, 200, (COUNT, HEIGHT, WIDTH, 3), np.uint8)
# Each pixel holds its own row and column, and the mask its number from 1 on.
GRID = np.stack(np.mgrid[:HEIGHT, :WIDTH], -1)
PLACES = np.tile(np.float32(GRID), (COUNT, 1, 1, 1))
NUMBERS = np.tile(np.int32(1 + GRID @ [WIDTH, 1]), (COUNT, 1, 1))


def run(transform, **batch):
    quickly = {"xla_backend_optimization_level": 0}
    return jax.device_get(jax.jit(transform, compiler_options=quickly)(batch, jax.random.key(0)))


@pytest.mark.parametrize(
    ("kind", "axis"), [(augment.RandomFlipLeftRight, 2), (augment.RandomFlipUpDown, 1)]
)
def test_some_images_flip_with_their_masks(kind, axis):
    out = run(kind(mask="mask"), image=IMAGES, mask=NUMBERS)
    flipped = out["mask"][:, 0, 0] != 1
    assert 8 < flipped.sum() < 24
    for name, x in ("image", IMAGES), ("mask", NUMBERS):
        np.testing.assert_array_equal(out[name][flipped], np.flip(x, axis)[flipped], strict=True)
        np.testing.assert_array_equal(out[name][~flipped], x[~flipped])


def test_a_crop_is_a_window_of_the_padded_image():
    crop = augment.RandomCrop(size=(22, 32), padding=2, mask="mask", mask_fill=-1)
    out = run(crop, image=IMAGES, mask=NUMBERS)
    corners = np.stack(np.divmod(out["mask"][:, 2, 2] - 1, WIDTH), 1)
    assert len(set(corners[:, 0])) > 5 and set(corners[:, 1]) == set(range(5))
    for n, (top, left) in enumerate(corners):
        window = np.s_[top : top + 22, left : left + 32]
        assert (out["image"][n] == np.pad(IMAGES[n], [(2, 2), (2, 2), (0, 0)])[window]).all()
        assert (out["mask"][n] == np.pad(NUMBERS[n], 2, constant_values=-1)[window]).all()


def test_a_resized_crop_is_pillows_of_a_box_within_its_limits():
    crop = augment.RandomResizedCrop(
        image=["image", "places"], mask="mask", size=48, scale=(0.2, 0.7)
    )
    out = run(crop, image=IMAGES, places=PLACES, mask=NUMBERS)
    steps = (out["places"][:, 40, 40] - out["places"][:, 8, 8]) / 32
    corners, sizes = out["places"][:, 8, 8] + 0.5 - 8.5 * steps, 48 * steps
    areas, ratios = sizes.prod(1) / (HEIGHT * WIDTH), sizes[:, 1] / sizes[:, 0]
    assert 0.2 <= areas.min() < 0.3 and 0.6 < areas.max() <= 0.7
    assert 3 / 4 <= ratios.min() < 0.9 and 1.1 < ratios.max() <= 4 / 3
    for n, (corner, size) in enumerate(zip(corners, sizes, strict=True)):
        box = (*corner[::-1], *(corner + size)[::-1])
        theirs = Image.fromarray(IMAGES[n]).resize((48, 48), Image.BILINEAR, box)
        assert np.abs(np.int32(theirs) - out["image"][n]).max() <= 1
    nearest = np.stack(np.divmod(out["mask"] - 1, WIDTH), -1)
    assert np.abs(nearest - out["places"]).max() <= 0.5001


def test_a_resized_crop_that_shrinks_is_antialiased_as_pillows():
    whole = augment.RandomResizedCrop(size=(7, 9), scale=(1, 1), ratio=(4 / 3, 4 / 3))
    theirs = Image.fromarray(IMAGES[0]).resize((9, 7), Image.BILINEAR)
    assert np.abs(np.int32(theirs) - run(whole, image=IMAGES[:1])["image"]).max() <= 1


def test_erasing_fills_one_box_in_some_images():
    erase = augment.RandomErasing(probability=0.5, scale=(0.2, 0.3), value=255)
    out = run(erase, image=IMAGES)["image"]
    erased = (out == 255).all(-1)
    assert (out[~erased] == IMAGES[~erased]).all()
    assert (erased == erased.any(2)[:, :, None] & erased.any(1)[:, None]).all()
    shares = erased.mean((1, 2))[erased.any((1, 2))]
    assert 8 < len(shares) < 24 and shares.min() > 0.17 and shares.max() < 0.34


def test_normalize():
    mean, std = np.array([0.5, 0.4, 0.3]), np.array([0.2, 0.3, 0.4])
    normalize = augment.Normalize(image=["image", "floats"], mean=mean, std=std)
    for x in run(normalize, image=IMAGES, floats=np.float32(IMAGES / 255)).values():
        np.testing.assert_allclose(x, np.float32((IMAGES / 255 - mean) / std), 0, 1e-6, strict=True)


def test_color_jitter_scales_value_and_saturation_and_turns_hue():
    images = np.tile(np.float32(colorsys.hsv_to_rgb(0.5, 0.5, 0.5)), (256, 2, 2, 1))
    jitter = augment.ColorJitter(brightness=0.2, saturation=0.4, hue=0.1, vrange=(-1, 1))
    out = (run(jitter, image=2 * images - 1)["image"] + 1) / 2
    hsv = np.array([colorsys.rgb_to_hsv(*x) for x in out[:, 0, 0]])
    np.testing.assert_allclose(hsv.min(0), [0.4, 0.3, 0.4], atol=0.01)
    np.testing.assert_allclose(hsv.max(0), [0.6, 0.7, 0.6], atol=0.01)
    grey = np.tile(np.uint8([[[50], [150]]]), (256, 1, 1, 1))
    out = run(augment.ColorJitter(brightness=0, hue=0.1), image=grey)["image"].reshape(-1, 2)
    assert (out.sum(1) == 200).all() and (out[:, 0].min(), out[:, 0].max()) == (30, 70)


def test_rand_augment_gives_each_image_one_of_pillows_operations():
    def shear(x, y):
        return 1, x, -x * HEIGHT / 2, y, 1, -y * WIDTH / 2

    def affine(image, *matrix):
        return image.transform(image.size, Image.AFFINE, matrix, fillcolor=(128,) * 3)

    def candidates(image):
        yield from {
            "identity": image,
            "autocontrast": ImageOps.autocontrast(image),
            "equalize": ImageOps.equalize(image),
            "posterize": ImageOps.posterize(image, 6),
            "solarize": ImageOps.solarize(image, 256 * (1 - 13 / 30)),
        }.items()
        for x in 13 / 30, -13 / 30:
            for name in "Brightness", "Color", "Contrast", "Sharpness":
                yield name, getattr(ImageEnhance, name)(image).enhance(1 + 0.9 * x)
            yield "rotate", image.rotate(30 * x, fillcolor=(128,) * 3)
            yield "shear_x", affine(image, *shear(0.3 * x, 0))
            yield "shear_y", affine(image, *shear(0, 0.3 * x))
            yield "translate_x", affine(image, 1, 0, 0.45 * x * WIDTH, 0, 1, 0)
            yield "translate_y", affine(image, 1, 0, 0, 0, 1, 0.45 * x * HEIGHT)

    images, masks = np.tile(IMAGES[:1], (128, 1, 1, 1)), np.tile(NUMBERS[:1], (128, 1, 1))
    out = run(augment.RandAugment(num_ops=1, magnitude=13, mask="mask"), image=images, mask=masks)
    names, theirs = zip(*candidates(Image.fromarray(IMAGES[0])), strict=True)
    errors = np.abs(np.int32(theirs) - out["image"][:, None]).max((2, 3, 4))
    assert errors.min(1).max() <= 1  # Pillow's blends round down.
    assert len({names[n] for n in errors.argmin(1)}) == 14
    moved = (out["mask"] != masks).any((1, 2))
    colours = np.concatenate([[[128] * 3], IMAGES[0].reshape(-1, 3)])
    assert moved.sum() > 30 and (colours[out["mask"][moved]] == out["image"][moved]).all()


def test_mixup_blends_inputs_and_labels_alike():
    labels = np.arange(512) % 4
    mix = augment.MixUp(image="x", num_classes=4, alpha=2, probability=0.5)
    out = run(mix, x=np.eye(4, dtype=np.float32)[labels], label=labels[:, None])
    np.testing.assert_allclose(out["x"], out["label"], atol=1e-7, strict=True)
    own, partners = (out["label"][np.arange(512), x] for x in (labels, np.roll(labels, 1)))
    np.testing.assert_allclose(own + partners, 1, atol=1e-6)
    assert (own < 1).mean() == pytest.approx(0.5, abs=0.07)
    assert own[own < 1].var() == pytest.approx(1 / 20, rel=0.2)  # Of Beta(2, 2).


def test_cutmix_weighs_labels_by_their_share_of_pixels():
    labels = np.arange(COUNT, dtype=np.int32)
    masks = np.broadcast_to(labels[:, None, None], NUMBERS.shape)
    mix = augment.CutMix(num_classes=COUNT, mask="mask")
    out = run(mix, image=IMAGES, mask=masks, label=labels)
    assert (out["image"] == IMAGES[out["mask"], GRID[..., 0], GRID[..., 1]]).all()
    shares = (out["mask"][..., None] == labels).mean((1, 2))
    np.testing.assert_allclose(out["label"], shares, rtol=0, atol=1e-7)
    assert len(set(shares.diagonal())) > COUNT * 0.8


def test_mixing_takes_weights_and_hides_no_label_that_is_no_class():
    mix = augment.MixUp(image="x", label=["label", "weights"], num_classes=3)
    out = run(mix, x=np.zeros(4), label=np.array([0, 1, 2, 3]), weights=np.eye(4, 3))
    np.testing.assert_array_equal(out["label"][1:3], out["weights"][1:3])
    assert np.isnan(out["label"][3]).all()


@pytest.mark.parametrize(
    ("make", "changes", "words"),
    [
        (augment.Normalize, {"image": IMAGES.transpose(0, 3, 1, 2)}, "height, width, channels"),
        (augment.RandomErasing, {"image": IMAGES[..., 0]}, "h w -> h w 1"),
        (lambda: augment.Normalize(image="imag"), {}, "Did you mean 'image'"),
        (lambda: augment.Normalize(mean=[0.5, 0.5]), {}, "for 2 channels"),
        (lambda: augment.Normalize(mean=127.5), {}, "Divide mean and std by 255"),
        (lambda: augment.Normalize(std=0.5), {"image": np.int32(IMAGES)}, "only uint8"),
        (lambda: augment.MixUp(image=None, num_classes=2), {}, "must name a field"),
        (lambda: augment.Normalize(std=0), {}, "positive"),
        (augment.ColorJitter, {"image": np.float32(IMAGES)}, "Put it before Normalize"),
        (augment.RandAugment, {"image": PLACES}, "1 or 3 channels"),
        (lambda: augment.RandAugment(operations=["rotat"]), {}, "Did you mean 'rotate'"),
        (lambda: augment.RandomCrop(size=28), {}, r"cannot cut \(28, 28\) out of \(24, 32\)"),
        (lambda: augment.RandomResizedCrop(scale=(8, 100)), {}, "low <= high <= 1"),
        (lambda: augment.RandomErasing(value=0.5), {}, "uint8 cannot hold"),
        (lambda: augment.RandomFlipUpDown(mask="label"), {}, "To move with 'image'"),
        (lambda: augment.MixUp(num_classes=3), {"label": np.zeros(COUNT)}, "whole numbers"),
    ],
)
def test_bad_input(make, changes, words):
    batch = {"image": IMAGES, "label": np.zeros(COUNT, int)} | changes
    with pytest.raises(UserError, match=words):
        jax.eval_shape(make(), batch, jax.random.key(0))
