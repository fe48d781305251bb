"""The CPU's rewrite of convolutions, against XLA's own handling of them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.extend.core import jaxpr_as_fun
from jax.sharding import PartitionSpec

from kauldron_lite import kd
from kauldron_lite.step import _convolutions, is_slow_in_loop, operations
from tests import toys

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="it is for the CPU")

LAST = ("NHWC", "HWIO", "NHWC")
IMAGES, FILTERS = (7, 6, 5, 2), (3, 2, 2, 4)
# The shapes of the images and the filters, and what else differs from a plain convolution.
FORMS = {
    "plain": (IMAGES, FILTERS, {}),
    "strided": (IMAGES, FILTERS, {"window_strides": (2, 3), "padding": "VALID"}),
    "dilated": (IMAGES, FILTERS, {"rhs_dilation": (2, 1)}),
    "transposed": (IMAGES, FILTERS, {"lhs_dilation": (2, 2), "padding": ((2, 1), (1, 1))}),
    "cropped": (IMAGES, FILTERS, {"padding": ((-1, 2), (0, -1))}),
    "grouped": ((7, 6, 5, 4), FILTERS, {"feature_group_count": 2}),
    "channels first": ((7, 2, 6, 5), (4, 2, 3, 2), {"dimension_numbers": None}),
    "shuffled": ((5, 2, 7, 6), (2, 4, 3, 2), {"dimension_numbers": ("WCNH", "IOHW", "CWHN")}),
    "1-D": ((7, 2, 9), (4, 2, 3), {"dimension_numbers": None}),
    "3-D": ((3, 2, 4, 3, 4), (4, 2, 2, 2, 3), {"dimension_numbers": None}),
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Seven examples make several blocks and a rest."""
    monkeypatch.setattr(_convolutions, "_POSITIONS_A_BLOCK", 60)


def problem(form, dtype=np.float32):
    """A loss and its arguments. They are small integers, so that no sum is rounded."""
    *shapes, options = FORMS[form]
    strides = (1,) * (len(shapes[0]) - 2)
    options = {"window_strides": strides, "padding": "SAME", "dimension_numbers": LAST} | options
    rng = np.random.default_rng(0)

    def loss(operands):
        return jnp.square(lax.conv_general_dilated(*operands, **options)).sum(dtype=np.float32)

    return loss, [rng.integers(-1, 2, shape).astype(dtype) for shape in shapes]


def rewritten(function, operands):
    traced = _convolutions.with_fast_convolutions(
        jax.make_jaxpr(function)(operands), in_blocks=True
    )
    return jax.jit(jaxpr_as_fun(traced))


def assert_same(function, operands):
    fast, plain = rewritten(function, operands)(*operands), jax.jit(function)(operands)
    for ours, theirs in zip(fast, jax.tree.leaves(plain), strict=True):
        assert np.any(theirs)
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("form", FORMS)
def test_values_and_gradients_are_the_same(form):
    loss, operands = problem(form)
    assert_same(jax.value_and_grad(loss), operands)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_gradient_in_half_precision_is_rounded_once(dtype):
    loss, operands = problem("plain", dtype)
    exact = jax.jit(jax.grad(loss))([np.float32(x) for x in operands])
    for ours, theirs in zip(rewritten(jax.grad(loss), operands)(*operands), exact, strict=True):
        np.testing.assert_array_equal(ours, theirs.astype(dtype), strict=True)


def test_second_derivatives_forward_mode_and_recomputation():
    loss, operands = problem("strided")
    slopes = jax.grad(jax.checkpoint(loss))

    def derivatives(operands):
        reverse = jax.grad(lambda x: jnp.square(slopes(x)[0]).sum())(operands)
        return reverse, jax.jvp(slopes, [operands], [operands])[1]

    assert_same(derivatives, operands)


def test_xla_is_left_with_one_layout_inside_a_loop():
    loss, operands = problem("channels first")

    def descend(operands):
        return lax.fori_loop(0, 9, lambda _, x: jax.grad(loss)(x), operands)

    text = rewritten(descend, operands).lower(*operands).compile().as_text()
    assert set(re.findall(r"dim_labels=([\w>-]+)", text)) == {"b01f_01io->b01f"}


def test_what_is_left_as_it_is_stays_out_of_loops():
    def is_slow(function, operands):
        return is_slow_in_loop(operations(jax.make_jaxpr(function)(operands)), "cpu")

    loss, operands = problem("plain")
    mesh = jax.sharding.Mesh(jax.devices()[:1], "x")
    by_hand = jax.shard_map(loss, mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec())
    assert not is_slow(jax.grad(loss), operands)
    assert is_slow(*problem("grouped"))
    assert is_slow(by_hand, operands)
    assert_same(by_hand, operands)


@pytest.mark.parametrize(("devices", "microbatches"), [(1, 1), (1, 2), (2, 1)])
def test_a_run_agrees_with_the_plain_step(devices, microbatches, monkeypatch):
    monkeypatch.setattr(_convolutions, "_POSITIONS_A_BLOCK", 12)
    trainer = toys.trainer(
        model=toys.Cnn(),
        optimizer=optax.sgd(0.1),
        num_train_steps=4,
        num_microbatches=microbatches,
        sharding=kd.sharding.ShardingStrategy(devices=devices),
    )
    state = trainer.init_state()
    for _, batch in zip(range(4), trainer.train_ds, strict=False):
        state, _ = trainer.trainstep.step(state, batch)
    toys.assert_close(trainer.train()[0].params, state.params, 1e-6)
