"""Evaluation, prediction and export use the weights that an optimizer prescribes.

The model is `w * x` from w = 1. With x = 1 its gradient is 1 and its output is `w`.
"""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from optax import contrib
from safetensors.numpy import load_file

from kauldron_lite import kd
from tests import toys

ONES = toys.pipeline({"x": np.ones(1, np.float32)}, 1)
LOOKAHEAD = optax.lookahead(optax.sgd(1.0), sync_period=2, slow_step_size=0.25)
SCHEDULE_FREE = contrib.schedule_free_sgd(1.0, b1=0.5)
# After three steps: the weight that is trained, and the one to evaluate.
CASES = {
    "lookahead": (LOOKAHEAD, -0.5, 0.5),  # 1, 0, then -1 is drawn back to 0.5, then -0.5.
    "sam": (contrib.sam(optax.sgd(1.0), optax.sgd(0.25)), 0.25, 0.0),
    "schedule_free": (optax.chain(optax.clip(9), SCHEDULE_FREE), -1.5, -1.0),  # z is 0, -1, -2.
}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Shifted(kd.evals.Evaluator):
    def evaluate(self, state, step):
        return super().evaluate(state.replace(params={"w": state.params["w"] + 10}), step)


@pytest.mark.parametrize("name", sorted(CASES))
def test_everything_that_looks_at_the_model_gets_them(name, tmp_path, caplog):
    optimizer, trained, evaluated = CASES[name]
    every, run = kd.evals.EveryNSteps(3), tmp_path / "run"
    evals = {
        "inline": kd.evals.Evaluator(run=every, ds=ONES),
        "shifted": Shifted(run=every, ds=ONES),
        "function": lambda state: {"w": state.params["w"]},
        "watcher": kd.evals.Evaluator(
            run=kd.evals.StandaloneLastCheckpoint(), ds=ONES, discard_opt=True
        ),
    }
    trainer = toys.scalar_trainer(
        [1], optimizer=optimizer, num_train_steps=3, workdir=run, evals=evals
    )
    trainer.replace(stop_after_steps=1).train()
    state, _ = trainer.replace(exporter=kd.export.JaxModelExporter(platforms=["cpu"])).train()
    assert state.params["w"] == pytest.approx(trained)
    assert "attribute `fast`" not in caplog.text

    trainer.continuous_eval()
    given = {"model": trainer.model, "sharding": trainer.sharding}
    loaded = kd.export.load(run, optimizer=optimizer, **given)
    loaded.export(tmp_path / "out", platforms=["cpu"])
    kd.train.Trainer.eval_only(
        aux={"workdir": run},
        workdir=tmp_path / "later",
        evals={"eval": kd.evals.Evaluator(run=every, ds=ONES, losses=trainer.train_losses)},
        optimizer=optimizer,
        **given,
    ).train()
    found = [
        toys.rows(run, "inline")[-1]["losses/total"],
        toys.rows(run, "shifted")[-1]["losses/total"] - 10,
        toys.rows(run, "function")[-1]["metrics/w"],
        toys.rows(run, "watcher")[-1]["losses/total"],
        toys.rows(tmp_path / "later", "eval")[-1]["losses/total"],
        kd.export.TrainedModel(trainer, state).predict(ONES)["preds"][0],
        load_file(run / "train_model.safetensors")["w"],
        load_file(tmp_path / "out/model.safetensors")["w"],
    ]
    np.testing.assert_allclose(found, evaluated, atol=1e-6)
    for other in {}, {"optimizer": optax.sgd(1.0)}:
        caplog.clear()
        assert kd.export.load(run, **given, **other).state.params["w"] == state.params["w"]
        assert "may hold the weights to evaluate" in caplog.text
    swapped = state.replace(params={"w": np.float32(7)})
    assert kd.export.TrainedModel(trainer, swapped).state.params["w"] == 7


@pytest.mark.parametrize("name", ["lookahead", "schedule_free"])
def test_with_frozen_layers_and_an_average_they_are_those_of_optax(name):
    inner = LOOKAHEAD if name == "lookahead" else SCHEDULE_FREE
    chain = kd.optim.named_chain(inner=inner, ema=kd.optim.ema_params(decay=0.5))
    optimizer = kd.optim.partial_updates(chain, kd.optim.select("head"))
    trainer = toys.trainer(optimizer=optimizer, num_train_steps=3)
    start = trainer.init_state().params

    @jax.jit
    @jax.grad
    def gradient(head, batch):
        preds = trainer.model.apply({"params": start | {"head": head}}, batch["x"])
        return toys.xent(preds["logits"], batch["label"])

    head = (
        optax.LookaheadParams.init_synced(start["head"]) if name == "lookahead" else start["head"]
    )
    state = inner.init(head)
    for _, batch in zip(range(3), trainer.train_ds, strict=False):
        updates, state = inner.update(gradient(getattr(head, "fast", head), batch), state, head)
        head = optax.apply_updates(head, updates)
    head = head.slow if name == "lookahead" else contrib.schedule_free_eval_params(state, head)
    found = kd.export.TrainedModel(trainer, trainer.train()[0]).state.params
    toys.assert_close(found, start | {"head": head})


def test_lookahead_keeps_16_bit_weights_slow_in_float32_and_follows_an_injected_setting(tmp_path):
    def trainer(rate, steps):
        fast = optax.inject_hyperparams(optax.sgd)(learning_rate=rate)
        return toys.scalar_trainer(
            [1],
            optimizer=optax.lookahead(fast, 2, 0.5),
            precision=kd.train.Precision("float32", param_dtype="bfloat16"),
            num_train_steps=steps,
            workdir=tmp_path,
        )

    trainer(1.0, 1).train()
    state, _ = trainer(3.0, 2).train()
    assert (state.opt_state.slow["w"], state.opt_state.slow["w"].dtype) == (-1, np.float32)
    assert kd.export.TrainedModel(trainer(3.0, 2), state).state.params["w"].dtype == "bfloat16"


def test_a_program_that_averages_by_itself_gets_the_same():
    trainer = toys.scalar_trainer([1, 2, 3], optimizer=SCHEDULE_FREE, num_train_steps=3)
    state, _ = trainer.train()
    average = optax.contrib.schedule_free_eval_params
    evaluated = kd.export.TrainedModel(trainer, state).state
    assert evaluated.params["w"] != state.params["w"]
    toys.assert_close(
        average(evaluated.opt_state, evaluated.params), average(state.opt_state, state.params)
    )
