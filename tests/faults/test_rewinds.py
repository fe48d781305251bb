"""Going back to a checkpoint: from a callback, by hand, and with a kill on the way."""

import json
import shutil

import numpy as np
import pytest

from kauldron_lite import cli, kd
from kauldron_lite._errors import UserError
from kauldron_lite.checkpoints import _store
from kauldron_lite.loop import _rewind, _workdir
from tests import toys
from tests.faults import runs
from tests.faults.test_mishaps import watched


def back_from(step, *args, event="on_step_end", **kwargs):
    def act(ctx):
        if ctx.step == step and not ctx.rewinds:
            ctx.request_rewind(*args, **kwargs)

    return {"back": toys.callback(**{event: act})}


@pytest.mark.parametrize(
    ("step", "event", "target"),
    [
        (11, "on_step_end", 4),
        (12, "on_step_end", None),
        (10, "on_step_begin", 8),
        (9, "on_eval_end", None),
        (12, "on_epoch_end", 4),
        (14, "on_checkpoint_save", 8),
    ],
)
def test_with_nothing_skipped_the_run_repeats_itself(tmp_path, unbroken, step, event, target):
    assert unbroken.is_reached_by(runs.trainer(tmp_path, back_from(step, target, event=event)))
    (rewind,) = json.loads((tmp_path / "recovery.json").read_text())["rewinds"]
    assert (rewind["step"], rewind["reason"]) == (target or 8, "callbacks.back asked.")
    assert toys.steps(tmp_path / "checkpoints/abandoned_1") == [*range(1, step + 1)]


class Stateful:
    def __init__(self):
        self.next = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.next += 1
        return {"x": np.float32([self.next - 1])}

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def numbers():
    return ({"x": np.float32([n])} for n in range(100))


PIPELINES = {
    "arrays": lambda: toys.pipeline({"x": np.arange(100, dtype=np.float32)}, 1),
    "function": lambda: kd.data.IterablePipeline(numbers),
    "on demand": lambda: kd.data.IterablePipeline(numbers, lookahead=0),
    "stateful": lambda: kd.data.IterablePipeline(Stateful()),
    "unknown length": lambda: kd.data.IterablePipeline(numbers, num_epochs=1),
}


def counting(workdir, kind="arrays", **fields):
    """Batch n is the number n, and the weight is 1 less the sum of the batches."""
    defaults = {
        "workdir": workdir,
        "train_ds": PIPELINES[kind](),
        "log_metrics_every": 1,
        "checkpointer": kd.ckpts.Checkpointer(save_interval_steps=2, max_to_keep=None),
    }
    return toys.scalar_trainer([0], **defaults | fields)


def weight_after(*stretches):
    return 1 - sum(map(sum, stretches))


@pytest.mark.parametrize("kind", sorted(PIPELINES))
def test_batches_are_passed_over(tmp_path, kind):
    expected = weight_after(range(4), range(9, 15))
    assert counting(tmp_path, kind, callbacks=back_from(7, 4, 5)).train()[0].params["w"] == expected
    for step in (4, 6, 8, 10):  # From an earlier checkpoint, the run comes to the same skip.
        shutil.rmtree(tmp_path / f"checkpoints/ckpt_{step}")
    assert counting(tmp_path, kind).train()[0].params["w"] == expected


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    counting(workdir := tmp_path_factory.mktemp("counted")).train()
    return workdir


@pytest.fixture
def run(counted, tmp_path):
    return shutil.copytree(counted, tmp_path / "run")


def test_a_rewind_by_hand_changes_only_the_workdir(run, capsys):
    (trainer := counting(run)).rewind(4, skip_batches=3)
    assert trainer.checkpointer.all_steps == [2, 4] and toys.steps(run) == [1, 2, 3, 4]
    assert kd.train.TensorBoardWriter(workdir=run).last_step() == 4
    assert not (run / "train_complete.txt").exists()
    aside = kd.ckpts.Checkpointer(workdir=run / "checkpoints/abandoned_1")
    assert aside.all_steps == [6, 8, 10]
    assert aside.restore(trainer.state_specs).params["w"] == weight_after(range(10))
    assert trainer.train()[0].params["w"] == weight_after(range(4), range(7, 13))

    trainer.rewind(8, skip_batches=1)
    assert trainer.train()[0].params["w"] == weight_after(range(4), range(7, 11), range(12, 14))
    trainer.rewind(4)  # The skips lay in what it abandons.
    assert trainer.train()[0].params["w"] == weight_after(range(10))

    capsys.readouterr()
    assert cli.main(["compare", str(run)]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "Rewound from step 10 to step 4, skipping batches 4 to 6." in said


class Killed(BaseException):
    pass


def test_a_kill_at_any_point_of_a_rewind_changes_nothing(tmp_path, monkeypatch):
    """It dies before the first, second… change to a file, until a rewind gets through."""
    left = [None]

    def mortal(function):
        def call(*args, **kwargs):
            if left[0] is not None:
                left[0] -= 1
                if left[0] < 0:
                    left[0] = None
                    raise Killed
            return function(*args, **kwargs)

        return call

    def launch(workdir, changes=None):
        arm = runs.once_at(9, lambda _: left.__setitem__(0, changes))
        disarm = toys.callback(on_step_begin=lambda _: left.__setitem__(0, None))
        callbacks = {"arm": arm, "disarm": disarm, **back_from(9, 4, 3)}
        return counting(workdir, callbacks=callbacks).train()[0].params["w"]

    counting(tmp_path / "start", stop_after_steps=8).train()
    for owner, name in [
        (_workdir, "replace_file"),
        (_rewind, "copy_logs"),
        (_store.Store, "_flush"),
        (kd.train.JsonlWriter, "rewind"),
    ]:
        monkeypatch.setattr(owner, name, mortal(getattr(owner, name)))
    for changes in range(100):
        workdir = shutil.copytree(tmp_path / "start", tmp_path / str(changes))
        try:
            launch(workdir, changes)
            break
        except Killed:
            assert launch(workdir) == weight_after(range(4), range(7, 13))
        assert toys.steps(workdir) == [*range(1, 11)]
        assert len(json.loads((workdir / "recovery.json").read_text())["rewinds"]) == 1
    assert 7 <= changes < 99


def test_a_watcher_and_the_best_checkpoint_follow(tmp_path):
    watched(tmp_path).train()
    watched(tmp_path).continuous_eval()
    best = kd.ckpts.Checkpointer(
        workdir=tmp_path, best_metric_path="train/losses/total", best_mode="min"
    )
    assert best.best_step == 30
    watched(tmp_path).rewind(20)
    assert toys.steps(tmp_path, "every") == [20]
    assert best.best_step == 20
    watched(tmp_path, rate=2.0).train()
    watched(tmp_path).continuous_eval()
    assert [x["losses/total"] for x in toys.rows(tmp_path, "every")] == [-19, -29, -39]


def test_a_callback_that_was_added_later_is_reset(run):
    history = kd.callbacks.History()
    counting(run, num_train_steps=14, callbacks={"h": history, **back_from(13, 8)}).train()
    assert [row["step"] for row in history.steps] == [*range(9, 15)]


def test_what_cannot_be_rewound_is_refused_and_changes_no_file(run):
    (manifest := run / "checkpoints/ckpt_6/manifest.json").write_text(manifest.read_text()[:-9])
    before, short = runs.files_in(run), PIPELINES["arrays"]().replace(num_epochs=1)
    for fields, args, message in [
        ({}, (5,), "no usable checkpoint of step 5. There are steps 2, 4, 6, 8, 10."),
        ({}, (6,), "ckpt_6 is damaged.* There are steps 2, 4, 8, 10."),
        ({}, (-1,), "step to rewind to must be a whole number"),
        ({}, (4, -1), "skip_batches must be a whole number"),
        ({"train_ds": short}, (4, 95), "Cannot skip 95 batches"),
        ({"checkpointer": None}, (4,), "needs a workdir and a kd.ckpts.Checkpointer"),
    ]:
        with pytest.raises(UserError, match=message):
            counting(run, **fields).rewind(*args)
    assert runs.files_in(run) == before


@pytest.mark.parametrize(
    ("event", "act", "message"),
    [
        ("on_step_end", lambda ctx: ctx.config.rewind(4), "is in use by process"),
        ("on_step_end", lambda ctx: ctx.request_rewind(), "10 times in a row"),
        ("on_train_end", lambda ctx: ctx.request_rewind(), "Training has ended"),
    ],
    ids=["running", "endless", "late"],
)
def test_a_rewind_at_the_wrong_time_is_refused(run, event, act, message):
    with pytest.raises(UserError, match=message):
        counting(run, num_train_steps=11, callbacks={"a": toys.callback(**{event: act})}).train()


def test_an_iterator_cannot_go_back(tmp_path):
    once = kd.data.IterablePipeline(numbers())
    with pytest.raises(UserError, match=r"SpikeGuard could not rewind: .*source is an iterator"):
        counting(tmp_path, train_ds=once, callbacks={"guard": kd.callbacks.SpikeGuard()}).check()
    with pytest.raises(UserError, match=r"callbacks\.back.*source is an iterator"):
        counting(tmp_path, train_ds=once, callbacks=back_from(3)).train()


def test_a_request_that_cannot_be_met_loses_nothing(tmp_path):
    checkpointer = kd.ckpts.Checkpointer(save_interval_steps=4, max_to_keep=1)
    trainer = counting(tmp_path, checkpointer=checkpointer, callbacks=back_from(7, 3))
    with pytest.raises(UserError, match=r"no usable checkpoint of step 3\. There are steps 4\."):
        trainer.train()
    assert trainer.checkpointer.all_steps == [4, 7]


def test_what_an_older_run_has_set_aside_stays(run):
    (trainer := counting(run)).rewind(4)
    (run / "recovery.json").unlink()
    trainer.train()
    trainer.rewind(6)
    folders = sorted(run.glob("checkpoints/abandoned_1*"))
    assert [kd.ckpts.Checkpointer(workdir=x).all_steps for x in folders] == [[8, 10], [6, 8, 10]]
