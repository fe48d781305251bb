import numpy as np
import optax
import pytest

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from tests import toys

LOSSES = [5, 4, 4, 6, 3, 3, np.nan, 3, 3, 3, 3, 3]  # After steps 1, 2 and so on.
RATES = [8, 8, 8, 8, 4, 4, 4, 2, 2, 1.5, 1.5, 1.5]
INJECTED = optax.inject_hyperparams(optax.sgd)(learning_rate=8.0)


def trainer(optimizer=INJECTED, workdir=None, stop=None, **settings):
    evaluator = kd.evals.FunctionEvaluator(
        run=kd.evals.EveryNSteps(1, skip_first=True), fn=lambda s: {"loss": LOSSES[int(s.step) - 1]}
    )
    defaults = {"metric": "eval/metrics/loss", "patience": 2, "factor": 0.5, "min_value": 1.5}
    return toys.scalar_trainer(
        [1.0],
        optimizer=optimizer,
        num_train_steps=len(LOSSES),
        stop_after_steps=stop,
        evals={"eval": evaluator},
        callbacks={"plateau": kd.callbacks.ReduceOnPlateau(**defaults | settings)},
        workdir=workdir,
    )


def test_the_rate_falls_alike_with_and_without_resumes(tmp_path):
    assert trainer().train()[0].params["w"] == 1 - sum(RATES)
    for stop in 3, 4, 8, 12:  # While it waits, just as it has acted, and after that.
        state, _ = trainer(workdir=tmp_path, stop=stop).train()
        assert state.params["w"] == 1 - sum(RATES[:stop])


@pytest.mark.parametrize("sign", [-1, 1])
def test_beside_a_schedule_it_lowers_a_factor_of_either_sign(sign):
    scale = optax.inject_hyperparams(optax.scale)(step_size=sign * 8.0)
    optimizer = optax.chain(optax.sgd(lambda count: count), scale)
    state, _ = trainer(optimizer, hyperparam="step_size").train()
    assert state.params["w"] == 1 - sign * np.dot(RATES, range(12))


def test_a_rate_below_the_least_is_not_raised():
    assert trainer(min_value=100).train()[0].params["w"] == 1 - 8 * 12


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": optax.sgd(1.0)}, "no constant 'learning_rate'.*inject_hyperparams"),
        ({"optimizer": optax.inject_hyperparams(optax.sgd)(lambda _: 1.0)}, "Beside a schedule"),
        ({"metric": "test/loss"}, "no metric 'test/loss'"),
        ({"factor": 1}, "factor must be below 1"),
        ({"patience": 0}, "ReduceOnPlateau.patience"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(UserError, match=message):
        trainer(**settings).check()
