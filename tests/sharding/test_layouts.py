"""Which sharding each array gets, and what is refused."""

import copy
import dataclasses

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from kauldron_lite import sharding
from kauldron_lite._errors import UserError
from kauldron_lite.sharding import FIRST_DIM, REPLICATED, FSDPSharding, PathRules, ShardingStrategy
from kauldron_lite.state import LossScale, TrainState

GRID = {"data": 2, "model": -1}
ALWAYS = FSDPSharding(min_size_to_shard_mb=0)


def array(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


PARAMS = {"kernel": array(16, 8), "mlp": {"kernel": array(16, 8), "bias": array(6)}}


def specs(shardings):
    return jax.tree.map(lambda s: s.spec, shardings)


def state_specs(weights=PARAMS, optimizer=None, **options):
    opt_state = optimizer and jax.eval_shape(optimizer.init, weights)
    state = TrainState(step=0, params=weights, collections={"stats": array(8)}, opt_state=opt_state)
    return specs(ShardingStrategy(**options).state_shardings(state))


def test_by_default_everything_is_replicated():
    scale = LossScale(scale=array(), good_steps=array(), overflows=array())
    state = TrainState(
        step=array(), params=PARAMS, collections={"stats": array(8)}, opt_state=(), loss_scale=scale
    )
    strategy = ShardingStrategy()
    assert strategy.state_shardings(state) == jax.tree.map(lambda _: strategy.replicated, state)


def test_a_prefix_tree_mixes_every_kind_of_leaf():
    layout = {"kernel": lambda _: FIRST_DIM, "mlp": {"kernel": P(None, "model"), "bias": None}}
    expected = {"kernel": P("data"), "mlp": {"kernel": P(None, "model"), "bias": P()}}
    for tree in (PARAMS, flax.core.freeze(PARAMS)):
        found = state_specs(tree, mesh=GRID, params=layout, collections=FIRST_DIM)
        assert flax.core.unfreeze(found.params) == expected
        assert found.collections == {"stats": P("data")}


def test_moments_follow_their_own_parameter_through_masks_and_chains():
    adam = optax.masked(optax.scale_by_adam(), {"kernel": False, "mlp": True})
    optimizer = optax.chain(adam, optax.ema(0.9), optax.scale_by_factored_rms(True, 0.8, 0, 2))
    rules = PathRules({"kernel": ("data",), r"mlp\.kernel": (None, "model")})
    state = state_specs(optimizer=optimizer, mesh=GRID, params=rules)
    masked, ema, factored = state.opt_state
    assert masked.inner_state.nu["mlp"] == {"kernel": P(None, "model"), "bias": P()}
    assert ema.ema == state.params
    assert set(jax.tree.leaves(factored)) == {P()}


def test_the_optimizer_may_have_a_layout_of_its_own_or_be_absent():
    state = state_specs(optimizer=optax.adam(1.0), opt_state=ALWAYS)
    assert (state.params["kernel"], state.opt_state[0].mu["kernel"]) == (P(), P("data", None))
    state = state_specs(optimizer=optax.adam(1.0), params=ALWAYS, opt_state=REPLICATED)
    assert (state.params["kernel"], state.opt_state[0].mu["kernel"]) == (P("data", None), P())
    assert state_specs(opt_state=PathRules({".*mu.*": FIRST_DIM})).opt_state is None


def test_fsdp_takes_the_longest_dimension_that_divides_and_warns_if_none_does(caplog):
    weights = {"small": array(1024, 1024), "big": array(8, 1024, 1025), "odd": array(1025, 1025)}
    fsdp = FSDPSharding()
    state_specs(weights, params=fsdp)  # A run lays its state out several times.
    found = state_specs(weights, params=fsdp).params
    assert found == {"small": P(), "big": P(None, "data", None), "odd": P()}
    assert [record.args[0] for record in caplog.records] == ["odd"]


def test_rules_override_metadata_and_leave_the_rest_to_their_default():
    boxed = nn.Partitioned(array(16, 8), (None, "model"))
    weights = {"a": boxed, "b": boxed, "c": array(16, 8)}
    found = state_specs(weights, mesh=GRID, params=PathRules({"a": REPLICATED}, ALWAYS)).params
    assert found == {"a": P(), "b": P("data", "model"), "c": P("data", None)}


def elsewhere():
    return NamedSharding(Mesh(jax.devices()[:2], "x"), P())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"params": PathRules({r"mlp\.kernl": ()})}, "Did you mean 'mlp.kernel'"),
        (lambda: {"params": PathRules({"mlp": ()})}, "matches no whole path"),
        (lambda: {"params": PathRules({"kernel": ("modle",)})}, "params.kernel: .* mean 'model'"),
        (lambda: {"params": PathRules({".*bias": ("data",)})}, "params.mlp.bias .* 8 equal parts"),
        (lambda: {"params": PathRules({".*bias": (None, "data")})}, "does not fit"),
        (lambda: {"params": PathRules({"kernel": ("data", "data")})}, "each axis once"),
        (lambda: {"params": PathRules({"kernel": (), ".*": ()})}, "both .* match kernel"),
        (lambda: {"params": PathRules({"*.kernel": ()})}, "is not a pattern"),
        (lambda: {"params": {"kernel": None, "mpl": None}}, "params.mpl .* mean 'mlp'"),
        (lambda: {"params": {"kernel": None}}, "params.mlp has no sharding"),
        (lambda: {"params": "fsdp"}, "'fsdp' is not a sharding"),
        (lambda: {"params": FSDPSharding}, r"FSDPSharding\(\)"),
        (lambda: {"params": ShardingStrategy().ds}, "now called batch"),
        (lambda: {"params": elsewhere()}, "not on the strategy's devices"),
        (lambda: {"params": FSDPSharding(min_size_to_shard_mb="4")}, "0 or more"),
        (lambda: {"params": FSDPSharding(axis="fsdp")}, "no axis 'fsdp'"),
        (lambda: {"mesh": {"data": 3}}, "does not fit 8 device"),
        (lambda: {"mesh": {"data": -1, "model": -1}}, "one may be -1"),
        (lambda: {"mesh": {"data": 0}}, "whole number"),
        (lambda: {"mesh": (2, 4)}, "takes sizes"),
        (lambda: {"devices": 9}, "from 8 cpu device"),
        (lambda: {"devices": 0}, "whole number"),
        (lambda: {"devices": [0, 1]}, "distinct devices"),
        (lambda: {"devices": "abacus"}, "found none"),
        (lambda: {"ds": REPLICATED, "batch": None}, "not both"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(UserError, match=message):
        state_specs(**options())


def test_metadata_that_names_an_absent_axis_is_explained():
    init = nn.with_partitioning(nn.initializers.zeros, (None, "tp"))
    with pytest.raises(UserError, match="'tp'"), ShardingStrategy().set_global_mesh():
        jax.eval_shape(nn.Dense(8, kernel_init=init).init, jax.random.key(0), array(2, 2))


@pytest.mark.parametrize(
    ("options", "devices", "shards"),
    [
        (dict, 8, 8),
        (lambda: {"devices": "cpu", "mesh": GRID}, 8, 2),
        (lambda: {"devices": 4}, 4, 4),
        (lambda: {"devices": jax.devices()[5:7]}, 2, 2),
        (lambda: {"mesh": {"model": 8}}, 8, 1),
        (lambda: {"mesh": jax.make_mesh((4, 2), ("x", "y"))}, 8, 4),
        (lambda: {"mesh": GRID, "batch": P(("data", "model"))}, 8, 8),
        (lambda: {"ds": REPLICATED}, 8, 1),
    ],
)
def test_a_batch_is_split_over_the_data_axis(options, devices, shards):
    strategy = dataclasses.replace(ShardingStrategy(**options()))
    assert (len(strategy._device_list), strategy.num_batch_shards) == (devices, shards)
    assert strategy.platform == "cpu"
    assert set(strategy.device_mesh.axis_types) == {AxisType.Auto}
    steps = np.arange(3 * 16 * 2).reshape(3, 16, 2)
    one, stacked = strategy.put_batch(steps[0]), strategy.put_batch(steps, stacked=True)
    assert one.addressable_data(0).shape == (16 // shards, 2)
    assert stacked.addressable_data(0).shape == (3, 16 // shards, 2)
    np.testing.assert_array_equal(stacked, steps)


def test_scalars_and_sizes_that_do_not_divide_are_replicated():
    found = ShardingStrategy().batch_shardings({"x": array(8, 3), "y": array(5, 8), "z": 1.0})
    assert specs(found) == {"x": P("data"), "y": P(), "z": P()}


@pytest.mark.parametrize("devices", [1, 2, 4])
def test_evaluation_counts_the_remainder(devices):
    strategy = ShardingStrategy(devices=devices)
    batches = list(strategy.global_batches(np.array(x) for x in ([0, 0], [], [0, 0], [10])))
    assert [batch.tolist() for batch in batches] == [[0, 0], [0, 0], [10]]
    assert batches[0].is_fully_replicated == (devices != 2)


@pytest.mark.parametrize("transform", [jax.jit, lambda function: function])
def test_constraints_mean_the_mesh_in_use(transform):
    @jax.jit
    def layer(x):
        return sharding.with_sharding_constraint(x, {"a": FIRST_DIM, "b": P(None, "model")})

    for devices in (jax.devices()[:4], jax.devices()[4:]):
        strategy = ShardingStrategy(devices=devices, mesh=GRID)

        def model(x, strategy=strategy):
            with strategy.set_global_mesh():
                return layer({"a": x, "b": x}), sharding.with_sharding_constraint(x[:3], FIRST_DIM)

        split, odd = transform(model)(strategy.put_replicated(np.ones((4, 4))))
        assert split["a"].sharding == NamedSharding(strategy.device_mesh, P("data"))
        assert split["b"].addressable_data(0).shape == (4, 2)
        assert odd.is_fully_replicated
    assert jax.sharding.get_abstract_mesh().empty


def test_outside_a_strategy_the_constants_mean_all_devices():
    placed = sharding.device_put(
        {"x": np.arange(8), "step": 3}, copy.deepcopy({"x": FIRST_DIM, "step": REPLICATED})
    )
    assert [shard.data.item() for shard in placed["x"].addressable_shards] == list(range(8))
    assert [shard.data.item() for shard in placed["step"].addressable_shards] == [3] * 8
    for value in (jnp.arange(8), array(8)):
        assert sharding.with_sharding_constraint(value, FIRST_DIM).sharding == placed["x"].sharding
