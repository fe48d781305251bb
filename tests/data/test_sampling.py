"""Stratified splits, and weighted and balanced epochs."""

import numpy as np
import pytest

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from kauldron_lite.data import Cursor, Stream
from kauldron_lite.data.loaders import Split

LABELS = np.random.RandomState(0).permutation(np.repeat([0, 1, 2], [48, 10, 2]))
COLUMNS = {"row": np.arange(60), "label": LABELS, "weight": np.arange(60) % 4}
EXAMPLES = [{name: x[row] for name, x in COLUMNS.items()} for row in range(60)]


def in_memory(**fields):
    fields = {"batch_size": 20, "shuffle": True, "seed": 0} | fields
    return kd.data.InMemoryPipeline(loader=lambda: COLUMNS, **fields)


def on_grain(**fields):
    fields = {"batch_size": 20, "shuffle": True, "seed": 0, "num_workers": 0} | fields
    return kd.data.py.DataSource(EXAMPLES, **fields)


each_pipeline = pytest.mark.parametrize("make", [in_memory, on_grain])


def epochs(batches, field="row"):
    return np.concatenate([batch[field] for batch in batches]).reshape(-1, 60)


@each_pipeline
def test_balanced_classes_fill_equal_shares_of_every_epoch(make):
    ds = make(balance="label", num_epochs=20)
    rows = epochs(ds)
    assert [np.bincount(LABELS[epoch]).tolist() for epoch in rows] == [[20, 20, 20]] * 20
    assert set(rows.flat) == set(range(60)) and len({tuple(epoch) for epoch in rows}) == 20
    np.testing.assert_array_equal(epochs(ds.iter_from(54)), rows[18:])
    assert sorted(epochs(ds.one_pass()).flat) == list(range(60))
    assert (epochs(ds.replace(seed=1)) != rows).mean() > 0.8


@each_pipeline
@pytest.mark.parametrize("weights", ["weight", COLUMNS["weight"].tolist()], ids=["field", "list"])
def test_each_example_is_drawn_in_proportion_to_its_weight(make, weights):
    rows = epochs(make(sample_weights=weights, num_epochs=50))
    counts = np.array([np.bincount(epoch, minlength=60) for epoch in rows])
    expected = COLUMNS["weight"] / 1.5
    assert np.abs(counts - expected).max() < 1
    np.testing.assert_allclose(counts.mean(0), expected, atol=0.2)


def test_weights_count_within_balanced_classes_and_the_loop_gets_the_same_rows():
    ds = in_memory(balance="label", sample_weights=np.arange(60) < 50, num_epochs=2)
    rows = epochs(ds)
    assert np.bincount(LABELS[rows.flat]).tolist() == [40, 40, 40] and rows.max() < 50
    indices = Stream(ds, ds.element_spec).indices(Cursor(examples=0), 6)
    np.testing.assert_array_equal(indices.reshape(2, 60), rows)


class Noise(kd.data.RandomMapTransform):
    def random_map(self, element, rng):
        return {"noise": rng.random()}


@each_pipeline
def test_an_example_that_is_drawn_again_is_transformed_anew(make):
    assert len(set(epochs(make(balance="label", transforms=[Noise()]).take(3), "noise").flat)) == 60


@each_pipeline
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"balance": "lable"}, "balance: The examples have no 'lable'. Did you mean 'label'"),
        ({"balance": True}, "must be a field"),
        ({"balance": "label", "shuffle": False}, "needs shuffle=True"),
        ({"sample_weights": [1, 2, 3]}, "needs 60 numbers, but has 3"),
        ({"sample_weights": [1, np.nan] * 30}, "Example 1 has the weight nan"),
        ({"sample_weights": [0] * 60}, "Every weight is 0"),
    ],
)
def test_bad_sampling(make, fields, words):
    with pytest.raises(UserError, match=words):
        next(iter(make(**fields)))


def test_a_mix_of_one_epoch_does_not_ignore_a_balance():
    mix = kd.data.py.Mix([on_grain(balance="label")], batch_size=20, num_epochs=1, seed=0)
    with pytest.raises(UserError, match="cannot follow weights"):
        iter(mix)


def test_a_stratified_split_has_each_class_in_both_parts_whether_loaded_or_streamed():
    def parts(loader, seed=0):
        fields = {"loader": loader, "fraction": 0.2, "stratify": "label", "seed": seed}
        return [Split(split=split, **fields) for split in ("train", "validation")]

    train, held_out = (part() for part in parts(lambda: COLUMNS))
    assert np.bincount(held_out["label"]).tolist() == [10, 2, 1]
    assert sorted([*train["row"], *held_out["row"]]) == list(range(60))
    assert [x["row"] for x in parts(EXAMPLES)[1]] == held_out["row"].tolist()
    assert [x["row"] for x in parts(EXAMPLES, seed=1)[1]] != held_out["row"].tolist()


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        (["a", "a", "b"], r"only one of \['b'\]"),
        ([1.0, 1.0, 0.5], "example 2 has 0.5"),
        ([[0, 1], [1, 0]], r"one value for each example, but has the shape \(2, 2\)"),
    ],
)
def test_what_cannot_be_stratified(labels, words):
    with pytest.raises(UserError, match=words):
        Split(loader=lambda: {"y": labels}, split="train", stratify="y")()
