import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from kauldron_lite._errors import UserError
from kauldron_lite.optim import (
    UseEmaParams,
    decay_to_init,
    ema_params,
    exclude,
    named_chain,
    partial_updates,
    select,
)
from kauldron_lite.state import TrainState


def weights(dtype=jnp.float32):
    return {
        "body": {"bias": jnp.array([0.5], dtype), "kernel": jnp.array([1, -2], dtype)},
        "head": {"bias": jnp.array([-1], dtype), "kernel": jnp.array([3, 0.25], dtype)},
    }


def train(optimizer, params, steps=4, **extra):
    """Minimises the squared weights in a device loop, which donates and needs stable types."""

    def step(_, carry):
        params, opt_state = carry
        updates, opt_state = optimizer.update(params, opt_state, params, **extra)
        return optax.apply_updates(params, updates), opt_state

    loop = jax.jit(lambda carry: jax.lax.fori_loop(0, steps, step, carry), donate_argnums=0)
    params, opt_state = loop((params, optimizer.init(params)))
    return TrainState(step=steps, params=params, collections={}, opt_state=opt_state)


def flat(tree):
    return np.concatenate(jax.tree.leaves(tree))


def test_a_chain_has_the_values_and_state_recorded_from_kauldron():
    optimizer = named_chain(
        adam=optax.scale_by_adam(),
        decay=decay_to_init(0.5, mask=exclude("bias")),
        lr=optax.scale(-0.1),
        ema=ema_params(decay=0.3),
    )
    state = train(optimizer, weights())
    params = [0.11291812, 0.63264394, -1.6304126, -0.603942, 2.629866, -0.06966574]
    average = [0.15180543, 0.6682931, -1.6665208, -0.64478, 2.666085, -0.04444153]
    assert_allclose(flat(state.params), params, atol=1e-5)
    assert_allclose(flat(UseEmaParams().transform(state).params), average, atol=1e-5)
    assert list(state.opt_state) == ["adam", "decay", "lr", "ema"]
    assert state.opt_state["ema"].count == 4
    assert flat(state.opt_state["decay"].inner_state.init_params).tolist() == [1, -2, 3, 0.25]


def test_frozen_weights_keep_their_bits_and_have_no_state():
    frozen = np.array([-0.0, 0.0, 1e-42, 0.1, np.inf], np.float32)
    adamw = optax.adamw(0.1, weight_decay=0.1)
    state = train(partial_updates(adamw, select("head")), weights() | {"body": jnp.array(frozen)})
    assert state.params["body"].tobytes() == frozen.tobytes()
    assert_allclose(flat(state.params["head"]), [-0.57105047, 2.48899, -0.09488555], atol=1e-5)
    assert jax.tree.leaves(state.opt_state.inner_states["freeze"]) == []
    assert state.opt_state.inner_states["train"].inner_state[0].mu["body"] == optax.MaskedNode()


def test_negative_zero_also_survives_outside_jit():
    params = {"body": jnp.array(-0.0), "head": jnp.array(1.0)}
    optimizer = partial_updates(optax.sgd(1), {"body": False, "head": True})
    updates, _ = optimizer.update(params, optimizer.init(params))
    assert np.signbit(optax.apply_updates(params, updates)["body"])


@pytest.mark.parametrize(("accumulator", "expected"), [(None, "float32"), ("bfloat16", "bfloat16")])
def test_extra_arguments_pass_through_and_types_stay(accumulator, expected):
    scale = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda updates, state, _, *, by: (optax.tree.scale(by, updates), state)
    )
    chain = named_chain(
        decay=decay_to_init(0.0),
        scale=scale,
        ema=ema_params(decay=0.25, accumulator_dtype=accumulator),
    )
    state = train(partial_updates(chain, select("head")), weights(jnp.bfloat16), 1, by=-0.5)
    assert state.params["head"]["bias"] == -0.5
    ema = state.opt_state.inner_states["train"].inner_state["ema"]
    assert ema.ema_params["head"]["bias"].dtype == expected
    swapped = UseEmaParams(partial_ok=True).transform(state).params
    assert swapped["head"]["bias"].dtype == jnp.bfloat16


def test_the_average_covers_trained_weights_only():
    chain = named_chain(sgd=optax.sgd(0.5), ema=ema_params(decay=0.75, debias=False))
    state = train(partial_updates(chain, {"body": False, "head": True}), weights(), steps=2)
    params = UseEmaParams(partial_ok=True).transform(state).params
    share = 0.75 * (0.75 * 1 + 0.25 * 0.5) + 0.25 * 0.25
    assert flat(params).tolist() == [0.5, 1, -2, -share, 3 * share, 0.25 * share]
    with pytest.raises(UserError, match=r"'body' has no average.*partial_ok=True"):
        UseEmaParams().transform(state)


def test_one_of_several_averages_is_chosen_by_path():
    slow, fast = ema_params(decay=1, debias=False), ema_params(decay=0)
    state = train(optax.chain(optax.sgd(0.5), named_chain(slow=slow, fast=fast)), jnp.ones(()), 1)
    assert UseEmaParams(ema_params_transform="[1].slow").transform(state).params == 1
    assert UseEmaParams(ema_params_transform="[1].fast").transform(state).params == 0.5
    with pytest.raises(UserError, match=r"one of \['\[1\].slow', '\[1\].fast'\]"):
        UseEmaParams().transform(state)
    with pytest.raises(UserError, match=r"Did you mean '\[1\].fast'"):
        UseEmaParams(ema_params_transform="fast").transform(state)
    with pytest.raises(UserError, match="at the end of the optimizer"):
        UseEmaParams().transform(state.replace(opt_state=()))
    with pytest.raises(UserError, match="of an evaluator"):
        UseEmaParams().transform(state.replace(opt_state=None))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: named_chain(adam=optax.adam), "'adam' must be an Optax transformation"),
        (lambda: partial_updates(select("head"), optax.sgd(1)), "must be an Optax transformation"),
        (lambda: partial_updates(optax.sgd(1), "head").init(weights()), "tree of bools"),
        (lambda: partial_updates(optax.sgd(1), None).init(weights()), "tree of bools"),
        (lambda: partial_updates(optax.sgd(1), select([])).init(weights()), "freezes every"),
        (lambda: ema_params(decay=999), "from 0 to 1"),
        (lambda: ema_params(decay=0.9).update({}, None), "needs the weights"),
        (lambda: decay_to_init(0.1).update({}, None), "needs the weights"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(UserError, match=message):
        mistake()
