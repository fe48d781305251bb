"""The position in the data is apart from the step."""

import itertools
import json

import numpy as np
import pytest

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from kauldron_lite.loop import _source
from tests import toys

ROWS = np.arange(64, dtype=np.float32)


def in_memory(size, rows=ROWS, **fields):
    return toys.pipeline({"x": rows}, size, **fields)


def grain(size, rows=ROWS, shuffle=False, drop_remainder=True, **fields):
    return kd.data.py.DataSource(
        data_source=[{"x": x} for x in rows],
        batch_size=size,
        shuffle=shuffle,
        batch_drop_remainder=drop_remainder,
        num_workers=0,
        **fields,
    )


def iterable(size):
    return kd.data.IterablePipeline(source=[{"x": x} for x in ROWS.reshape(-1, size)])


class Counting:
    """A source whose state counts examples."""

    def __init__(self, size):
        self.size, self.seen = size, 0

    def __iter__(self):
        while True:
            self.seen += self.size
            yield {"x": ROWS[self.seen - self.size : self.seen]}

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def launch(ds, stop, workdir=None, state=None, steps=16, **events):
    """The batches of one launch, and its last state."""
    seen = []
    watch = toys.callback(on_step_end=lambda ctx: seen.append(ctx.batch["x"].tolist()), **events)
    trainer = toys.scalar_trainer(
        [0], train_ds=ds, workdir=workdir, num_train_steps=steps, stop_after_steps=stop
    )
    return seen, trainer.replace(callbacks={"watch": watch}).train(state)[0]


@pytest.fixture(params=["resident", "streamed", "grain"])
def make(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(_source, "_RESIDENT_BYTES_ON_CPU", 0)
    return grain if request.param == "grain" else in_memory


def test_another_batch_size_goes_on_at_the_next_unseen_example(make, tmp_path):
    launch(make(4), 4, tmp_path)
    seen, state = launch(make(8), 5, tmp_path)
    assert seen == [list(range(16, 24))]
    means = [*ROWS[:16].reshape(4, 4).mean(1), ROWS[16:24].mean()]
    assert (state.step, state.params["w"]) == (5, 1 - sum(means))


def test_every_example_is_seen_once_an_epoch_whatever_the_batch_sizes(make, tmp_path):
    def ds(size):
        return make(size, ROWS[:10], shuffle=True, drop_remainder=False, num_epochs=3, seed=1)

    ends, seen = [], []
    for size, stop in (3, 1), (4, 4), (4, 5), (3, None):
        told = {"on_epoch_end": lambda ctx: ends.append((ctx.epoch, ctx.step))}
        seen += launch(ds(size), stop, tmp_path, steps=None, **told)[0]
    assert [len(batch) for batch in seen] == [3, 4, 3, 4, 4, 2, 3, 3, 3, 1]
    assert list(itertools.chain(*seen)) == [x for batch in ds(10) for x in batch["x"]]
    assert ends == [(0, 3), (1, 6), (2, 10)]
    assert (tmp_path / "train_complete.txt").read_text() == "finished at step 10\n"


def test_a_state_in_hand_brings_its_position():
    _, state = launch(in_memory(4), 4)
    assert launch(in_memory(8), 5, state=state)[0] == [list(range(16, 24))]


def test_a_source_that_skips_whole_batches_refuses_another_size_and_changes_no_file(tmp_path):
    launch(iterable(4), 4, tmp_path)
    files = {x: x.read_bytes() for x in tmp_path.rglob("*.json*")}
    with pytest.raises(UserError, match=r"batches of 8, but had 4.*next unseen example"):
        launch(iterable(8), 5, tmp_path)
    assert {x: x.read_bytes() for x in tmp_path.rglob("*.json*")} == files
    assert launch(iterable(4), 5, tmp_path)[0] == [[16, 17, 18, 19]]


def test_a_source_with_a_state_goes_on_from_it_with_a_warning(tmp_path, capsys):
    launch(kd.data.IterablePipeline(source=Counting(4)), 4, tmp_path)
    seen, _ = launch(kd.data.IterablePipeline(source=Counting(8)), 5, tmp_path)
    assert seen == [list(range(16, 24))]
    assert "only if that state counts examples" in capsys.readouterr().out


def test_a_state_trains_on_with_another_kind_of_source():
    _, state = launch(kd.data.IterablePipeline(source=lambda: Counting(4)), 2)
    other = kd.data.IterablePipeline(source=lambda: iterable(4).source)
    assert launch(other, 3, state=state)[0] == [[8, 9, 10, 11]]


@pytest.mark.parametrize(("sizes", "warns"), [((2, 4), False), ((4, 2), True), ((4, 8), True)])
def test_batches_of_varying_size_warn_if_they_start_otherwise(sizes, warns, tmp_path, capsys):
    def buckets(sizes):
        return kd.data.IterablePipeline(source=[{"x": ROWS[:size]} for size in sizes * 4])

    launch(buckets((2, 4)), 4, tmp_path)
    assert launch(buckets(sizes), 5, tmp_path)[0] == [ROWS[: sizes[0]].tolist()]
    assert ("may not be the examples that were seen" in capsys.readouterr().out) == warns


@pytest.mark.parametrize("num_epochs", [1, 2])
def test_an_epoch_with_too_little_left_for_the_new_batch_size_ends_once(num_epochs, tmp_path):
    ends = []
    listener = toys.callback(on_epoch_end=lambda ctx: ends.append((ctx.epoch, ctx.step)))
    for size, stop in (4, 4), (8, 4), (8, None):
        ds = in_memory(size, ROWS[:20], num_epochs=num_epochs)
        toys.scalar_trainer(
            [0],
            train_ds=ds,
            workdir=tmp_path,
            num_train_steps=None,
            stop_after_steps=stop,
            evals={"eval": kd.evals.Evaluator(run=kd.evals.EveryNEpochs(1), ds=ds)},
            callbacks={"ends": listener},
        ).train()
    assert ends == [(0, 4), (1, 6)][:num_epochs]
    assert toys.steps(tmp_path, "eval") == [4, 6][:num_epochs]


def test_the_progress_in_a_checkpoint_has_the_documented_keys(tmp_path):
    launch(in_memory(4), 3, tmp_path)
    manifest = json.loads((tmp_path / "checkpoints/ckpt_3/manifest.json").read_text())
    assert manifest["version"] == 2
    assert manifest["progress"] == {
        "loop": {
            "step": 3,
            "data_batches": 3,
            "data_batch_size": 4,
            "data_sizes_vary": False,
            "data_examples": 12,
            "data_position": None,
            "data_kind": "InMemoryPipeline",
            "num_examples": 64,
            "tokens_seen": None,
            "evaluated": [],
            "epochs_begun": 0,
            "epoch_steps": 3,
            "epoch_count": 3,
            "epoch_loss": 1.5 * 1 + 5.5 * -0.5 + 9.5 * -6,
            "saved_steps": [3],
            "callbacks": {},
            "hyperparams": {},
        }
    }


def test_a_copy_of_a_trainer_says_when_it_drops_the_rows_of_a_shared_history(capsys):
    first = toys.scalar_trainer(ROWS, callbacks={"history": kd.callbacks.History()})
    first.train()
    assert "History" not in capsys.readouterr().out
    first.replace(num_train_steps=3).train()
    assert "held another run's rows, up to step 10" in capsys.readouterr().out
