import dataclasses
import importlib
import sys
import types

import grain
import jax
import numpy as np
import pytest

import kauldron_lite.kd
from kauldron_lite import compat
from kauldron_lite._errors import UserError
from kauldron_lite.compat import _paths


def test_it_is_never_implicit_and_refuses_the_real_kauldron(monkeypatch):
    assert importlib.util.find_spec("kauldron") is None
    monkeypatch.setitem(sys.modules, "kauldron", types.ModuleType("kauldron"))
    with pytest.raises(UserError, match=r"real Kauldron has been imported.*before anything"):
        compat.install()


def test_a_second_call_does_nothing(installed):
    from kauldron import kd

    before = [*sys.meta_path]
    compat.install()
    assert sys.meta_path == before and kd.train.Trainer is kauldron_lite.kd.train.Trainer


def test_every_name_leads_somewhere_and_none_leaks(installed):
    for path in sorted(_paths.MODULES):
        module = importlib.import_module(path)
        assert all(getattr(module, name) is not None for name in dir(module)), path
    from kauldron import kd
    from kauldron.metrics import base_state

    assert base_state.State is kd.metrics.State and kd.nn is sys.modules["kauldron.modules"]
    assert set(kauldron_lite.kd.__all__) < set(dir(kd))
    assert not hasattr(kauldron_lite.kd, "kdash") and not hasattr(kauldron_lite.kd.nn, "VIT_SIZES")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("from kauldron import kd; kd.data.tf.SampleFromDatasets", "Use kd.data.py.Mix"),
        ("from kauldron import kd; kd.from_xid", r"Use kd.export.load"),
        ("from kauldron.metrics import LpipsVgg", "no kauldron.metrics.LpipsVgg. There is no equ"),
        ("from kauldron.metrics.base import Metrc", "Did you mean 'Metric'"),
        ("import kauldron.main", "kauldron-lite train --compat"),
        ("import kauldron.losses.simple", "take its names from kauldron.losses"),
        ("import kauldron.train.Trainer", "from kauldron.train import Trainer"),
        ("from xmanager import xm_local", "no xmanager.xm_local"),
    ],
)
def test_what_is_absent_says_what_to_use(code, message, installed):
    with pytest.raises((AttributeError, ImportError), match=message):
        exec(code)


def test_shardings_are_jaxs(installed):
    from kauldron import kd

    assert jax.device_put(np.ones(16), kd.sharding.REPLICATED).is_fully_replicated
    assert kd.sharding.FIRST_DIM.shard_shape((16, 3)) == (16 // jax.device_count(), 3)


def test_helpers(installed):
    from kauldron import kd, ktyping
    from kauldron.ktyping import array_type_meta
    from kauldron.utils import immutabledict, utils

    @dataclasses.dataclass(frozen=True)
    class Holder:
        table: dict

    immutabledict.freeze_dict_attrs(holder := Holder({1: "a"}), ["table"])
    assert {holder: 1}[holder] and holder.table == {1: "a"}
    assert list(utils.enum_iter("abc", init_step=1, total_steps=3)) == [(1, "a"), (2, "b")]
    assert array_type_meta.is_array_type(hint := ktyping.TfFloat["*b n"])
    assert hint.shape_spec == "*b n" and isinstance(np.ones(2), hint)
    context = kd.train.Context(step=0, batch={"x": 1})
    model = kd.nn.Mlp(inputs="batch.x", num_classes=2)
    assert kd.data.utils.get_model_inputs(model, context) == ((), {"inputs": 1})


def test_tensorflows_spellings_and_grains_apply(installed):
    from kauldron import kd

    steps = [kd.data.tf.Resize(key="x", height=1, width=2), kd.data.py.RandomFlipUpDown(key="x")]
    ds = grain.MapDataset.source([{"x": np.arange(8.0).reshape(2, 4, 1)}]).seed(0).apply(steps)
    assert ds[0]["x"].ravel().tolist() == [2.5, 4.5]
    assert kd.data.tf.Tfds("mnist", split="test", cache=True).shuffle
    with pytest.raises(UserError, match="checkpoint=False"):
        kd.data.tf.Tfds("mnist", split="test", checkpoint=False)


def test_rand_augment_has_the_policy_of_the_model_garden(installed):
    from kauldron import kd

    image = np.random.default_rng(0).integers(20, 200, (48, 48, 3), np.uint8)
    fields = {"image_key": "x", "magnitude": 5, "translate_const": 20, "cutout_const": 8}
    augment = kd.contrib.data.RandAugment(**fields, num_layers=1)
    results = [augment({"x": image}, np.random.default_rng(seed))["x"] for seed in range(300)]
    shifted = np.concatenate([image[10:], np.full_like(image[:10], 128)])
    for expected in (
        255 - image,
        image & 0b11000000,
        np.where(image < 128, image, 255 - image),
        np.where(image < 128, image + 55, image),
        shifted,
    ):
        assert any((x == expected).all() for x in results)
    assert any((x != image).any(-1).sum() == 8 * 8 for x in results)  # Cutout
    with pytest.raises(UserError, match="uint8"):
        augment({"x": image / 255}, np.random.default_rng(0))


def test_a_mix_says_that_the_epochs_of_its_parts_do_not_count(installed, caplog):
    from kauldron import kd

    parts = [kd.data.py.DataSource([{"x": x}], shuffle=False, num_epochs=1) for x in (1, 2)]
    mix = kd.data.py.Mix(parts, shuffle=False, num_epochs=2, num_workers=0, seed=0)
    assert [example["x"] for example in mix] == [1, 2, 1, 2]
    assert caplog.text.count("num_epochs=1 on Mix.datasets") == 2
