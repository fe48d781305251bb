"""The loop against hand-written loops, closed forms and itself."""

import jax
import numpy as np
import optax
import pytest

from kauldron_lite import kd
from kauldron_lite.loop import _source
from tests import toys


def hand_written(trainer, steps):
    """A plain Optax loop from the trainer's first state, with its keys."""
    state = trainer.init_state()

    @jax.jit
    def update(params, collections, opt_state, batch, rngs):
        def loss(params):
            with kd.nn.set_train_property(True):
                variables = {"params": params, **collections}
                preds, new = trainer.model.apply(
                    variables, batch["x"], rngs=rngs, mutable=list(collections)
                )
            return toys.xent(preds["logits"], batch["label"]), new

        grads, collections = jax.grad(loss, has_aux=True)(params)
        updates, opt_state = trainer.optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), collections, opt_state

    carry = state.params, state.collections, state.opt_state
    for step, batch in zip(range(steps), trainer.train_ds, strict=False):
        carry = update(*carry, batch, trainer.rng_streams.train_rngs(step))
    return carry[:2]


@pytest.mark.parametrize("model", [toys.Mlp(dropout=0.5), toys.Cnn()], ids=["mlp", "cnn"])
def test_matches_a_hand_written_loop(model):
    trainer = toys.trainer(model=model, optimizer=optax.sgd(0.1, 0.9), num_train_steps=20)
    state, aux = trainer.train()
    assert state.step == 20
    toys.assert_close((state.params, state.collections), hand_written(trainer, 20))
    assert set(aux.compute().loss_values) == {"losses/xent", "losses/total"}


def test_the_public_step_is_the_loops_step():
    trainer = toys.trainer(model=toys.Mlp(dropout=0.5))
    state = first = trainer.init_state()
    for batch in trainer.train_ds.take(10):
        state, aux = trainer.trainstep.step(state, batch, return_losses=True)
    trained, trained_aux = trainer.train()
    toys.assert_close(state, trained, 1e-6)
    toys.assert_close(aux.compute().loss_values, trained_aux.compute().loss_values, 1e-6)
    assert first.params["head"]["kernel"].is_deleted()


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("drop_remainder", [True, False])
def test_two_resumes_change_no_bit(tmp_path, monkeypatch, streamed, drop_remainder):
    if streamed:
        monkeypatch.setattr(_source, "_RESIDENT_BYTES_ON_CPU", 0)
    trainer = toys.trainer(
        model=toys.Mlp(dropout=0.5),
        train_ds=toys.pipeline(toys.blobs(29), shuffle=True, drop_remainder=drop_remainder),
        num_train_steps=14,
        log_metrics_every=2,
    )
    unbroken, _ = trainer.replace(workdir=tmp_path / "unbroken").train()
    for stop in (3, 5, None):
        resumed, _ = trainer.replace(workdir=tmp_path / "resumed", stop_after_steps=stop).train()
    toys.assert_same_bits(resumed, unbroken)
    assert toys.rows(tmp_path / "resumed") == toys.rows(tmp_path / "unbroken")
    toys.assert_close(resumed.params, hand_written(trainer, 14)[0])


def test_one_and_four_devices_agree():
    def run(devices):
        sharding = kd.sharding.ShardingStrategy(devices=devices)
        data = toys.pipeline(toys.blobs(45), shuffle=True, drop_remainder=False)
        return toys.trainer(model=toys.Mlp(dropout=0.5), train_ds=data, sharding=sharding).train()[
            0
        ]

    one, four = run(1), run(4)
    assert len(four.params["head"]["kernel"].sharding.device_set) == 4
    toys.assert_close(one, four)


def test_carrying_on_from_a_state_in_hand():
    trainer = toys.trainer(model=toys.Mlp(dropout=0.5))
    half, _ = trainer.replace(stop_after_steps=4).train()
    toys.assert_same_bits(trainer.train(state=half)[0], trainer.train()[0])
    assert half.step == 4  # Still readable.


def test_the_logged_rate_is_the_applied_rate(tmp_path):
    schedule = optax.linear_schedule(1.0, 0.0, 4)
    state, _ = toys.scalar_trainer(
        [1.0],
        optimizer=optax.sgd(schedule),
        schedules={"learning_rate": schedule, "other": {"double": lambda step: 2 * step}},
        num_train_steps=4,
        log_metrics_every=1,
        workdir=tmp_path,
    ).train()
    rows = toys.rows(tmp_path)
    assert [row["schedules/learning_rate"] for row in rows] == [1, 0.75, 0.5, 0.25]
    assert [row["schedules/other/double"] for row in rows] == [0, 2, 4, 6]
    assert [row["losses/total"] for row in rows] == [1, 0, -0.75, -1.25]
    assert state.params["w"] == 1 - 2.5


def test_fused_steps_shift_no_schedule(tmp_path):
    trainer = toys.scalar_trainer(
        [1.0],
        steps_per_dispatch=4,
        log_metrics_every=4,
        checkpointer=kd.ckpts.Checkpointer(save_interval_steps=3, max_to_keep=None),
        evals={
            "eval": kd.evals.FunctionEvaluator(
                run=kd.evals.EveryNSteps(7), fn=lambda state: {"w": state.params["w"]}
            )
        },
        workdir=tmp_path,
    )
    assert trainer.train()[0].params["w"] == 1 - 10
    assert trainer.checkpointer.all_steps == [3, 6, 9, 10]
    assert toys.steps(tmp_path) == [1, 4, 8, 10]
    assert [list(row.values()) for row in toys.rows(tmp_path, "eval")] == [
        [0, 1],
        [7, -6],
        [10, -9],
    ]


def test_more_steps_than_one_block_holds():
    values = np.arange(2500) % 7
    trainer = toys.scalar_trainer(values, num_train_steps=2500, log_metrics_every=10_000)
    assert trainer.train()[0].params["w"] == 1 - values.sum()


class Counting(kd.data.Pipeline):
    """Five batches, with no length known in advance."""

    def __iter__(self):
        return ({"x": np.full(1, n, np.float32), "name": np.array(["text"])} for n in range(5))


@pytest.mark.parametrize(
    "data", [Counting(), toys.pipeline({"x": np.float32([0, 1, 2, 3, 4])}, 1, num_epochs=1)]
)
def test_with_no_step_count_it_trains_until_the_data_ends(tmp_path, data):
    trainer = toys.scalar_trainer([], train_ds=data, num_train_steps=None, workdir=tmp_path)
    for _ in range(2):
        state, _ = trainer.train()
        assert (state.step, state.params["w"]) == (5, 1 - 10)
        assert toys.steps(tmp_path) == [1, 5]


def test_data_that_ends_early_is_an_error_after_saving(tmp_path):
    trainer = toys.scalar_trainer([], train_ds=Counting(), workdir=tmp_path)
    with pytest.raises(ValueError, match="ended after 5 batches, short of step 10"):
        trainer.train()
    assert trainer.checkpointer.all_steps == [5]


def test_no_workdir_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toys.scalar_trainer([1.0]).train()
    assert not list(tmp_path.iterdir())


def test_each_program_is_compiled_once(compiled):
    trainer = toys.trainer(num_train_steps=3000, log_metrics_every=7)
    state, _ = trainer.replace(stop_after_steps=1).train()
    trainer.replace(stop_after_steps=2).train(state=state)
    assert compiled.count("jit(_run)") == 1
    compiled.clear()
    trainer.train(state=state)
    assert compiled == []


def test_a_stop_at_the_very_end_of_the_data_is_the_end(tmp_path):
    fields = {"train_ds": Counting(), "num_train_steps": None, "stop_after_steps": 5}
    toys.scalar_trainer([], workdir=tmp_path, **fields).train()
    assert toys.steps(tmp_path) == [1, 5]


def test_an_optimizer_can_read_the_loss():
    optimizer = optax.chain(optax.sgd(1.0), optax.contrib.reduce_on_plateau())
    state, _ = toys.scalar_trainer([1.0], optimizer=optimizer).train()
    assert state.opt_state[1].best_value == -8


def test_saving_by_the_clock_changes_no_result(tmp_path):
    checkpointer = kd.ckpts.Checkpointer(save_interval_secs=0, max_to_keep=None)
    trainer = toys.scalar_trainer(
        [1], steps_per_dispatch=1, checkpointer=checkpointer, workdir=tmp_path
    )
    assert trainer.train()[0].params["w"] == -9
    assert len(trainer.checkpointer.all_steps) >= 5
    assert toys.steps(tmp_path) == [1, 10]
