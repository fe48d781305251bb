"""A user's own `Pipeline`, and the data sets derived from one."""

import dataclasses
import json
import threading
import types

import jax
import numpy as np
import pytest

from kauldron_lite import data, sharding
from kauldron_lite._errors import UserError
from kauldron_lite._inherit import fill


@dataclasses.dataclass(frozen=True, kw_only=True)
class Counting(data.Pipeline):
    batches: int = 4
    made: list = dataclasses.field(default_factory=list)

    def __iter__(self):
        for number in range(self.batches):
            self.made.append(number)
            yield {"x": np.full(self.host_batch_size, number)}


def firsts(batches):
    return [int(batch["x"][0]) for batch in batches]


def endless():
    return data.InMemoryPipeline(loader=lambda: {"x": np.arange(2)}, batch_size=1)


def test_a_subclass_needs_only_iter():
    ds = fill(Counting(batch_size=8), types.SimpleNamespace(seed=3))
    assert ds.element_spec == {"x": jax.ShapeDtypeStruct((8,), np.int32)}
    assert (ds.seed, bool(ds), ds.endless) == (3, True, False)
    assert ds.steps_per_epoch is ds.num_examples is None
    assert firsts(list(ds.take(3))) == [0, 1, 2]
    assert firsts(ds.iter_from(3)) == [3]
    assert firsts(ds.iter_from(9)) == []
    assert ds.iter_from(0).get_state() is None
    epoch = ds.one_pass()
    assert firsts(epoch) == firsts(epoch) == [0, 1, 2, 3]
    with pytest.raises(TypeError):
        len(ds)


def test_a_subclass_may_have_fields_named_like_our_properties():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Repeating(Counting):
        num_examples: int
        steps_per_epoch: int | None = 2
        endless: bool = True

    ds = Repeating(batch_size=1, num_examples=2)
    assert (firsts(ds.one_pass()), ds.num_examples) == ([0, 1], 2)
    with pytest.raises(UserError, match="num_batches"):
        ds.replace(steps_per_epoch=None).one_pass()


def test_the_state_of_a_subclasss_iterator_replaces_skipping():
    class Counter:
        number = 0

        def __next__(self):
            self.number += 1
            return {"x": [self.number - 1]}

        def get_state(self):
            return bytes([self.number])

        def set_state(self, state):
            (self.number,) = state

    class Stateful(data.Pipeline):
        def __iter__(self):
            return Counter()

    batches = Stateful().iter_from(0)
    next(batches)
    state = json.loads(json.dumps(batches.get_state()))
    assert next(Stateful().iter_from(10**15, state))["x"] == [1]
    with pytest.raises(UserError, match="no load_state_dict"):
        Counting(batch_size=1).iter_from(1, state)


def test_the_spec_is_that_of_the_global_batch(as_host):
    as_host(1, 2)
    ds = Counting(batch_size=8)
    assert (next(iter(ds))["x"].shape, ds.element_spec["x"].shape) == ((4,), (8,))


def test_a_pipeline_with_no_batch_is_refused():
    with pytest.raises(UserError, match="Counting yields no batch"):
        _ = Counting(batch_size=1, batches=0).element_spec


def test_take_knows_its_length():
    assert firsts(endless().take(3)) == [0, 1, 0]
    assert (len(endless().take(3)), len(endless().replace(num_epochs=1).take(3))) == (3, 2)


def test_map_changes_the_batches_and_the_spec():
    ds = Counting(batch_size=2).map(lambda batch: {"x": batch["x"][:1] + 0.5})
    assert [batch["x"].tolist() for batch in ds.take(2)] == [[0.5], [1.5]]
    assert ds.element_spec == {"x": jax.ShapeDtypeStruct((1,), np.float32)}


def test_cache_keeps_only_a_complete_pass():
    ds = Counting(batch_size=1)
    cached = ds.take(2).cache()
    next(iter(cached))
    assert firsts(cached) == firsts(cached) == [0, 1]
    assert ds.made == [0, 0, 1]
    with pytest.raises(UserError, match="take"):
        endless().map(dict).cache()


def test_prefetch_reads_ahead_and_keeps_the_order():
    third = threading.Event()
    ds = Counting(batch_size=1).map(lambda batch: (batch["x"] == 2 and third.set()) or batch)
    batches = iter(ds.prefetch(2))
    assert next(batches)["x"] == 0
    assert third.wait(60)
    assert firsts(batches) == [1, 2, 3]


def test_prefetch_passes_an_error_on():
    with pytest.raises(KeyError, match="y"):
        list(Counting(batch_size=1).map(lambda batch: batch["y"]).prefetch())


def test_device_put_splits_the_first_dimension_by_default():
    ds = Counting(batch_size=16)
    assert next(iter(ds.device_put()))["x"].addressable_shards[0].data.shape == (2,)
    assert next(iter(ds.device_put(sharding.REPLICATED)))["x"].is_fully_replicated
    assert ds.device_put().element_spec == ds.element_spec
