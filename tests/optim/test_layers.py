import jax
import numpy as np
import optax
import pytest

from kauldron_lite import optim
from kauldron_lite._errors import UserError

ONE = np.ones(2, np.float32)
STACK = {"embed": ONE, "blocks": {"kernel": np.ones((3, 2, 2)), "bias": np.ones((3, 2))}}


def updates_of(optimizer, params):
    return jax.jit(optimizer.update)(params, optimizer.init(params), params)[0]


def test_a_frozen_layer_still_counts():
    params = {name: {"w": ONE} for name in ("embeddings", "layer_2", "layer_10", "head")}
    chain = optim.named_chain(sgd=optax.sgd(1.0), depth=optim.scale_by_layer(0.5))
    found = updates_of(optim.partial_updates(chain, optim.exclude("layer_10")), params)
    assert [found[name]["w"][0] for name in params] == [-0.125, -0.25, 0, -1]


def test_a_stack_is_a_layer_for_each_row():
    found = updates_of(optim.scale_by_layer(0.5, ["embed", "blocks"], stacked="blocks"), STACK)
    assert found["embed"].tolist() == [0.0625] * 2
    for x in found["blocks"].values():
        np.testing.assert_allclose(x.reshape(3, -1).mean(1), [0.125, 0.25, 0.5], 1e-6)


def test_bad_settings():
    with pytest.raises(UserError, match="'embeddings' matches no weight"):
        optim.scale_by_layer(0.5).init(STACK)
    with pytest.raises(UserError, match="decay must be a number from 0 to 1"):
        optim.scale_by_layer(2.0)
    with pytest.raises(UserError, match="stacked must be None or 'embed'"):
        optim.scale_by_layer(0.5, "embed", stacked="blocks")
    with pytest.raises(UserError, match="The weights of all share no first axis"):
        optim.scale_by_layer(0.5, "all", stacked="all").init({"all": STACK})
