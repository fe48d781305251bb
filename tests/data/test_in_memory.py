import dataclasses
import itertools
import types

import jax
import numpy as np
import pytest

from kauldron_lite import data
from kauldron_lite._errors import UserError
from kauldron_lite._inherit import fill
from kauldron_lite.data import Cursor, Stream, require_a_batch


def pipeline(count=10, **arguments):
    defaults = {"loader": lambda: {"x": np.arange(count)}, "batch_size": 4, "seed": 0}
    return data.InMemoryPipeline(**defaults | arguments)


def rows(batches, count=None, name="x"):
    return [batch[name].tolist() for batch in itertools.islice(batches, count)]


class Noise(data.RandomMapTransform):
    def random_map(self, element, rng):
        return {**element, "noise": rng.random()}


class Even(data.FilterTransform):
    def filter(self, element):
        return element["x"] % 2 == 0


def test_by_default_full_batches_repeat_in_order():
    ds = pipeline()
    assert rows(ds, 3) == [[0, 1, 2, 3], [4, 5, 6, 7], [0, 1, 2, 3]]
    assert (ds.steps_per_epoch, ds.num_examples, ds.endless, bool(ds)) == (2, 10, True, True)
    assert ds.element_spec == {"x": jax.ShapeDtypeStruct((4,), np.int32)}
    with pytest.raises(TypeError):
        len(ds)


def test_each_shuffled_epoch_holds_every_example_and_ends_in_a_smaller_batch():
    ds = pipeline(shuffle=True, num_epochs=2, drop_remainder=False)
    batches = rows(ds)
    assert ([len(batch) for batch in batches], len(ds)) == ([4, 4, 2, 4, 4, 2], 6)
    first, second = np.concatenate(batches).reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


def test_the_order_depends_on_the_seed_and_stays_the_same_in_every_version():
    order = rows(pipeline(shuffle=True, batch_size=10), 1)
    assert order == [[4, 9, 8, 7, 5, 3, 0, 1, 2, 6]]
    assert rows(pipeline(shuffle=True, batch_size=5), 2) == [order[0][:5], order[0][5:]]
    assert rows(pipeline(shuffle=True, batch_size=10, seed=1), 1) != order


@pytest.mark.parametrize("drop_remainder", [True, False])
def test_a_resume_at_any_step_gives_the_same_batches_and_noise(drop_remainder):
    arguments = {"shuffle": True, "num_epochs": 3, "drop_remainder": drop_remainder}
    whole = rows(pipeline(**arguments, transforms=[Noise()]), name="noise")
    for step in range(len(whole) + 2):
        resumed = pipeline(**arguments, transforms=[Noise()]).iter_from(step)
        assert rows(resumed, name="noise") == whole[step:]
    noise = np.concatenate(whole)
    assert len(set(noise)) == len(noise)


def test_a_resume_reads_no_earlier_batch():
    assert rows(pipeline().iter_from(10**15 + 1), 1) == [[4, 5, 6, 7]]


def test_an_examples_noise_does_not_depend_on_its_batch():
    def noise(**arguments):
        batches = pipeline(transforms=[Noise()], **arguments).one_pass()
        return {x: n for batch in batches for x, n in zip(batch["x"], batch["noise"], strict=True)}

    assert noise() == noise(shuffle=True, batch_size=3) != noise(seed=1)


AUGMENT = [
    data.RandomCrop(key=["x", "mask"], shape=(None, 2, 3, None)),
    data.RandomFlipLeftRight(key=["x", "mask"]),
    data.RandomFlipUpDown(key=["x", "mask"]),
    data.Cast(key="x", dtype=np.float32),
]


def clips(count, **arguments):
    """Equal clips of two frames, beside a column of text."""
    x = np.tile(np.arange(24).reshape(2, 3, 4, 1), (count, 1, 1, 1, 1))
    columns = {"x": x, "mask": x, "id": np.arange(count), "name": np.array(["a"] * count, object)}
    return pipeline(**{"loader": lambda: columns, "transforms": AUGMENT} | arguments)


def test_crops_and_flips_of_a_whole_batch_are_as_likely_as_those_of_one_example(monkeypatch):
    example, rng, plain = {"x": clips(1).examples["x"][0]}, np.random.default_rng(0), set()
    for _ in range(1000):
        result = example | {"mask": example["x"]}
        for transform in AUGMENT[:3]:
            result = transform.random_map(result, rng)
        plain.add(tuple(result["x"].flat))
    monkeypatch.setattr(data.ElementWiseRandomTransform, "random_map", None)
    batch = next(iter(clips(6400, batch_size=6400)))
    np.testing.assert_array_equal(batch["x"], batch["mask"])
    outcomes, counts = np.unique(batch["mask"].reshape(6400, -1), axis=0, return_counts=True)
    assert set(map(tuple, outcomes)) == plain and len(plain) == 4 * 4**2
    assert ((counts - 100) ** 2 / 100).sum() < 103.4  # Chi-squared at 0.001.


def test_a_whole_batchs_draws_depend_on_the_seed_the_epoch_and_the_example_alone():
    def epoch(number, **arguments):
        ds = clips(24, **arguments)
        batches = itertools.islice(ds.iter_from(number * ds.steps_per_epoch), ds.steps_per_epoch)
        return {i: x.tolist() for b in batches for i, x in zip(b["id"], b["x"], strict=True)}

    assert epoch(1) == epoch(1, shuffle=True, batch_size=3)
    assert epoch(0) != epoch(1) != epoch(1, seed=1)
    assert epoch(1) != epoch(0, seed=1)


def test_images_of_several_sizes_can_be_cropped_at_random():
    images = [np.zeros((2, 3, 1)), np.ones((5, 4, 1))]
    crop = data.RandomCrop(key="x", shape=(1, 1, None))
    ds = pipeline(loader=lambda: {"x": images}, batch_size=2, transforms=[crop])
    assert rows(ds, 1) == [[[[[0]]], [[[1]]]]]


def test_two_random_transforms_draw_independently():
    flips = [data.RandomFlipLeftRight(key="x"), data.RandomFlipUpDown(key="x")]
    images = np.tile(np.arange(4).reshape(2, 2, 1), (64, 1, 1, 1))
    ds = pipeline(loader=lambda: {"x": images}, batch_size=64, transforms=flips)
    assert set(next(iter(ds))["x"][:, 0, 0, 0]) == {0, 1, 2, 3}


@pytest.mark.parametrize("examples", [4, 8, 11])
@pytest.mark.parametrize("drop_remainder", [True, False])
@pytest.mark.parametrize("count", [1, 3, 100])
def test_resident_indices_give_the_streamed_batches(examples, drop_remainder, count):
    ds = pipeline(examples, shuffle=True, num_epochs=3, drop_remainder=drop_remainder)
    stream, found = Stream(ds, ds.element_spec), []
    while len(indices := stream.indices(stream.seek(Cursor(len(found))), count)):
        assert indices.dtype == np.int32 and len(indices) <= count
        found += stream.examples["x"][indices].tolist()
    assert found == rows(ds)


def test_resident_indices_cross_epochs():
    ds = pipeline(shuffle=True)
    stream = Stream(ds, ds.element_spec)
    assert stream.indices(stream.seek(Cursor(3)), 50).tolist() == rows(ds, 53)[3:]
    assert Stream(pipeline(transforms=[Noise()]), ds.element_spec).examples is None


@pytest.mark.parametrize("count", [3, 8, 10])
def test_one_pass_holds_every_example_once_each_time(count):
    epoch = pipeline(count, shuffle=True, num_epochs=5).one_pass()
    assert sorted(np.concatenate(rows(epoch))) == list(range(count))
    assert rows(epoch) == rows(epoch)
    assert len(epoch) == len(rows(epoch))


@pytest.mark.parametrize("transforms", [[], [Noise()]])
def test_the_hosts_shares_join_into_the_global_batch(as_host, transforms):
    ds = pipeline(9, shuffle=True, num_epochs=2, drop_remainder=False, transforms=transforms)
    whole, shares, passes = list(ds), [], []
    for host in range(2):
        as_host(host, 2)
        shares.append(list(ds))
        passes.append(rows(ds.one_pass()))
        assert (ds.host_batch_size, ds.replace().element_spec["x"].shape) == (2, (4,))
    np.testing.assert_equal(jax.tree.map(lambda *parts: np.concatenate(parts), *shares), whole)
    assert [len(batches) for batches in passes] == [2, 3]
    assert sorted(np.concatenate(passes[0] + passes[1])) == list(range(9))
    as_host(0, 3)
    with pytest.raises(UserError, match="3 host"):
        next(iter(ds))


def test_deterministic_transforms_run_once_on_single_examples_even_for_another_seed():
    seen = []

    def double(example):
        seen.append(example["x"].shape)
        return {"x": 2 * example["x"]}

    ds = data.InMemoryPipeline(
        loader=lambda: {"x": np.arange(6)}, batch_size=3, transforms=[Even(), double, Noise()]
    )
    for seed in range(2):
        assert rows(fill(ds, types.SimpleNamespace(seed=seed)), 2) == [[0, 4, 8], [0, 4, 8]]
    assert seen == [()] * 3
    assert rows(dataclasses.replace(ds, transforms={"even": Even()}), 1) == [[0, 2, 4]]
    assert rows(ds.replace(loader=lambda: {"x": np.full(3, 2)}, seed=0), 1) == [[4, 4, 4]]


def test_a_transform_that_writes_into_its_example_leaves_the_data_alone():
    def increment(example):
        example["x"] += 1
        return example

    columns = {"x": np.zeros((1, 1), np.int32)}
    transforms = [data.Elements(copy={"x": "y"}), increment, Noise(), increment]
    ds = pipeline(loader=lambda: columns, batch_size=1, transforms=transforms)
    assert (rows(ds, 2), rows(ds, 1, "y"), columns["x"].item()) == ([[[2]], [[2]]], [[[0]]], 0)


def test_a_loader_may_return_a_bare_array_nested_dicts_or_lists():
    assert next(iter(pipeline(loader=lambda: np.arange(4.0)))).dtype == np.float32
    ds = pipeline(loader=lambda: {"a": {"b": [[1, 2], [3, 4]]}, "name": ["x", "y"]}, batch_size=1)
    np.testing.assert_equal(next(iter(ds)), {"a": {"b": np.array([[1, 2]])}, "name": ["x"]})


def test_images_of_several_sizes_can_be_resized():
    images = [np.ones((2, 3, 1)), np.ones((5, 4, 1))]
    ds = pipeline(loader=lambda: {"x": images}, transforms=[data.Resize(key="x", size=(2, 2))])
    np.testing.assert_allclose(ds.examples["x"], np.ones((2, 2, 2, 1)), rtol=1e-6)


def test_large_ids_are_fine_once_dropped():
    ds = pipeline(loader=lambda: {"id": [2**40], "x": [1]}, transforms=[data.Elements(drop=["id"])])
    assert list(ds.examples) == ["x"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loader": lambda: {"x": np.ones(5), "y": {"z": np.ones(4)}}}, "'x' has 5, 'y.z' has 4"),
        ({"loader": lambda: {"x": 1}}, "'x' has a single value"),
        ({"loader": lambda: {"x": []}}, "no examples"),
        ({"loader": lambda: None}, "no examples"),
        ({"loader": lambda: {"x": np.arange(3)}}, "3 examples, fewer than one batch of 4"),
        ({"loader": lambda: {"id": np.array([1, 2**31])}}, "'id' holds 2147483648.*int32"),
        ({"loader": lambda: {"x": np.array([1e300])}}, r"1e\+300.*float32"),
        ({"loader": lambda: {"x": [[1], [1, 2]]}}, "'x' differ in shape"),
        ({"loader": lambda: {"x": [1, None]}}, "not all numbers or all text"),
        ({"loader": lambda: {"x": [1, "2"]}}, "not all numbers or all text"),
        ({"loader": {"x": np.arange(4)}}, "lambda: arrays"),
        ({"loader": data.loaders.Digits}, "must be a function"),
        ({"batch_size": None}, "batch_size must be a whole number"),
        ({"num_epochs": 0}, "num_epochs must be a whole number"),
        ({"shuffle": True, "seed": None}, "seed must be a whole number"),
        ({"transforms": Even()}, "a list or a dict"),
        ({"transforms": [Even]}, "not a transform"),
        ({"transforms": [Noise(), Even()]}, "follows a random transform"),
        ({"transforms": [lambda example: None]}, "returned None"),
        ({"transforms": [lambda example: {str(example["x"]): 1}]}, "One example has the fields"),
        ({"loader": lambda: {"x": [1]}, "transforms": [Even()]}, "leave no example"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        next(iter(pipeline(**arguments)))


def test_less_than_a_batch_can_be_evaluated_but_not_trained_on():
    ds = pipeline(3)
    assert (ds.steps_per_epoch, ds.element_spec["x"].shape) == (1, (3,))
    with pytest.raises(UserError, match="fewer than one batch"):
        require_a_batch(ds)


def test_shuffling_outside_a_trainer_needs_a_seed():
    ds = data.InMemoryPipeline(loader=lambda: {"x": [0, 1]}, batch_size=2)
    assert rows(ds, 1) == [[0, 1]]
    with pytest.raises(UserError, match="seed is not set"):
        next(iter(ds.replace(shuffle=True)))
