"""Weights that are loaded into a part of a model bring their statistics."""

import jax
import numpy as np
import pytest

from kauldron_lite import kd
from tests import toys


def state(value, *parts, size=2):
    def below(leaves):
        return jax.device_put(dict.fromkeys(parts, leaves) if parts else leaves)

    params = below({"norm": {"scale": np.full(2, value, np.float32)}})
    stats = below({"norm": {"mean": np.full(size, value, np.float32)}})
    return kd.train.TrainState(
        step=np.int32(0), params=params, collections={"batch_stats": stats}, opt_state=None
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with kd.ckpts.Checkpointer(workdir=tmp_path_factory.mktemp("run")) as checkpointer:
        checkpointer.save(state(7), step=1)
    return checkpointer.workdir


@pytest.mark.parametrize(
    "new_to_old",
    [
        {"params.teacher": "params"},
        {"params.teacher.norm": "params.norm"},
        {"params.teacher": "params", "collections.batch_stats.teacher": "collections.batch_stats"},
    ],
)
def test_a_teacher_gets_its_own_and_the_student_none(run, new_to_old, caplog):
    loader = kd.ckpts.PartialKauldronLoader(workdir=run, new_to_old=new_to_old)
    stats = loader.transform(state(0, "student", "teacher")).collections["batch_stats"]
    expected = {"student": state(0), "teacher": state(7)}
    toys.assert_same_bits(stats, {k: x.collections["batch_stats"] for k, x in expected.items()})
    assert "without" not in caplog.text


@pytest.mark.parametrize(
    ("new", "options", "warns"),
    [
        ("params.teacher", {"size": 3}, True),
        ("params.teacher", {"size": 3, "ignore_model_keys": ["**.mean"]}, False),
        ("params.teacher", {"ignore_restored_keys": ["**.mean"]}, False),
        ("params", {}, True),
    ],
)
def test_statistics_stay_fresh_only_on_request_or_with_a_warning(run, new, options, warns, caplog):
    options = dict(options)
    fresh = state(0, *new.split(".")[1:], size=options.pop("size", 2))
    loader = kd.ckpts.PartialKauldronLoader(workdir=run, new_to_old={new: "params"}, **options)
    toys.assert_same_bits(loader.transform(fresh).collections, fresh.collections)
    assert ("loaded without `collections.batch_stats" in caplog.text) == warns
    assert "matches nothing" not in caplog.text
