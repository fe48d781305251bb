"""Transforms round, keep values apart or say so, and heed their options."""

import dataclasses
import itertools
import pickle

import jax.numpy as jnp
import numpy as np
import pytest

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from tests.numbers import public

IMAGE = np.random.default_rng(0).uniform(0, 255, (6, 8, 1)).astype(np.float32)
# The fields to make each with, and another value for each option.
SAMPLES = {
    kd.data.Cast: ({"dtype": "float32"}, {"dtype": "float64"}),
    kd.data.CenterCrop: ({"shape": (6, 8, 1)}, {"shape": (2, 2, 1)}),
    kd.data.Gather: ({"axis": 0, "indices": range(6)}, {"axis": 1, "indices": [0]}),
    kd.data.InceptionCrop: (
        {"resize_size": (6, 8)},
        {"resize_size": (2, 2), "resize_method": "nearest", "area_range": (1, 1)},
    ),
    kd.data.RandomCrop: ({"shape": (6, 8, 1)}, {"shape": (2, 2, 1)}),
    kd.data.RandomFlipLeftRight: ({}, {}),
    kd.data.RandomFlipUpDown: ({}, {}),
    kd.data.Rearrange: (
        {"pattern": "(a b) w c -> (b a) w c", "axes_lengths": {"a": 1}},
        {"pattern": "(a b) w c -> w (b a) c", "axes_lengths": {"a": 2}},
    ),
    kd.data.Resize: (
        {"size": (3, 4)},
        {"size": (2, 2), "min_size": 2, "max_size": 5, "method": "cubic", "antialias": False},
    ),
    kd.data.ResizeSmall: ({"smaller_size": 3}, {"smaller_size": 2, "method": "nearest"}),
    kd.data.ValueRange: (
        {"in_vrange": (0, 100), "vrange": (0, 100)},
        {"vrange": (0, 1), "in_vrange": (0, 50), "dtype": "uint8", "clip_values": False},
    ),
}
each = pytest.mark.parametrize("cls", SAMPLES, ids=public.name_of)
DTYPES = ["uint8", "int8", "int16", "int32", "int64", "float16", jnp.bfloat16, "float32", "float64"]


def apply(transform, array):
    example = {"x": np.asarray(array)}
    if hasattr(transform, "map"):
        return transform.map(example)["x"]
    return transform.random_map(example, np.random.default_rng(0))["x"]


def test_every_public_transform_of_arrays_has_a_sample():
    bases = kd.data.ElementWiseTransform, kd.data.ElementWiseRandomTransform
    assert set(public.subclasses(*bases)) == set(SAMPLES)


@each
def test_each_option_has_an_effect(cls):
    fields, options = SAMPLES[cls]
    assert {x.name for x in dataclasses.fields(cls)} == {"key", *options}
    changes = [{}, *({name: value} for name, value in options.items())]
    changes = [x | {"size": None} if x.keys() & {"min_size", "max_size"} else x for x in changes]
    results = {pickle.dumps(apply(cls(key="x", **fields | x), IMAGE)) for x in changes}
    assert len(results) == len(changes)


def test_options_that_would_have_no_effect(caplog):
    kd.data.InceptionCrop(key="x", resize_method="nearest")
    assert "resize_method has no effect without a resize_size" in caplog.text
    with pytest.raises(UserError, match="gives two results one name"):
        kd.data.Cast(key={"a": "c", "b": "c"}, dtype="int32")


@each
def test_a_plain_image_keeps_its_value(cls):
    for value in range(1, 100, 7):
        found = apply(cls(key="x", **SAMPLES[cls][0]), np.full((6, 8, 1), value, np.uint8))
        np.testing.assert_allclose(found, value, rtol=1e-6)


def test_a_resized_mask_is_rounded_and_does_not_grow():
    crop, mask = kd.data.InceptionCrop(key="x", resize_size=(16, 16)), IMAGE > 200
    assert (apply(crop, mask) == (apply(crop, np.float32(mask)) > 0.5)).all()


def test_value_range_rounds_to_the_nearest(caplog):
    to_bytes = kd.data.ValueRange(key="x", in_vrange=(0, 1), vrange=(0, 255), dtype=np.uint8)
    assert apply(to_bytes, [0.999, 0.001, 0.003]).tolist() == [255, 0, 1]
    to_bools = kd.data.ValueRange(key="x", vrange=(0, 1), dtype=bool)
    assert apply(to_bools, np.uint8([1, 254])).tolist() == [False, True]
    assert not caplog.messages


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16])
@pytest.mark.parametrize("vrange", [(0, 1), (-1, 1), (1, 0), (-0.3, 7)])
def test_value_range_there_and_back_is_the_identity(dtype, vrange):
    ends = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = np.arange(ends[0], ends[1] + 1).astype(dtype)
    there = kd.data.ValueRange(key="x", in_vrange=ends, vrange=vrange)
    back = kd.data.ValueRange(key="x", in_vrange=vrange, vrange=ends, dtype=dtype)
    np.testing.assert_array_equal(apply(back, apply(there, values)), values, strict=True)


def test_value_range_keeps_times_apart():
    start = 1_700_000_000
    scale = kd.data.ValueRange(key="x", in_vrange=(start, start + 4), vrange=(0, 1))
    assert apply(scale, start + np.arange(5)).tolist() == [0, 0.25, 0.5, 0.75, 1]


@pytest.mark.parametrize(
    ("old", "new"), list(itertools.product(DTYPES, DTYPES)), ids=public.name_of
)
def test_a_cast_warns_exactly_if_it_changes_a_whole_number(old, new, caplog):
    for number in 100, -1, 200, 257, 2049, 70_000, 2**24 + 1, 2**53 + 1:
        with np.errstate(over="ignore"):
            values = np.array([number]).astype(old)
        if np.isfinite(values).all():
            caplog.clear()
            found = apply(kd.data.Cast(key="x", dtype=new), values)
            assert found.dtype == new
            assert bool(caplog.messages) == (found.item() != values.item()), number


@pytest.mark.parametrize(
    ("transform", "values", "message"),
    [
        (kd.data.Cast(key="x", dtype="uint8"), [0.999], "0.999 becomes 0 in uint8"),
        (kd.data.Cast(key="x", dtype="int32"), [np.nan], "nan becomes"),
        (kd.data.Cast(key="x", dtype="float16"), [0.5, 1e5], "100000.0 becomes inf"),
        (kd.data.ValueRange(key="x", vrange=(0, 510), dtype="uint8"), [200], "400.0 becomes"),
        (kd.data.ValueRange(key="x", vrange=(0, 1)), [4095], "4095 is clipped to 255"),
    ],
)
def test_other_losses_are_pointed_out_once(transform, values, message, caplog):
    apply(transform, values), apply(transform, values)
    (warning,) = caplog.messages
    assert warning.startswith(f"{type(transform).__name__} of ['x']: {message}")


def test_what_is_meant_passes_in_silence(caplog):
    apply(kd.data.Cast(key="x", dtype=jnp.bfloat16), [0.1, 257.0, np.nan, np.inf])
    apply(kd.data.Cast(key="x", dtype=bool), [0, 1, 255])
    apply(kd.data.ValueRange(key="x", in_vrange=(0, 255), vrange=(0, 1)), [4095])
    assert apply(kd.data.Cast(key="x", dtype="int32"), ["12"]) == 12
    assert not caplog.messages
