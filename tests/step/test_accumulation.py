import argparse

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from kauldron_lite import kd, kontext
from tests import toys


def masked_trainer(x, mask, **fields):
    data = {"x": np.float32(x), "mask": np.array(mask, bool)}
    return toys.scalar_trainer(
        [],
        train_ds=toys.pipeline(data, batch_size=2),
        train_losses={"value": kd.losses.Value(values="preds", mask="batch.mask")},
        num_microbatches=2,
        **fields,
    )


def first_backward(trainer):
    context = kd.train.Context.from_state_and_batch(
        state=trainer.init_state(), batch=next(iter(trainer.train_ds))
    )
    return jax.jit(trainer.trainstep.backward)(context)


def test_tokens_count_and_not_microbatches():
    grads, context = first_backward(masked_trainer([[4, 9, 9], [0, 0, 0]], [[1, 0, 0], [1, 1, 1]]))
    assert (context.loss_total, grads["w"]) == (1.0, 1.0)


def test_an_empty_microbatch_changes_nothing_and_an_empty_step_is_zero(tmp_path):
    trainer = masked_trainer(
        [[3], [9], [9], [9]], [[1], [0], [0], [0]], num_train_steps=2, workdir=tmp_path
    )
    assert trainer.train()[0].params["w"] == 1 - 3
    assert [row["losses/total"] for row in toys.rows(tmp_path)] == [3, 0]


class Gated(nn.Module):
    """Also predicts a differentiable mask, and returns a value with its batch axis second."""

    x: kontext.Key = "batch.x"

    @nn.compact
    def __call__(self, x):
        logits = nn.Dense(3)(nn.tanh(nn.Dense(8)(x)))
        return {"logits": logits, "gate": nn.sigmoid(nn.Dense(3)(x)), "transposed": logits.T}


@pytest.mark.parametrize("devices", [1, 2])
def test_each_loss_follows_its_own_mask(devices):
    data = toys.blobs(8) | {"keep": np.array([1, 0, 0, 0, 1, 1, 1, 0], bool)}
    trainer = toys.trainer(
        model=Gated(),
        train_ds=toys.pipeline(data),
        train_losses={
            "xent": kd.losses.SoftmaxCrossEntropyWithIntLabels(**toys.KEYS, mask="batch.keep"),
            "gated": kd.losses.AbsoluteValue(values="preds.logits", mask="preds.gate", weight=0.3),
            "plain": kd.losses.Value(values="preds.gate"),
        },
        sharding=kd.sharding.ShardingStrategy(devices=devices),
    )
    (grads, context), (whole_grads, whole) = (
        first_backward(trainer.replace(num_microbatches=count)) for count in (4, 1)
    )
    toys.assert_close(grads, whole_grads, 1e-6)
    toys.assert_close((context.loss_total, context.preds), (whole.loss_total, whole.preds), 1e-6)


class Dropping(toys.Scalar):
    @nn.compact
    def __call__(self, x):
        return kd.nn.Dropout(0.5)(super().__call__(x))


def test_dropout_differs_by_microbatch_and_step_and_repeats_after_a_resume(tmp_path):
    masks = []
    trainer = toys.scalar_trainer(
        np.ones((2, 64)),
        batch_size=2,
        model=Dropping(),
        optimizer=optax.sgd(0.0),
        num_microbatches=2,
        num_train_steps=2,
        callbacks={
            "masks": toys.callback(
                needs=["preds"], on_step_end=lambda ctx: masks.extend(ctx.get("preds").tolist())
            )
        },
    )
    trainer.train()
    for stop in (1, 2):
        trainer.replace(workdir=tmp_path, stop_after_steps=stop).train()
    assert len(set(map(tuple, masks[:4]))) == 4
    assert masks[4:] == masks[:4]


def test_schedules_and_averages_move_once_an_update():
    def run(count):
        optimizer = kd.optim.named_chain(
            sgd=optax.sgd(optax.linear_schedule(0.0, 1.0, 4)), ema=kd.optim.ema_params(decay=0.5)
        )
        return toys.scalar_trainer(
            np.ones(4), batch_size=4, optimizer=optimizer, num_train_steps=5, num_microbatches=count
        ).train()[0]

    split = run(4)
    assert split.params["w"] == 1 - (0 + 0.25 + 0.5 + 0.75 + 1)
    toys.assert_same_bits(split, run(1))


def test_batch_norm_sees_each_microbatch_in_turn():
    trainer = toys.trainer(model=toys.Cnn(), num_microbatches=2)
    state, batch = trainer.init_state(), next(iter(trainer.train_ds))
    collections = state.collections
    for x in np.split(batch["x"], 2):
        with kd.nn.set_train_property(True):
            variables = {"params": state.params, **collections}
            _, collections = trainer.model.apply(variables, x, mutable=["batch_stats"])
    toys.assert_close(trainer.trainstep.step(state, batch)[0].collections, collections, 1e-6)


class Deep(nn.Module):
    x: kontext.Key = "batch.x"

    @nn.compact
    def __call__(self, x):
        for _ in range(4):
            x = nn.tanh(nn.Dense(32)(x))
        return {"logits": nn.Dense(3)(x)}


def test_activations_shrink_and_the_model_runs_once_a_microbatch():
    def compiled(count):
        data = toys.pipeline(toys.blobs(4096), batch_size=4096)
        trainer = toys.trainer(model=Deep(), train_ds=data, num_microbatches=count)
        step = jax.jit(lambda state, batch: trainer.trainstep.step(state, batch)[0])
        return step.lower(trainer.state_specs, jax.tree.map(jnp.asarray, next(iter(data))))

    whole, split = compiled(1), compiled(8)
    temporary = [x.compile().memory_analysis().temp_size_in_bytes for x in (whole, split)]
    assert temporary[1] < temporary[0] / 6
    assert split.as_text().count("stablehlo.tanh") == whole.as_text().count("stablehlo.tanh") == 4


def test_a_step_that_would_ignore_microbatches_is_refused():
    class Own(kd.train.TrainStep):
        def _step(self, state, batch):
            context = kd.train.Context.from_state_and_batch(state=state, batch=batch)
            return state.replace(step=state.step + 1), context.replace(loss_total=0.0)

    with pytest.raises(ValueError, match="Own would ignore num_microbatches"):
        toys.trainer(trainstep=Own(), train_metrics={}, train_losses={}, num_microbatches=2).check()


@pytest.mark.parametrize("num_microbatches", [1, 2])
def test_frozen_weights_keep_their_bits_and_cost_no_gradient(num_microbatches):
    optimizer = kd.optim.partial_updates(
        optax.adamw(0.1, weight_decay=0.5), kd.optim.select("Dense_4")
    )
    trainer = toys.trainer(model=Deep(), optimizer=optimizer, num_microbatches=num_microbatches)
    before, after = trainer.init_state().params, trainer.train()[0].params
    assert [name for name in before if (before[name]["kernel"] != after[name]["kernel"]).any()] == [
        "Dense_4"
    ]
    norm = jax.jit(lambda state, batch: trainer.trainstep._propose(state, batch).grad_norm)
    program = norm.lower(trainer.state_specs, next(iter(trainer.train_ds))).as_text()
    # Five layers forward, and the head's gradient.
    assert program.count("stablehlo.dot_general") == 5 + 1


def test_a_layer_may_return_an_object_that_is_no_pytree():
    class Distribution(nn.Module):
        def __call__(self, x):
            return argparse.Namespace(mean=x)

    class Model(toys.Scalar):
        @nn.compact
        def __call__(self, x):
            return Distribution()(super().__call__(x)).mean

    trainer = toys.scalar_trainer([1, 3], batch_size=2, model=Model(), num_microbatches=2)
    assert first_backward(trainer)[0]["w"] == 2


def test_microbatches_cost_no_more_products_than_the_whole_batch():
    def products(count):
        trainer = toys.trainer(num_microbatches=count)
        state, batch = trainer.init_state(), next(iter(trainer.train_ds))
        step = jax.jit(lambda *x: trainer.trainstep.step(*x, return_losses=True))
        return step.lower(state, batch).compile().as_text().count(" dot(")

    assert 0 < products(2) <= products(1)
