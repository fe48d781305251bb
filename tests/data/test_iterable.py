import collections
import itertools
import json

import jax
import numpy as np
import pytest

from kauldron_lite._errors import UserError
from kauldron_lite.data import IterablePipeline


def batches(count=3):
    return ({"x": np.full(2, number)} for number in range(count))


def firsts(batches, count=None):
    return [int(batch["x"][0]) for batch in itertools.islice(batches, count)]


class Stateful:
    """Like TorchData's loader: the position is the source's, and each pass has new values."""

    def __init__(self, extra=None):
        self.number, self.extra, self.made, self.resumed = 0, extra, 0, False

    def __iter__(self):
        left, self.resumed = -self.number % 3 if self.resumed else 3, False
        for _ in range(left):
            self.number, self.made = self.number + 1, self.made + 1
            yield {"x": [self.number - 1]}

    def state_dict(self):
        return {"number": self.number, "extra": self.extra}

    def load_state_dict(self, state):
        self.number, self.extra, self.resumed = state["number"], state["extra"], True


def state_after(ds, step):
    stream = ds.iter_from(0)
    firsts(stream, step)
    return json.loads(json.dumps(stream.get_state(), allow_nan=False))


@pytest.mark.parametrize("source", [batches, list(batches())])
def test_a_source_is_read_once_an_epoch(source):
    ds = IterablePipeline(source=source, num_epochs=2)
    assert firsts(ds) == firsts(ds) == [0, 1, 2, 0, 1, 2]
    assert firsts(ds.iter_from(4)) == [1, 2]
    assert firsts(ds.iter_from(7)) == []
    epoch = ds.one_pass()
    assert firsts(epoch) == firsts(epoch) == [0, 1, 2]
    assert firsts(ds.replace(num_epochs=None), 7) == [0, 1, 2, 0, 1, 2, 0]


def test_the_length_comes_from_the_source():
    ds = IterablePipeline(source=list(batches()), num_epochs=2)
    assert (ds.steps_per_epoch, len(ds), ds.endless) == (3, 6, False)
    assert len(ds.replace(source=list(batches(5)))) == 10
    assert ds.replace(source=batches).steps_per_epoch is None
    with pytest.raises(TypeError):
        len(ds.replace(source=batches))


def test_a_stated_epoch_reads_the_source_on():
    ds = IterablePipeline(source=lambda: batches(10**9), steps_per_epoch=2, num_epochs=3)
    assert (firsts(ds), len(ds)) == ([0, 1, 2, 3, 4, 5], 6)
    assert firsts(ds.iter_from(4)) == [4, 5]
    assert firsts(ds.one_pass()) == [0, 1]


def test_an_endless_pipeline_has_one_pass_only_if_its_length_is_known():
    assert firsts(IterablePipeline(source=list(batches())).one_pass()) == [0, 1, 2]
    with pytest.raises(UserError, match="num_epochs=1"):
        IterablePipeline(source=batches).one_pass()


def test_looking_does_not_consume_a_one_shot_iterator():
    ds = IterablePipeline(source=batches(), num_epochs=1)
    assert ds.element_spec == {"x": jax.ShapeDtypeStruct((2,), np.int32)}
    assert firsts(ds, 1) == [0]
    assert firsts(ds.replace(seed=1)) == [0, 1, 2]
    assert ds.replace(seed=2).element_spec == ds.element_spec


def test_a_one_shot_iterator_that_is_needed_again_is_refused():
    epoch = IterablePipeline(source=batches(), num_epochs=1).one_pass()
    assert firsts(epoch, 2) == [0, 1]
    shared = batches()
    for again in (epoch, IterablePipeline(source=batches())):
        with pytest.raises(UserError, match="only once"):
            firsts(again)
    with pytest.raises(UserError, match="exhausted"):
        firsts(IterablePipeline(source=lambda: shared))
    with pytest.raises(UserError, match="only once"):
        IterablePipeline(source=batches(), num_epochs=2)


def test_two_readers_do_not_steal_each_others_batches():
    ds = IterablePipeline(source=batches, num_epochs=1)
    assert [firsts(pair) for pair in zip(ds, ds, strict=True)] == [[0, 0], [1, 1], [2, 2]]


@pytest.mark.parametrize("step", range(1, 10))
@pytest.mark.parametrize("arguments", [{"num_epochs": 3}, {"num_epochs": 1, "steps_per_epoch": 9}])
def test_a_resume_uses_the_sources_own_state(step, arguments):
    state = state_after(IterablePipeline(source=Stateful(), **arguments), step)
    ds = IterablePipeline(source=Stateful(), **arguments)
    assert ds.element_spec["x"].shape == (1,)
    assert firsts(ds.iter_from(step, state)) == list(range(step, 9))
    assert ds.source.made == 1 + 9 - step


def test_a_state_comes_back_with_its_types():
    extra = {1: (2, [b"\xff", None, True]), "inf": float("inf"), "a": np.eye(2, dtype=np.uint32)}
    ds = IterablePipeline(source=Stateful())
    next(ds.iter_from(1, state_after(IterablePipeline(source=Stateful(extra)), 1)))
    assert repr(ds.source.extra) == repr(extra)


def test_a_state_that_cannot_be_saved_falls_back_to_skipping(caplog):
    assert state_after(IterablePipeline(source=Stateful(extra=object())), 1) is None
    assert "a resume will skip" in caplog.text


def test_tensors_and_lists_become_arrays():
    class Tensor:
        dtype = "torch.int64"
        detach = cpu = lambda self: self

        def numpy(self):
            return np.arange(2)

    pair = collections.namedtuple("pair", ["x", "y"])
    source = [[Tensor(), collections.UserDict(name=["a", "b"], pair=pair(Tensor(), [0.5, 1]))]]
    tensor, rest = next(iter(IterablePipeline(source=source)))
    np.testing.assert_array_equal(tensor, np.arange(2, dtype=np.int32), strict=True)
    assert (rest["name"].tolist(), rest["pair"].y.dtype) == (["a", "b"], np.float32)


def test_each_hosts_source_gives_its_share(as_host):
    as_host(1, 2)
    assert IterablePipeline(source=batches, batch_size=4).element_spec["x"].shape == (4,)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": {"x": np.ones(3)}}, "use InMemoryPipeline"),
        ({"source": 3}, "iterable of batches"),
        ({"source": lambda: None}, "returns must be an iterable"),
        ({"source": []}, "yields no batch"),
        ({"source": [{"id": [2**40]}]}, "'id' holds"),
        ({"source": batches, "batch_size": 32}, r"32, but.*\(2,\)"),
        ({"source": batches, "steps_per_epoch": 0}, "whole number"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        _ = IterablePipeline(**arguments).element_spec
