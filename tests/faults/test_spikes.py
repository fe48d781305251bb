"""`SpikeGuard` on a real run: a linear regression with noise, whose best loss is 0.01."""

import functools
import json
import re
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from kauldron_lite import cli, kd, kontext
from kauldron_lite._errors import UserError
from tests import toys
from tests.faults import runs

SIZE, STEPS = 16, 400
WEIGHTS = np.float32([1, -2, 0.5, 1])


class Linear(nn.Module):
    x: kontext.Key = "batch.x"

    @nn.compact
    def __call__(self, x):
        return nn.Dense(1, name="dense")(x)


def regression(workdir=None, bad=(), *, shift=300.0, guard=True, callbacks=(), **fields):
    """The targets of the `bad` batches are off by `shift`."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, SIZE, 4)).astype(np.float32)
    y = (x @ WEIGHTS + 0.1 * rng.normal(size=(1500, SIZE))).astype(np.float32)
    y[list(bad)] += shift
    settings = {} if guard is True else guard
    defaults = {
        "workdir": workdir,
        "model": Linear(),
        "train_ds": toys.pipeline({"x": x.reshape(-1, 4), "y": y.reshape(-1, 1)}, SIZE),
        "train_losses": {"l2": kd.losses.L2(preds="preds", targets="batch.y")},
        "train_metrics": {},
        "optimizer": optax.sgd(lambda step: jnp.where(step < 60, 0.05, 0.002)),
        "num_train_steps": STEPS,
        "log_metrics_every": 20,
        "checkpointer": kd.ckpts.Checkpointer(save_interval_steps=40, max_to_keep=1),
        "callbacks": dict(callbacks)
        | ({"guard": kd.callbacks.SpikeGuard(**settings)} if guard is not False else {}),
    }
    return toys.trainer(**defaults | fields)


def excess_loss(trainer):
    dense = trainer.train()[0].params["dense"]
    return float(np.sum((dense["kernel"][:, 0] - WEIGHTS) ** 2) + dense["bias"][0] ** 2)


def record(workdir):
    saved = json.loads((workdir / "recovery.json").read_text())
    return [x["step"] for x in saved["refusals"] if not x["is_abandoned"]], saved["rewinds"]


def sabotage(change, at=210):
    """Changes the weights after batch `at`, as an update that looks harmless might."""

    def act(ctx):
        if ctx.batch_number == at:
            ctx.replace_state(ctx.state.replace(params=jax.tree.map(change, ctx.state.params)))

    return {"sabotage": toys.callback(when=kd.callbacks.Once(at + 1), on_step_end=act)}


@pytest.mark.parametrize("model", [toys.Mlp(dropout=0.3), toys.Cnn()], ids=["mlp", "cnn"])
def test_a_healthy_run_keeps_its_bits(model):
    plain = toys.trainer(model=model, num_train_steps=120)
    guarded = plain.replace(callbacks={"guard": kd.callbacks.SpikeGuard()})
    toys.assert_same_bits(guarded.train()[0], plain.train()[0])


@pytest.mark.parametrize("bad", [range(300, 301), range(300, 330)], ids=["one", "thirty"])
def test_bad_batches_are_refused(tmp_path, bad, capsys):
    assert excess_loss(regression(bad=bad, guard=False)) > 0.5
    assert excess_loss(regression(tmp_path, bad)) < 0.001
    assert record(tmp_path) == ([batch + 1 for batch in bad], [])
    capsys.readouterr()
    cli.main(["compare", str(tmp_path)])
    said = " ".join(capsys.readouterr().out.split())
    assert re.search(r"Refused steps? 301 .*batch.* 300.* is \S+ at step 301, far above", said)


def test_without_checkpoints_it_refuses_what_is_not_finite_up_to_its_patience():
    seen = toys.callback(when=kd.callbacks.Once(4), on_step_end=lambda ctx: rates.append(ctx.lr))
    rates = []
    assert excess_loss(regression(bad=[3, 200], shift=np.nan, callbacks={"seen": seen})) < 0.001
    assert rates == [None]
    with pytest.raises(kd.train.NonFiniteError, match=r"step 206\..* 5 updates .* no checkpoint"):
        regression(bad=range(200, 300), shift=np.nan, guard={"patience": 5}).train()


def test_a_new_level_of_the_data_is_accepted(tmp_path):
    trainer = regression(tmp_path, range(200, 1500), shift=5.0, num_train_steps=1400)
    assert trainer.train()[0].params["dense"]["bias"] == pytest.approx(5, abs=0.1)
    assert record(tmp_path) == ([*range(201, 251)], [])


@pytest.fixture(scope="module")
def healed(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("healed")
    trainer = regression(workdir, callbacks=sabotage(lambda x: x + 3))
    return workdir, trainer.train()[0]


def test_sick_weights_are_healed_by_a_rewind(healed):
    workdir, _ = healed
    assert excess_loss(regression(guard=False, callbacks=sabotage(lambda x: x + 3))) > 5
    assert excess_loss(regression(workdir)) < 0.001
    refused, (rewind,) = record(workdir)
    assert not refused and (rewind["from_step"], rewind["step"]) == (261, 175)
    assert (rewind["first_batch"], rewind["skip_batches"]) == (175, 87)
    assert toys.steps(workdir) == [1, *range(20, STEPS + 1, 20)]


def test_healing_depends_on_no_checkpoint_chunk_or_resume(healed, tmp_path):
    again = functools.partial(
        regression, tmp_path, steps_per_dispatch=7, checkpointer=kd.ckpts.Checkpointer()
    )
    for stop in (110, 230):
        again(callbacks=sabotage(lambda x: x + 3), stop_after_steps=stop).train()
    dies = {"dies": toys.callback(when=kd.callbacks.Once(150), on_step_end=runs.raising(OSError))}
    with pytest.raises(OSError):  # On the way from the checkpoint to the skip.
        again(callbacks=sabotage(lambda x: x + 3) | dies).train()
    toys.assert_same_bits(again(callbacks=sabotage(lambda x: x + 3)).train()[0], healed[1])
    assert toys.rows(tmp_path) == toys.rows(healed[0])


def test_weights_that_are_not_finite_are_rewound(tmp_path):
    trainer = regression(tmp_path, guard={"patience": 35}, callbacks=sabotage(lambda x: x * np.nan))
    assert excess_loss(trainer) < 0.001
    assert "not finite" in record(tmp_path)[1][0]["reason"]


def test_it_gives_up_with_a_diagnosis(tmp_path):
    too_high = optax.sgd(lambda step: jnp.where(step < 200, 0.05, 3.0))
    with pytest.raises(UserError, match=r"has rewound 2 time.*last healthy at step \d+"):
        regression(tmp_path, optimizer=too_high, guard={"max_rewinds": 2, "patience": 10}).train()
    assert [x["step"] for x in record(tmp_path)[1]] == [175, 150]


def test_a_guard_can_be_added_and_removed(tmp_path):
    regression(tmp_path, [250], guard=False, stop_after_steps=130).train()
    regression(tmp_path, [250], stop_after_steps=300).train()
    state = regression(tmp_path, [250], guard=False).train()[0]
    toys.assert_same_bits(state, regression(bad=[250]).train()[0])
    shutil.rmtree(tmp_path / "checkpoints")  # A new run drops the old one's record.
    regression(tmp_path, num_train_steps=2).train()
    assert not (tmp_path / "recovery.json").exists()


def test_one_guard_is_enough():
    with pytest.raises(UserError, match="one SpikeGuard, but callbacks has other and guard"):
        regression(callbacks={"other": kd.callbacks.SpikeGuard()}).check()


def test_new_data_that_makes_the_weights_forget_the_old_costs_one_rewind(tmp_path, capsys):
    """From batch 410 on, the targets are 1 higher and noisier: too little for many spikes."""
    noise = np.random.default_rng(1).normal(size=(1500, SIZE))
    shift = np.where(np.arange(1500)[:, None] < 410, noise, 1 + 1.6 * noise)
    fields = {"optimizer": optax.sgd(0.03), "num_train_steps": 900}
    fields["checkpointer"] = kd.ckpts.Checkpointer()
    trainer = regression(tmp_path, range(1500), shift=shift, **fields)
    assert trainer.train()[0].params["dense"]["bias"] == pytest.approx(1, abs=0.2)
    assert len(record(tmp_path)[1]) == 1
    assert "did no better on these batches" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(("good_reads", "saved"), [(0, 160), (1, 161)], ids=["in", "after"])
def test_data_that_fails_around_a_trial_loses_no_step(tmp_path, good_reads, saved):
    batches = list(regression(bad=range(150, 200), shift=5.0).train_ds.replace(num_epochs=1))[:200]
    reads_left = [np.inf]

    def source():
        reads_left[0] -= 1
        if reads_left[0] < 0:
            raise OSError("The disk has gone.")
        return iter(batches)

    arm = runs.once_at(155, lambda _: reads_left.__setitem__(0, good_reads))
    fields = {"train_ds": kd.data.IterablePipeline(source), "num_train_steps": 190}
    trainer = regression(tmp_path, guard={"patience": 10}, callbacks={"arm": arm}, **fields)
    with pytest.raises(OSError, match="The disk has gone"):
        trainer.train()
    assert trainer.checkpointer.latest_step == saved
