import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from kauldron_lite import kd, kontext
from tests import toys


class Apply(nn.Module):
    function: object

    def __call__(self, x):
        return self.function(x)


class Chain(nn.Module):
    function: object
    x: kontext.Key = "batch.x"

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(1, use_bias=False, kernel_init=nn.initializers.ones, name="first")(x)
        return nn.Dense(1, name="last")(Apply(self.function, name="middle")(x))


def with_bad_batch(value, step, function=jnp.sqrt, **fields):
    xs = np.ones((100, 1))
    xs[step - 1] = value
    defaults = {"model": Chain(function), "optimizer": optax.sgd(1e-3), "num_train_steps": 100}
    return toys.scalar_trainer(xs, **defaults | fields)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (-1, r"loss \(nan\) is not finite at step 37.*output is 'middle'"),
        (0, r"gradient is not finite at step 37.*at layer 'first'"),
        (np.nan, r"step 37.*output is 'first'.*`batch\.x` was already"),
    ],
)
def test_the_first_bad_step_and_layer_are_named(tmp_path, value, message):
    checkpointer = kd.ckpts.Checkpointer(save_interval_steps=20)
    trainer = with_bad_batch(value, 37, checkpointer=checkpointer, workdir=tmp_path)
    with pytest.raises(kd.train.NonFiniteError, match=message) as error:
        trainer.train()
    assert error.value.step == 37
    assert trainer.checkpointer.all_steps == [20, 36]


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return Apply(jnp.log, name="log")(Apply(lambda x: x - 1, name="shift")(x)), None


def test_inside_a_scan_the_earliest_turn_counts():
    class Scanned(toys.Scalar):
        @nn.compact
        def __call__(self, x):
            return nn.scan(Block, length=4)(name="blocks")(super().__call__(x), None)[0]

    with pytest.raises(kd.train.NonFiniteError, match=r"'blocks\.log'"):
        toys.scalar_trainer([3.0], model=Scanned()).train()


def test_a_huge_finite_gradient_is_no_failure():
    norms = []
    callback = toys.callback(on_step_end=lambda ctx: norms.append(ctx.grad_norm))
    trainer = toys.scalar_trainer([1e20], optimizer=optax.sgd(1e-30), callbacks={"c": callback})
    trainer.train()
    assert norms == [pytest.approx(1e20, rel=1e-6)] * 10


def test_a_state_that_overflows_is_never_saved(tmp_path):
    trainer = toys.scalar_trainer([1e23], optimizer=optax.adam(0.1), workdir=tmp_path)
    with pytest.raises(kd.train.NonFiniteError, match=r"opt_state\[0\]\.nu\.w"):
        trainer.train()
    assert trainer.checkpointer.all_steps == []


@pytest.mark.parametrize("steps_per_dispatch", [1, 64])
def test_nan_guard_skips_up_to_its_limit_across_a_resume(tmp_path, capsys, steps_per_dispatch):
    def trainer(guard, **fields):
        return toys.scalar_trainer(
            [1, 2, np.nan, 4, np.inf, 6, np.nan],
            callbacks={"guard": guard},
            steps_per_dispatch=steps_per_dispatch,
            workdir=tmp_path,
            **fields,
        )

    guard = kd.callbacks.NanGuard(max_skips=2)
    state, _ = trainer(guard, stop_after_steps=6).train()
    assert (state.step, state.params["w"]) == (6, 1 - (1 + 2 + 4 + 6))
    assert list(guard.skipped) == [3, 5]
    assert "not finite at step 3" in capsys.readouterr().out
    with pytest.raises(kd.train.NonFiniteError, match=r"step 7.*already skipped 2"):
        trainer(kd.callbacks.NanGuard(max_skips=2)).train()


def test_after_a_skip_the_logged_rate_is_still_the_applied_one(tmp_path):
    schedule = optax.linear_schedule(1.0, 0.0, 4)
    toys.scalar_trainer(
        [1, np.nan, 1, 1],
        optimizer=optax.inject_hyperparams(optax.sgd)(schedule),
        schedules={"learning_rate": schedule},
        callbacks={"guard": kd.callbacks.NanGuard()},
        num_train_steps=4,
        log_metrics_every=1,
        workdir=tmp_path,
    ).train()
    assert [row["schedules/learning_rate"] for row in toys.rows(tmp_path)][2:] == [0.75, 0.5]
