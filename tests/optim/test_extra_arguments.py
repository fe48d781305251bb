"""Optimizers that take more than gradients, against loops written by hand."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from tests import toys

STEPS = 4
ADVERSARY = optax.chain(contrib.normalize(), optax.sgd(0.05))
SEARCH = ("value", "grad", "value_fn")


def sam(rate=0.1, **options):
    return contrib.sam(optax.sgd(rate), ADVERSARY, **options)


def backtracking(**options):
    return optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5, **options))


def trainer_with(optimizer, **fields):
    defaults = {"model": toys.Mlp(dropout=0.25), "num_train_steps": STEPS, "train_metrics": {}}
    return toys.trainer(optimizer=optimizer, **defaults | fields)


def by_hand(trainer, optimizer, extras, *, params=None, steps=range(STEPS), only=None):
    """With `only`, the optimizer gets that layer alone."""
    start = params or trainer.init_state(skip_optimizer=True).params

    @jax.jit
    def update(params, state, batch, step):
        def loss(params):
            rngs = trainer.rng_streams.train_rngs(step)
            with kd.nn.set_train_property(True):
                preds = trainer.model.apply({"params": start | params}, batch["x"], rngs=rngs)
            return toys.xent(preds["logits"], batch["label"])

        value, grad = jax.value_and_grad(loss)(params)
        offers = {"value": value, "grad": grad, "value_fn": loss, "obj_fn": loss}
        offers["grad_fn"] = lambda params, _: jax.grad(loss)(params)
        updates, state = optimizer.update(grad, state, params, **{x: offers[x] for x in extras})
        return optax.apply_updates(params, updates), state

    params = {only: start[only]} if only else start
    state = optimizer.init(params)
    for step, batch in zip(range(steps.stop), trainer.train_ds, strict=False):
        if step in steps:
            params, state = update(params, state, batch, step)
    return start | params


CASES = {
    "backtracking": (backtracking(store_grad=True), SEARCH),
    "injected_lbfgs": (optax.inject_hyperparams(optax.lbfgs, "memory_size")(1.0), SEARCH),
    "momo_in_multi_steps": (optax.MultiSteps(contrib.momo(0.1), 2), ["value"]),
    "sam": (sam(), []),
    "sam_opaque_in_chain": (
        optax.chain(sam(opaque_mode=True), kd.optim.ema_params(decay=0.5)),
        ["grad_fn"],
    ),
    "sophia": (contrib.sophia(0.01, gamma=100.0, eps=0.1, update_interval=2), ["obj_fn"]),
}


@pytest.mark.parametrize("name", sorted(CASES))
def test_training_gives_what_a_loop_by_hand_gives(name):
    trainer = trainer_with(CASES[name][0])
    toys.assert_close(trainer.train()[0].params, by_hand(trainer, *CASES[name]))


def test_a_line_search_moves_only_what_partial_updates_trains_also_over_microbatches():
    optimizer = kd.optim.partial_updates(backtracking(store_grad=True), kd.optim.select("head"))
    trainer = trainer_with(optimizer, model=toys.Mlp(), num_microbatches=2)
    params = trainer.train()[0].params
    expected = by_hand(trainer, backtracking(store_grad=True), SEARCH, only="head")
    toys.assert_close(params, expected)
    toys.assert_same_bits(params["hidden"], expected["hidden"])


def recording():
    """Keeps the largest gap between what it is given and what the functions give."""

    def update(grads, state, params, *, value, grad, value_fn):
        gaps = optax.tree.sub(jax.value_and_grad(value_fn)(params), (value, grad))
        return optax.tree.scale(-0.1, grads), jnp.maximum(state, optax.tree.norm(gaps))

    return optax.GradientTransformationExtraArgs(lambda _: jnp.zeros(()), update)


class Doubling(kd.callbacks.Callback):
    def on_backward(self, backward, context):
        grads, context = backward(context)
        return optax.tree.scale(2, grads), context


@pytest.mark.parametrize(
    "fields",
    [
        {"num_microbatches": 2, "callbacks": {"double": Doubling()}},
        {"model": toys.Cnn(), "sharding": kd.sharding.ShardingStrategy(devices=2)},
        {"precision": kd.train.Precision("float32", param_dtype="bfloat16")},
        {
            "optimizer": kd.contrib.train.multi_optimizer(xent=recording()),
            "trainstep": kd.contrib.train.MultiTrainStep(),
        },
    ],
    ids=["microbatches_and_on_backward", "batch_norm", "bfloat16_weights", "multi_optimizer"],
)
def test_value_fn_repeats_the_step_with_its_batch_and_keys(fields):
    state, _ = trainer_with(**{"optimizer": recording()} | fields).train()
    assert jax.tree.leaves(state.opt_state)[0] < 1e-6


def test_adam_and_then_lbfgs_in_one_run_that_resumes(tmp_path):
    optimizer = kd.optim.switch_at(2, before=optax.adam(0.01), after=optax.lbfgs())
    trainer = trainer_with(optimizer, workdir=tmp_path, num_train_steps=5)
    trainer.replace(stop_after_steps=3).train()
    params = by_hand(trainer, optax.adam(0.01), [], steps=range(2))
    params = by_hand(trainer, optax.lbfgs(), SEARCH, params=params, steps=range(2, 5))
    toys.assert_close(trainer.train()[0].params, params)


def test_the_second_optimizer_starts_from_the_weights_that_it_finds():
    after = optax.chain(kd.optim.decay_to_init(0.5), optax.sgd(1.0))
    optimizer = kd.optim.switch_at(1, before=optax.sgd(4.0), after=after)
    state, _ = toys.scalar_trainer([1], optimizer=optimizer, num_train_steps=3).train()
    assert state.params["w"] == 1 - 4 - 1 - 0.5


def test_a_sweep_of_an_optimizer_that_runs_the_model_compiles_once(compiled):
    for seed, rate in enumerate([0.1, 0.3]):
        optimizer = kd.optim.switch_at(
            1 + seed, before=sam(rate, opaque_mode=True), after=backtracking()
        )
        trainer = trainer_with(optimizer, seed=seed)
        state, _ = trainer.train()
    assert compiled.count("jit(_run)") == 1
    params = by_hand(trainer, sam(0.3, opaque_mode=True), ["grad_fn"], steps=range(2))
    params = by_hand(trainer, backtracking(), SEARCH, params=params, steps=range(2, STEPS))
    toys.assert_close(state.params, params)


def own(update):
    return optax.GradientTransformationExtraArgs(lambda _: (), update)


def test_a_plain_optimizer_gets_the_loss_alone_and_is_traced_twice():
    """Once for the update, and once to see which gradients it reads."""
    calls = []

    def update(grad, state, params, **extra):
        calls.append(sorted(extra))
        return grad, state

    trainer = trainer_with(own(update))
    jax.eval_shape(trainer.trainstep.step, trainer.state_specs, trainer.batch_spec)
    assert calls == [["value"]] * 2


def test_an_optional_argument_is_given_and_gradients_may_be_called_grad():
    seen = []

    def update(grad, state, params=None, *, value_fn=None):
        seen.append(callable(value_fn))
        return grad, state

    trainer_with(own(update)).check()
    assert set(seen) == {True}


def test_named_chain_joins_parts_that_take_different_arguments():
    parts = {"sam": sam(opaque_mode=True), "plateau": contrib.reduce_on_plateau()}
    assert "No problem" in trainer_with(kd.optim.named_chain(**parts)).check()
    with pytest.raises(UserError, match=r"needs `value`, which another rejects.*named_chain"):
        trainer_with(optax.chain(*parts.values())).check()


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class OwnStep(kd.train.TrainStep):
    def _step(self, state, batch):
        return self._optimize(state.params, state, np.float32(0))


@pytest.mark.parametrize(
    ("optimizer", "fields", "reason"),
    [
        (own(lambda g, s, p, *, hessian, **_: (g, s)), {}, "needs `hessian`, but the trainer has"),
        (
            optax.lookahead(optax.lbfgs(), 2, 0.5),
            {},
            "`grad`, `value`, `value_fn`, which its wrapper",
        ),
        (optax.chain(optax.MultiSteps(contrib.momo(), 2)), {}, "`value`, which its wrapper"),
        (optax.lbfgs(), {"precision": "float16"}, "overflow of float16"),
        (optax.lbfgs(), {"trainstep": OwnStep()}, "a `_step` of your own"),
        (
            optax.chain(optax.lookahead(optax.sgd(0.1), 2, 0.5), kd.optim.ema_params(decay=0.5)),
            {},
            "Put it outermost",
        ),
        (optax.flatten(contrib.schedule_free_sgd()), {}, "not in the model's structure"),
        (kd.optim.switch_at(1, before=sam(), after=optax.lbfgs()), {}, "Make two runs"),
    ],
)
def test_what_cannot_work_is_named_before_training(optimizer, fields, reason):
    with pytest.raises(UserError, match=reason):
        trainer_with(optimizer, **fields).check()


def test_a_line_search_under_a_mask_of_optax_is_pointed_to_partial_updates():
    with pytest.raises(ValueError, match=r"needs kd\.optim\.partial_updates"):
        trainer_with(optax.masked(backtracking(), kd.optim.select("head"))).check()
