"""Batches that depend on what training has just done."""

import itertools

import jax
import numpy as np
import optax
import pytest

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from tests import toys


def trainer(ds, **fields):
    return toys.scalar_trainer([0], train_ds=ds, **fields)


@pytest.mark.parametrize(("lookahead", "ages"), [(0, [0] * 6), (2, [0, 1, 2, 0, 1, 2])])
def test_a_generator_reads_what_a_callback_has_just_set(lookahead, ages):
    now, seen = {"step": 0}, []

    def batches():
        while True:
            yield {"x": np.float32([now["step"]])}

    def note(ctx):
        seen.append(ctx.step - 1 - int(ctx.batch["x"][0]))
        now["step"] = ctx.step

    setter = toys.callback(on_step_end=note)
    ds = kd.data.IterablePipeline(source=batches, lookahead=lookahead)
    trainer(ds, num_train_steps=6, callbacks={"set": setter}).train()
    assert seen == ages


def test_no_listener_costs_a_source_a_batch():
    queue, history = list(range(1, 9)), kd.callbacks.History()

    def batches():
        while True:
            yield {"x": np.float32([queue.pop(0)])}

    ds = kd.data.IterablePipeline(source=batches, lookahead=0)
    state, _ = trainer(ds, num_train_steps=4, callbacks={"history": history}).train()
    assert (state.params["w"], queue) == (1 - 10, [5, 6, 7, 8])


def test_a_batch_is_drawn_after_the_save_of_the_step_before(tmp_path):
    saved, seen = [], []

    def batches():
        while True:
            seen.append(len(saved))
            yield {"x": np.ones(1, "f")}

    trainer(
        kd.data.IterablePipeline(source=batches, lookahead=0),
        num_train_steps=4,
        workdir=tmp_path,
        checkpointer=kd.ckpts.Checkpointer(save_interval_steps=2),
        callbacks={"saves": toys.callback(on_checkpoint_save=saved.append)},
    ).train()
    assert seen == [0, 0, 1, 1]


@pytest.mark.parametrize("length", [4, 5])
def test_without_lookahead_a_stream_of_unknown_length_ends_as_with_it(tmp_path, length):
    def run(lookahead):
        ds = kd.data.IterablePipeline(
            source=lambda: ({"x": np.float32([n])} for n in range(length)),
            num_epochs=1,
            lookahead=lookahead,
        )
        workdir = tmp_path / str(lookahead)
        every = kd.evals.EveryNSteps(2)
        evals = {"eval": kd.evals.Evaluator(run=every, ds=toys.pipeline({"x": np.ones(1, "f")}, 1))}
        fields = {"num_train_steps": None, "log_metrics_every": 2, "evals": evals}
        trainer(ds, workdir=workdir, **fields).train()
        ending = (workdir / "train_complete.txt").read_text()
        return toys.rows(workdir), toys.rows(workdir, "eval"), ending

    assert run(0) == run(None)


def noisy_weight(state, key):
    return {"x": state.params["w"] + jax.random.uniform(key, (2,))}


def test_each_batch_is_made_from_the_current_weights():
    ds = kd.data.OnPolicyPipeline(make_batch=lambda state, key: {"x": state.params["w"][None]})
    state, _ = trainer(ds, optimizer=optax.sgd(0.5)).train()
    assert state.params["w"] == 0.5**10


def test_it_sees_a_state_that_a_callback_has_put_in_place():
    def double(ctx):
        ctx.replace_state(ctx.state.replace(params={"w": 4 * ctx.state.params["w"]}))

    ds = kd.data.OnPolicyPipeline(make_batch=lambda state, key: {"x": state.params["w"][None]})
    callbacks = {"double": toys.callback(on_step_end=double)}
    assert trainer(ds, optimizer=optax.sgd(0.5), callbacks=callbacks).train()[0].params["w"] == 1024


def test_its_keys_follow_the_seed_and_the_cursor(tmp_path):
    keys = []

    def make_batch(state, key):
        keys.append(tuple(jax.random.key_data(key).tolist()))
        return noisy_weight(state, key)

    ds = kd.data.OnPolicyPipeline(make_batch=make_batch, element_spec={"x": np.zeros(2, "f")})
    whole = trainer(ds, optimizer=optax.sgd(0.1))
    unbroken, _ = whole.train()
    for stop in 3, None:
        resumed, _ = whole.replace(workdir=tmp_path, stop_after_steps=stop).train()
    toys.assert_same_bits(resumed, unbroken)
    whole.replace(seed=1).train()
    assert keys[:10] == keys[10:20]
    assert (len(keys), len(set(keys))) == (30, 20)


def test_its_batches_may_vary_in_size():
    ds = kd.data.OnPolicyPipeline(
        make_batch=lambda state, key: {"x": np.ones(1 + int(state.step) % 3, "f")}
    )
    assert trainer(ds).train()[0].params["w"] == -9


@pytest.mark.parametrize(
    ("later", "message"),
    [
        ({"x": np.ones(1, "f"), "y": np.ones(1, "f")}, r"`batch\.y` from nothing to 1-D float32"),
        ({"x": np.ones(1, "i")}, r"`batch\.x` from 1-D float32 to 1-D int32"),
        ({"x": np.ones((1, 1), "f")}, r"`batch\.x` from 1-D float32 to 2-D float32"),
    ],
)
def test_a_batch_of_another_structure_is_refused_and_the_run_is_saved(tmp_path, later, message):
    ds = kd.data.OnPolicyPipeline(
        make_batch=lambda state, key: later if state.step == 3 else {"x": np.ones(1, "f")}
    )
    with pytest.raises(
        UserError, match=rf"OnPolicyPipeline\.make_batch changes {message} in b.* 3"
    ):
        (run := trainer(ds, workdir=tmp_path)).train()
    assert run.checkpointer.latest_step == 3


def test_misuse_is_named():
    ds = kd.data.OnPolicyPipeline(make_batch=noisy_weight)
    with pytest.raises(UserError, match="only as the train_ds of a running trainer"):
        next(iter(ds))
    with pytest.raises(UserError, match=r"OnPolicyPipeline\.make_batch must be a function"):
        kd.data.OnPolicyPipeline(make_batch=[1])
    with pytest.raises(UserError, match=r"IterablePipeline\.lookahead must be"):
        kd.data.IterablePipeline(source=itertools.count, lookahead=-1)
    with pytest.raises(UserError, match=r"OnPolicyPipeline\.batch_size is 3, but .* \(2,\)"):
        trainer(ds.replace(batch_size=3)).check()
    with pytest.raises(UserError, match=r"OnPolicyPipeline\.batch_size is 3, but .* \(2,\)"):
        ds.replace(batch_size=3, element_spec={"x": [0.0, 0.0]})
    with pytest.raises(UserError, match="would never end"):
        trainer(ds, num_train_steps=None).check()
