"""Things that happen to a run's files and numbers while it goes on."""

import json
import shutil

import numpy as np
import optax
import pytest

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from tests import toys
from tests.faults import runs


def watched(workdir, rate=1.0, **fields):
    """The loss of an evaluation is the weight, which each update lowers by `rate`."""
    defaults = {
        "workdir": workdir,
        "num_train_steps": 30,
        "optimizer": optax.sgd(rate),
        "eval_ds": toys.scalar_trainer([1, 1]).train_ds,
        "checkpointer": kd.ckpts.Checkpointer(save_on_steps=[20, 25]),
        "evals": {"every": kd.evals.Evaluator(run=kd.evals.StandaloneEveryCheckpoint())},
    }
    return toys.scalar_trainer([1, 1], **defaults | fields)


def test_a_watcher_evaluates_retrained_steps_again(tmp_path):
    watched(tmp_path).train()
    watched(tmp_path).continuous_eval()
    for step in (25, 30):
        shutil.rmtree(tmp_path / f"checkpoints/ckpt_{step}")
    watched(tmp_path, rate=2.0).train()
    watched(tmp_path).continuous_eval()
    rows = toys.rows(tmp_path, "every")
    assert [(x["step"], x["losses/total"]) for x in rows] == [(20, -19), (25, -29), (30, -39)]
    assert watched(tmp_path).continuous_eval() == {}


def test_a_repeated_save_keeps_its_metrics(tmp_path):
    fields = {
        "evals": {"eval": kd.evals.Evaluator(run=kd.evals.EveryNSteps(2))},
        "checkpointer": kd.ckpts.Checkpointer(
            save_interval_steps=2, max_to_keep=1, best_metric_path="eval/losses/total"
        ),
    }
    watched(tmp_path, stop_after_steps=2, **fields).train()
    again = toys.callback(on_train_begin=lambda ctx: ctx.request_save())
    trainer = watched(tmp_path, stop_after_steps=8, callbacks={"again": again}, **fields)
    trainer.train()
    assert (trainer.checkpointer.best_step, trainer.checkpointer.all_steps) == (2, [2, 8])


class Counter(kd.callbacks.Callback):
    begun = 0

    def on_step_begin(self, ctx):
        self.begun += 1

    def state_dict(self):
        return {"begun": self.begun}

    def load_state_dict(self, state):
        self.begun = state["begun"]


@pytest.mark.parametrize(("interval", "steps"), [(100, [7]), (5, [5, 7])])
def test_the_step_before_a_nan_is_saved(tmp_path, interval, steps):
    def trainer(**callbacks):
        return toys.scalar_trainer(
            [1] * 7 + [np.nan, 1, 1],
            workdir=tmp_path,
            checkpointer=kd.ckpts.Checkpointer(save_interval_steps=interval, max_to_keep=1),
            callbacks={"counter": Counter(), **callbacks},
        )

    with pytest.raises(kd.train.NonFiniteError, match="at step 8"):
        trainer().train()
    assert trainer().checkpointer.all_steps == steps
    resumed = trainer(guard=kd.callbacks.NanGuard())
    assert resumed.train()[0].params["w"] == 1 - 9
    assert resumed.callbacks["counter"].begun == 10


def replace(path):
    (draft := path.with_name("draft")).write_bytes(path.read_bytes())
    draft.replace(path)


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        (lambda path: path.unlink(), []),
        (lambda path: shutil.rmtree(path.parent), []),
        (replace, [1, 2, 3, 4]),
        (lambda path: path.write_bytes(b""), []),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), [1, 2, 3]),
    ],
    ids=["removed", "folder removed", "replaced", "emptied", "cut"],
)
def test_later_rows_reach_a_log_that_has_changed(tmp_path, change, kept):
    act = runs.once_at(5, lambda _: change(tmp_path / "train/metrics.jsonl"))
    toys.scalar_trainer([1, 1], workdir=tmp_path, log_metrics_every=1, callbacks={"a": act}).train()
    assert toys.steps(tmp_path) == [*kept, *range(5, 11)]
    assert kd.train.TensorBoardWriter(workdir=tmp_path).last_step() == 10


@pytest.mark.parametrize("every", [1, 100])
def test_a_moved_workdir_is_an_error(tmp_path, every):
    workdir = tmp_path / "run"
    act = runs.once_at(5, lambda _: workdir.rename(tmp_path / "moved"))
    with pytest.raises(UserError, match="was moved or deleted during the run"):
        toys.scalar_trainer(
            [1, 1], workdir=workdir, log_metrics_every=every, callbacks={"a": act}
        ).train()
    assert not workdir.exists()
    assert json.loads((tmp_path / "moved/status.json").read_text())["state"] == "running"
