import collections
import dataclasses
import functools
import itertools
import json
import subprocess
import sys
import threading
import types

import grain
import jax
import numpy as np
import pytest

from kauldron_lite import kd
from kauldron_lite._errors import UserError


class Numbers:
    def __init__(self, count):
        self.count, self.read = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.read.append(index)
        return {"x": index}


class NoThirds(kd.data.FilterTransform):
    def filter(self, element):
        return element["x"] % 3 > 0


class Noise(grain.transforms.RandomMap):
    def random_map(self, element, rng):
        return element | {"noise": rng.random()}


def pipeline(source=10, **fields):
    source = Numbers(source) if isinstance(source, int) else source
    defaults = {"shuffle": False, "batch_size": 4, "num_workers": 0, "seed": 0}
    return kd.data.py.DataSource(source, **defaults | fields)


def part(values, **fields):
    return kd.data.py.DataSource([{"x": x} for x in values], **{"shuffle": True} | fields)


def column(batches, name="x", count=None):
    return [batch[name].tolist() for batch in itertools.islice(batches, count)]


def flat(batches, name="x"):
    return [value for values in column(batches, name) for value in values]


def test_no_batch_spans_two_epochs():
    dropped, kept = pipeline(num_epochs=2), pipeline(num_epochs=2, batch_drop_remainder=False)
    assert column(dropped) == [[0, 1, 2, 3], [4, 5, 6, 7]] * 2
    assert column(kept) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]] * 2
    assert (len(dropped), dropped.steps_per_epoch, dropped.num_examples) == (4, 2, 10)
    assert (len(kept), kept.endless, pipeline().endless) == (6, False, True)
    assert dropped.element_spec == {"x": jax.ShapeDtypeStruct((4,), np.int32)}


def test_each_epoch_and_seed_has_its_own_order_and_noise():
    def epochs(seed):
        ds = pipeline(40, shuffle=True, seed=seed, batch_size=40, transforms=[Noise()])
        return column(ds, count=2), column(ds, "noise", count=2)

    (orders, noise), (other_orders, other_noise) = epochs(0), epochs(1)
    assert epochs(0) == (orders, noise)
    assert all(sorted(order) == [*range(40)] for order in orders)
    assert len(set(map(tuple, orders + other_orders))) == 4
    assert np.unique(noise + other_noise).size == 160


def test_two_random_transforms_draw_differently():
    ds = pipeline(transforms=[Noise(), kd.data.Elements(rename={"noise": "first"}), Noise()])
    assert not set(flat(ds.take(2), "first")) & set(flat(ds.take(2), "noise"))


@pytest.mark.parametrize("filters", [[], [NoThirds()]])
@pytest.mark.parametrize("drop", [True, False])
def test_a_resume_is_exact_and_reads_nothing_again(filters, drop):
    ds = pipeline(
        22, shuffle=True, num_epochs=3, batch_drop_remainder=drop, transforms=[*filters, Noise()]
    )
    noise, batches, state = column(ds, "noise"), iter(ds), None
    for step in range(len(noise) + 1):
        assert column(ds.iter_from(step), "noise") == noise[step:]
        assert column(ds.iter_from(step, state), "noise") == noise[step:]
        ds.data_source.read.clear()
        next(ds.iter_from(step, state), None)
        assert len(ds.data_source.read) <= (16 if filters else 4)
        next(batches, None)
        state = json.loads(json.dumps(batches.get_state())) if filters else None


@pytest.mark.parametrize("filters", [[], [NoThirds()]])
@pytest.mark.parametrize("drop", [True, False])
def test_hosts_get_equal_shares_of_the_same_batches(as_host, filters, drop):
    def make():
        fields = {"batch_drop_remainder": drop, "transforms": [*filters, Noise()]}
        return pipeline(29, shuffle=True, num_epochs=2, batch_size=8, **fields)

    whole, shares, passes = column(make(), "noise"), [], []
    for host in range(2):
        as_host(host, 2)
        shares.append(column(make(), "noise"))
        passes += flat(make().one_pass())
        assert make().element_spec["x"].shape == (8,)
        assert filters or len(make()) == len(shares[-1])
    assert [*map(len, shares[0])] == [*map(len, shares[1])]
    assert [a + b for a, b in zip(*shares, strict=True)] == [x[: len(x) // 2 * 2] for x in whole]
    assert sorted(passes) == [x for x in range(29) if x % 3 or not filters]


def test_a_host_reads_only_its_share_unless_told_otherwise(as_host):
    as_host(1, 2)
    ds = pipeline(num_epochs=1)
    assert flat(ds) == ds.data_source.read == [2, 3, 6, 7]
    assert column(pipeline(shard_by_process=False).one_pass(), count=2) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("remainder", [True, False, "pad"])
def test_one_pass_has_every_example_once_and_no_padding(remainder):
    batches = pipeline(shuffle=True, batch_drop_remainder=remainder).one_pass()
    assert (sorted(flat(batches)), len(batches)) == ([*range(10)], 3)
    assert column(pipeline(3).one_pass()) == [[0, 1, 2]]
    assert pipeline(3).element_spec["x"].shape == (3,)


def test_a_filter_makes_the_length_unknown():
    ds = pipeline(num_epochs=1, transforms=[NoThirds()])
    assert ds.steps_per_epoch is None
    assert column(ds.one_pass()) == [[1, 2, 4, 5], [7, 8]]
    for batches in (ds, ds.one_pass()):
        with pytest.raises(TypeError, match="length is unknown"):
            len(batches)


def test_grains_other_transforms():
    class Twice(grain.experimental.FlatMapTransform):
        max_fan_out = 2

        def flat_map(self, element):
            return [element] * (element["x"] % 3)

    class Index(grain.transforms.MapWithIndex):
        def map_with_index(self, index, element):
            return element | {"x": element["x"] + index}

    assert flat(pipeline(6, num_epochs=2, batch_size=3, transforms=[Twice()])) == [
        *[1, 2, 2, 4, 5, 5] * 2
    ]
    ready = {"index": Index(), "batch": grain.transforms.Batch(2)}
    assert column(pipeline(4, num_epochs=1, batch_size=None, transforms=ready)) == [[0, 2], [4, 6]]


def test_without_a_batch_size_hosts_take_elements_in_turn(as_host):
    source = [{"x": np.full(3, n)} for n in range(5)]
    assert column(pipeline(source, batch_size=None, num_epochs=1)) == [[n] * 3 for n in range(5)]
    as_host(1, 2)
    ds = pipeline(source, batch_size=None, num_epochs=1)
    assert (column(ds), len(ds), ds.element_spec["x"].shape) == ([[1] * 3, [3] * 3], 2, (6,))


def test_text_take_and_cache():
    ds = pipeline(transforms=[lambda example: {"name": "é" * example["x"]}])
    cached = ds.take(1).cache()
    assert flat(cached, "name") == flat(cached, "name") == ["", "é", "éé", "ééé"]
    assert ds.data_source.read == [0, 1, 2, 3]


def test_a_transform_cannot_change_the_source():
    def add_one(example):
        example["x"] += 1
        return example

    ds = pipeline([{"x": np.zeros(1)}], batch_size=1, num_epochs=2, transforms=[add_one])
    assert flat(ds) == [[1], [1]]


def test_a_slice_of_a_shuffle_keeps_its_rows_in_every_epoch():
    source = grain.MapDataset.range(100).shuffle(0).map(lambda x: {"x": x})[:20]
    assert len(set(flat(pipeline(source, shuffle=True, num_epochs=5)))) == 20
    odd = source.filter(lambda example: example["x"] % 2)
    assert flat(pipeline(odd).one_pass()) == [example["x"] for example in odd]


def test_a_dataset_is_not_taken_for_a_filter_by_its_name():
    class FilterBank(grain.MapDataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return {"x": index % 8}

    assert len(pipeline(FilterBank(), num_epochs=1)) == 2


def test_threads_read_only_when_asked_for():
    def is_main(example):
        return example | {"main": threading.current_thread() is threading.main_thread()}

    ds = pipeline(num_epochs=1, transforms=[is_main])
    threaded = ds.replace(read_options=grain.ReadOptions(num_threads=2))
    assert all(flat(ds, "main")) and not any(flat(threaded, "main"))
    assert flat(threaded) == flat(ds)


def test_a_notebook_has_no_workers_by_default(monkeypatch):
    monkeypatch.setattr("IPython.get_ipython", lambda: types.SimpleNamespace(kernel=None))
    ds = pipeline(num_workers=None)
    assert flat(ds.take(1)) == ds.data_source.read


def test_subclasses_as_kauldron_has_them(as_host):
    @dataclasses.dataclass(frozen=True)
    class Squares(kd.data.py.DataSourceBase):
        count: int

        @functools.cached_property
        def data_source(self):
            return [{"x": n * n} for n in range(self.count)]

    class Halves(kd.data.py.PyGrainPipeline):
        def ds_for_current_process(self, rng):
            ds = grain.MapDataset.range(9)[jax.process_index() :: jax.process_count()]
            return ds.shuffle(rng.as_seed()).map(lambda x: {"x": x})

    class Negated(Squares):
        def ds_for_current_process(self, rng):
            return super().ds_for_current_process(rng).map(lambda example: {"x": -example["x"]})

    fields = {"batch_size": 2, "num_workers": 0}
    assert flat(Squares(4, shuffle=False, **fields).one_pass()) == [0, 1, 4, 9]
    as_host(1, 2)
    assert sorted(flat(Halves(seed=0, **fields).one_pass())) == [1, 3, 5, 7]
    assert flat(Negated(4, shuffle=False, seed=0, **fields).one_pass()) == [-1, -9]


def test_a_mix_follows_its_weights_and_reaches_every_example():
    parts = [part(range(6)), part(range(100, 108), transforms=[lambda e: {"x": -e["x"]}])]
    ds = kd.data.py.Mix(parts, weights=[3, 1], batch_size=4, num_epochs=4, num_workers=0, seed=0)
    expected = dict.fromkeys(range(6), 4) | dict.fromkeys(range(-107, -99), 1)
    assert collections.Counter(flat(ds)) == expected
    assert sorted(flat(ds.one_pass())) == sorted(expected)
    assert column(ds.iter_from(3)) == column(ds)[3:]


@pytest.mark.parametrize("shuffle", [True, False])
def test_one_epoch_of_a_mix_gives_each_example_once_or_refuses_its_weights(shuffle):
    parts = [part(range(3)), kd.data.py.Mix([part(range(3, 5)), part(range(5, 12))])]
    ds = kd.data.py.Mix(parts, shuffle=shuffle, batch_size=4, num_epochs=1, num_workers=0, seed=0)
    assert (sorted(flat(ds)), len(ds)) == (list(range(12)), 3)
    inner = parts[1].replace(weights=[1, 2])
    for weighted in ds.replace(weights=[1, 2]), ds.replace(datasets=[parts[0], inner]):
        with pytest.raises(UserError, match=r"num_epochs=1 .* cannot follow weights"):
            iter(weighted)
        assert weighted.element_spec == ds.element_spec
        assert sorted(flat(weighted.one_pass())) == list(range(12))


def test_the_parts_of_a_mix_have_their_own_filters_and_noise():
    parts = [part(range(6), transforms=[NoThirds(), Noise()])] * 2
    ds = kd.data.py.Mix(parts, batch_size=4, num_epochs=1, num_workers=0, seed=0)
    assert sorted(flat(ds)) == [1, 1, 2, 2, 4, 4, 5, 5]
    assert len(set(flat(ds, "noise"))) == 8


def test_a_mix_refuses_parts_that_are_not_divided_among_hosts(as_host):
    as_host(0, 2)
    with pytest.raises(UserError, match="divides its examples"):
        iter(kd.data.py.Mix([part([1], shard_by_process=False)], batch_size=2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pipeline(0), "has no examples"),
        (lambda: pipeline(3), "3 examples before any filter, and yields no batch of 4"),
        (lambda: pipeline(transforms=[NoThirds()], batch_size=8), "yields no batch of 8"),
        (lambda: pipeline(transforms=[lambda example: None]), "Is `return` missing"),
        (lambda: pipeline(transforms=Noise()), "must be a list or a dict"),
        (lambda: pipeline(transforms=[Noise]), "is not a transform"),
        (lambda: pipeline([{"x": 1}, None] * 2), "gave None"),
        (lambda: pipeline([{"x": [1]}, {"x": [1, 2]}] * 2), "differ in shape"),
        (lambda: pipeline({"x": np.arange(9)}), "a dict does not"),
        (lambda: pipeline(grain.MapDataset.range(3).repeat()), "repeats forever"),
        (lambda: pipeline(num_workers=-1), "num_workers must be a whole number"),
        (lambda: pipeline(batch_drop_remainder="kep"), "Did you mean 'keep'"),
        (lambda: pipeline(batch_drop_remainder="pad"), "would count in the loss"),
        (lambda: pipeline(enable_profiling=True), "cannot be profiled"),
        (lambda: pipeline([threading.Lock()] * 4, num_workers=1), "cannot be sent to the workers"),
        (lambda: part([1]), "seed is not set"),
        (lambda: kd.data.py.PyGrainPipeline(), "must define ds_for_current_process"),
        (lambda: kd.data.py.Mix([]), "must be a list of pipelines"),
        (lambda: kd.data.py.Mix([part([1])], weights=[1, 2]), "a positive number for each"),
        (lambda: kd.data.py.Mix([part([1], batch_size=2)]), r"not on its datasets\[0\]"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(UserError, match=message):
        next(iter(make()))


def test_the_extra_is_needed_only_on_first_use():
    code = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["grain", "loky", "pooch", "cloudpickle"]))
        from kauldron_lite import kd
        kd.data.py.ValueRange(key="x", vrange=(0, 1))
        kd.data.py.DataSource([1], shuffle=False).element_spec
    """
    stderr = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert stderr.strip().endswith("pip install 'kauldron-lite[grain]'")
