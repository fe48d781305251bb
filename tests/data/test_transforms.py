import dataclasses
import importlib

import jax
import numpy as np
import pytest

from kauldron_lite import data, konfig
from kauldron_lite._errors import UserError

IMAGE = np.arange(6 * 8, dtype=np.uint8).reshape(6, 8, 1)


def draws(transform, example, count=200):
    rng = np.random.default_rng(0)
    return [transform.random_map(example, rng) for _ in range(count)]


def test_a_users_elementwise_transform_can_write_a_new_field():
    @dataclasses.dataclass(kw_only=True, frozen=True, eq=True)
    class Add(data.ElementWiseTransform):
        amount: int

        def map_element(self, element):
            return element + self.amount

    assert Add(key=["a", "b"], amount=1).map({"a": 1, "b": 2, "c": 3}) == {"a": 2, "b": 3, "c": 3}
    assert Add(key={"a": "b"}, amount=1).map({"a": 1}) == {"a": 1, "b": 2}


@pytest.mark.parametrize(
    "transform",
    [
        data.RandomCrop(key=["image", "mask"], shape=(3, 3, None)),
        data.InceptionCrop(key=["image", "mask"]),
        data.RandomFlipLeftRight(key=["image", "mask"]),
        data.RandomFlipUpDown(key=["image", "mask"]),
    ],
)
def test_an_image_and_its_mask_stay_aligned(transform):
    results = draws(transform, {"image": IMAGE.repeat(3, -1), "mask": IMAGE})
    for result in results:
        np.testing.assert_array_equal(result["image"][..., :1], result["mask"])
    assert len({result["mask"].tobytes() for result in results}) > 1


def test_random_crop_reaches_every_place():
    results = draws(data.RandomCrop(key="x", shape=(5, 6, None)), {"x": IMAGE})
    assert {result["x"][0, 0, 0] for result in results} == {0, 1, 2, 8, 9, 10}


@pytest.mark.parametrize(
    ("flip", "axis"), [(data.RandomFlipLeftRight, 1), (data.RandomFlipUpDown, 0)]
)
def test_a_flip_mirrors_about_half(flip, axis):
    images = [result["x"] for result in draws(flip(key="x"), {"x": IMAGE})]
    flipped = sum((image == np.flip(IMAGE, axis)).all() for image in images)
    assert flipped + sum((image == IMAGE).all() for image in images) == 200
    assert 75 < flipped < 125


def test_inception_crop_cuts_a_box_within_the_area_range():
    for result in draws(data.InceptionCrop(key="x", area_range=(0.25, 0.5)), {"x": IMAGE}):
        (top, left), (height, width, _) = divmod(int(result["x"][0, 0, 0]), 8), result["x"].shape
        np.testing.assert_array_equal(result["x"], IMAGE[top : top + height, left : left + width])
        assert 12 <= height * width <= 24


def test_inception_crop_keeps_a_white_image_white():
    crop = data.InceptionCrop(key="x", resize_size=(7, 9), resize_method="lanczos3")
    for result in draws(crop, {"x": np.full_like(IMAGE, 255)}, 20):
        np.testing.assert_array_equal(result["x"], np.full((7, 9, 1), 255, np.uint8), strict=True)


def test_area_resizing_averages_blocks():
    small = data.Resize(key="x", size=(3, 2), method="area").map({"x": IMAGE})["x"]
    np.testing.assert_array_equal(small, IMAGE.reshape(3, 2, 2, 4, 1).mean((1, 3)))


def test_resize_takes_jaxs_methods():
    image = IMAGE.astype(np.float32)
    small = data.Resize(key="x", size=(4, 3), method=jax.image.ResizeMethod.CUBIC).map({"x": image})
    np.testing.assert_allclose(small["x"], jax.image.resize(image, (4, 3, 1), "cubic"), rtol=1e-5)


def test_value_range_can_invert_and_give_integers():
    x = {"x": np.array([0.0, 0.5, 1.0, 2.0])}
    inverted = data.ValueRange(key="x", in_vrange=(0, 1), vrange=(1, 0))
    assert inverted.map(x)["x"].tolist() == [1, 0.5, 0, 0]
    to_bytes = data.ValueRange(key="x", in_vrange=(0, 1), vrange=(0, 255), dtype=np.uint8)
    assert to_bytes.map(x)["x"].tolist() == [0, 128, 255, 255]


def test_elements_reads_a_string_as_one_name():
    assert data.Elements(keep="ab").map({"a": 1, "b": 2, "ab": 3}) == {"ab": 3}


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (data.Cast(key=["label", "imgae"], dtype=int), "Cast.*'imgae'.*Did you mean 'image'"),
        (data.Elements(drop=["lable"]), "Did you mean 'label'"),
        (data.RandomCrop(key=["image", "imgs"], shape=(1, 1, 1)), "no 'imgs'"),
        (data.Elements(rename={"image": "label"}), "overwrite 'label'"),
        (data.Elements(rename={"image": "x", "label": "x"}), "overwrite 'x'"),
        (data.AddConstants({"label": 1}), "overwrite 'label'"),
        (data.Rearrange(key="image", pattern="b h w c -> b h w c"), r"\(6, 8, 1\).*no batch axis"),
        (data.Gather(key="image", axis=-4, indices=[0]), "does not fit"),
        (data.CenterCrop(key="image", shape=(7, 8, None)), r"cannot cut \(7, 8, None\)"),
        (data.CenterCrop(key="image", shape=(4, 4)), "for each axis"),
        (data.RandomCrop(key=["image", "tall"], shape=(2, 2, None)), "crop one region"),
        (data.Resize(key="label", size=(2, 2)), "height, width, channels"),
        (data.RandomFlipLeftRight(key="label"), "height, width, channels"),
    ],
)
def test_a_transform_that_does_not_fit_the_data_says_why(transform, message):
    columns = {"image": IMAGE[None], "tall": np.zeros((1, 9, 8, 1)), "label": [3]}
    ds = data.InMemoryPipeline(loader=lambda: columns, batch_size=1, seed=0, transforms=[transform])
    with pytest.raises(UserError, match=message):
        next(iter(ds))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: data.Cast(key=[], dtype=int), "must name a field"),
        (lambda: data.Cast(key="x", dtype="flaot32"), "Cast.dtype"),
        (lambda: data.Elements(keep=["a"], drop=["b"]), "not both"),
        (lambda: data.Elements(keep=["a"], rename={"a": "b"}), "renames 'a'"),
        (lambda: data.ValueRange(key="x", vrange=(0, 1), in_vrange=(1, 1)), "in_vrange"),
        (lambda: data.Resize(key="x"), "exactly one"),
        (lambda: data.Resize(key="x", size=32), r"\(height, width\)"),
        (lambda: data.Resize(key="x", min_size=0), "whole number"),
        (lambda: data.ResizeSmall(key="x", smaller_size=2, method="bilinar"), "mean 'bilinear'"),
        (lambda: data.InceptionCrop(key="x", area_range=(5, 100)), "area_range"),
    ],
)
def test_bad_arguments_are_refused_at_once(make, message):
    with pytest.raises(UserError, match=message):
        make()


def test_a_tensorflow_name_gives_its_py_spelling():
    with pytest.raises(UserError, match=r"write kd\.data\.py\.InceptionCrop"):
        data.tf.InceptionCrop(key="x")
    with pytest.raises(UserError, match=r"kd\.data\.py\.Resize\(size="):
        importlib.import_module("kauldron_lite.data.tf").Resize(key="x")
    with pytest.raises(UserError, match=r"lacks kd\.data\.py\.SeqIOTask"):
        from kauldron_lite.data.tf import SeqIOTask  # noqa: F401


def test_a_tensorflow_name_in_a_config_gives_its_py_spelling():
    with konfig.imports():
        from kauldron_lite import kd
    with pytest.raises(UserError, match=r"write kd\.data\.py\.InceptionCrop"):
        konfig.resolve(kd.data.tf.InceptionCrop(key="x"))
