"""Beside 16-bit weights an optimizer works as it does beside float32 ones."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from kauldron_lite import kd
from tests import toys
from tests.numbers import public

BFLOAT16 = kd.train.Precision(param_dtype="bfloat16")
OURS = {
    "decay_to_init": optax.chain(kd.optim.decay_to_init(0.1), optax.adam(0.01)),
    "ema_params": optax.chain(optax.sgd(0.01), kd.optim.ema_params(decay=0.998)),
    "named_chain": kd.optim.named_chain(adam=optax.adam(0.01)),
    "partial_updates": kd.optim.partial_updates(optax.adam(0.01), kd.optim.select("w")),
    "scale_by_layer": optax.chain(optax.adam(0.01), kd.optim.scale_by_layer(0.5, "w")),
    "switch_at": kd.optim.switch_at(1, before=optax.adam(0.1), after=optax.adam(0.2)),
}
OF_OPTAX = {
    "adafactor": optax.adafactor(0.01),
    "apply_every": optax.chain(optax.sgd(0.01), optax.apply_every(2)),
    "apply_if_finite": optax.apply_if_finite(optax.adamw(0.01), 3),
    "ema": optax.chain(optax.ema(0.999), optax.sgd(0.01)),
    "inject_hyperparams": optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.1, 0, 9)),
    "MultiSteps": optax.MultiSteps(optax.adam(0.01), 2),
    "reduce_on_plateau": optax.chain(optax.sgd(0.01), optax.contrib.reduce_on_plateau()),
    "schedule_free": optax.contrib.schedule_free_adamw(0.01),
}


def scalar(optimizer, steps, **fields):
    fields = {"precision": BFLOAT16, "optimizer": optimizer, "num_train_steps": steps} | fields
    return toys.scalar_trainer([1], **fields)


def test_every_transformation_of_ours_is_tried():
    found = {x.__name__ for x in public.callables([kd.optim])}
    assert found - {"select", "exclude", "UseEmaParams"} == set(OURS)


@pytest.mark.parametrize("name", OURS | OF_OPTAX)
def test_the_state_is_that_of_float32_weights(name):
    optimizer = (OURS | OF_OPTAX)[name]
    expected = jax.eval_shape(optimizer.init, {"w": np.float32(1)})
    for dtype in "bfloat16", "float16":
        trainer = scalar(optimizer, 1, precision=kd.train.Precision(param_dtype=dtype))
        assert trainer.context_specs.updates["w"].dtype == dtype  # It traces an update.
        assert jax.tree.map(
            lambda a, b: a.dtype == b.dtype, trainer.state_specs.opt_state, expected
        ) == jax.tree.map(lambda _: True, expected)


def test_a_slow_average_keeps_moving():
    to_five = optax.sgd(lambda count: jnp.where(count == 0, -4.0, 0.0))
    average = kd.optim.ema_params(decay=0.998, debias=False)
    state, _ = scalar(optax.chain(to_five, average), 500).train()
    assert (state.params["w"], state.params["w"].dtype) == (5, jnp.bfloat16)
    assert state.opt_state[1].ema_params["w"] == pytest.approx(5 - 4 * 0.998**500, rel=1e-4)


def test_an_average_that_is_asked_to_be_coarse_says_what_follows(caplog):
    kd.optim.ema_params(decay=0.9, accumulator_dtype="bfloat16")
    assert "in bfloat16 stops moving once it is within about 3.9% of the weights" in caplog.text


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class OwnStep(kd.train.TrainStep):
    def _step(self, state, batch):
        context = kd.train.Context.from_state_and_batch(state=state, batch=batch)
        grads, context = self.backward(context)
        updates, opt_state = self.optimizer.update(grads, state.opt_state, params=state.params)
        params = jax.tree.map(jnp.add, state.params, updates)
        return state.replace(params=params, opt_state=opt_state), context


@pytest.mark.parametrize("kind", ["plain", "subclass", "multi_optimizer"])
def test_adam_keeps_its_hyperparameters_in_every_kind_of_step(kind):
    """In bfloat16, 0.999 is 1, and Adam's correction divides 0 by 0."""
    adam, fields = optax.inject_hyperparams(optax.adam)(0.125), {}
    if kind == "subclass":
        fields = {"trainstep": OwnStep()}
    elif kind == "multi_optimizer":
        adam = kd.contrib.train.multi_optimizer(value=adam)
        fields = {"trainstep": kd.contrib.train.MultiTrainStep()}
    state, _ = scalar(adam, 4, **fields).train()
    assert state.params["w"] == 0.5
    assert optax.tree.get(state.opt_state, "nu")["w"] == pytest.approx(1 - 0.999**4, rel=1e-4)


def test_float16_does_not_lose_adams_epsilon():
    precision = kd.train.Precision(param_dtype="float16")
    trainer = toys.scalar_trainer([0], optimizer=optax.adam(0.1), precision=precision)
    assert trainer.train()[0].params["w"] == 1


def test_weights_that_are_frozen_after_clipping_get_no_warning(capsys):
    scalar(optax.chain(optax.clip_by_global_norm(1.0), optax.set_to_zero()), 1).train()
    assert "Warning" not in capsys.readouterr().out


def test_it_says_that_small_updates_are_rounded_away(capsys):
    state, _ = scalar(optax.sgd(0.001), 300).train()
    assert state.params["w"] == 1
    warning = "`params.w` is trained in bfloat16, where an update below about 1/256 of a weight"
    assert capsys.readouterr().out.count(warning) == 1
    state, _ = scalar(optax.sgd(0.001), 300, precision="bfloat16").train()
    assert state.params["w"] == pytest.approx(0.7, abs=1e-5)
    assert "Warning" not in capsys.readouterr().out


@pytest.mark.parametrize(("dtype", "is_lost"), [(jnp.bfloat16, True), (jnp.float32, False)])
def test_it_says_so_if_merging_rounds_an_adapter_away(dtype, is_lost, caplog):
    adapter = {"a": np.full((2, 1), 1e-4), "b": np.ones((1, 2))}
    params = {"head": {"kernel": np.ones((2, 2), dtype), "lora": adapter}}
    kd.nn.Lora(toys.Mlp(), layers="head").merge(params)
    assert ("rounds 100% of the adapters' change away" in caplog.text) == is_lost


class FrozenHalf(toys.Scalar):
    @nn.compact
    def __call__(self, x):
        return super().__call__(x) * self.param("base", lambda _: jnp.bfloat16(2))


def test_frozen_16_bit_weights_get_no_gradient_and_no_warning(capsys):
    norms = []
    optimizer = kd.optim.partial_updates(optax.sgd(0.25), kd.optim.select("w"))
    watch = toys.callback(on_step_end=lambda ctx: norms.append(ctx.grad_norm))
    fields = {"model": FrozenHalf(), "precision": "float32", "callbacks": {"watch": watch}}
    state, _ = scalar(optimizer, 1, **fields).train()
    assert (state.params, norms) == ({"w": 0.5, "base": 2}, [2])
    assert "Warning" not in capsys.readouterr().out


def test_the_state_is_sharded_as_its_weights_are():
    strategy = kd.sharding.ShardingStrategy(params=kd.sharding.FSDPSharding(min_size_to_shard_mb=0))
    specs = toys.trainer(precision=BFLOAT16, sharding=strategy).state_specs
    weight, moment = (x["hidden"]["kernel"] for x in (specs.params, specs.opt_state[0].nu))
    assert not weight.sharding.is_fully_replicated
    assert (moment.dtype, moment.sharding) == (jnp.float32, weight.sharding)
