import functools
import inspect

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kauldron_lite import kd, metrics
from tests import toys

COUNT, SIZES = 9, (1, 3)  # Each size of batch is one more program.
CLASSES = {"logits": "x", "labels": "label", "mask": "mask"}
HOT = CLASSES | {"labels": "hot"}
IMAGES = {"pred": "images[:, 0]", "target": "images[:, 1]", "mask": "mask"}
METRICS = [
    metrics.Accuracy(**CLASSES),
    metrics.BinaryAccuracy(**HOT | {"mask": "mask[:, None]"}),
    metrics.F1(**CLASSES),
    metrics.NoopMetric(),
    metrics.Norm(tensor="x", mask="mask"),
    metrics.Norm(tensor="x", axis=None, aggregation_type="concat"),
    metrics.Precision(**CLASSES, average="weighted"),
    metrics.Precision1(**HOT),
    metrics.Psnr(**IMAGES),
    metrics.Recall(**CLASSES, average="micro"),
    metrics.RocAuc(**CLASSES),
    metrics.RocAuc(**CLASSES, multi_class_mode="ovo"),
    metrics.SingleDimension(tensor="x", index=1),
    metrics.SkipIfMissing(metrics.Accuracy(**CLASSES)),
    metrics.Ssim(**IMAGES, filter_size=2),
    metrics.Std(values="x", mask="mask[:, None]"),
    metrics.TopKAccuracy(**CLASSES, k=2),
    metrics.TreeMap(metrics.Std(values="tree.*")),
    metrics.TreeReduce(metrics.Norm(tensor="tree", axis=None, aggregation_type="concat")),
    metrics.TreeReduce(metrics.Std(values="tree")),
    kd.ebm.MMD(samples="x", data="tree.a"),
]


def examples(seed, mask):
    rng = np.random.default_rng(seed)
    return {
        "x": rng.normal(size=(COUNT, 4)).round(1),  # With ties.
        "label": rng.integers(4, size=COUNT),
        "hot": rng.integers(2, size=(COUNT, 4)),
        "mask": np.array(mask),
        "images": rng.uniform(size=(COUNT, 2, 3, 3, 1)),
        "tree": {"a": rng.normal(size=(COUNT, 4)), "b": rng.normal(3, size=COUNT)},
    }


@functools.cache
def program(metric):
    return jax.jit(metric.get_state_from_context)


def state_of(metric, arrays, rows):
    return jax.device_get(program(metric)(jax.tree.map(lambda x: x[rows], arrays)))


@st.composite
def partitions(draw):
    rows = draw(st.permutations(range(COUNT)))
    batches = []
    while rows:
        size = draw(st.sampled_from([size for size in SIZES if size <= len(rows)]))
        batches.append(np.array(rows[:size]))
        rows = rows[size:]
    return batches


@pytest.mark.parametrize("metric", METRICS, ids=lambda metric: type(metric).__name__)
@settings(max_examples=20)
@given(
    seed=st.integers(0, 99),
    mask=st.lists(st.sampled_from([1.0, 0.0, 0.25]), min_size=COUNT, max_size=COUNT),
    batches=partitions(),
    choices=st.randoms(),
)
def test_any_batches_merged_in_any_order_give_the_whole(metric, seed, mask, batches, choices):
    arrays = examples(seed, mask)
    states = [state_of(metric, arrays, rows) for rows in batches] + [metric.empty(), metric.empty()]
    while len(states) > 1:
        choices.shuffle(states)
        states.append(states.pop().merge(states.pop()))
    whole = state_of(metric, arrays, np.arange(COUNT))
    toys.assert_close(states[0].finalize().compute(), whole.finalize().compute())


def test_every_public_metric_is_merged_here():
    public = [getattr(package, name) for package in (metrics, kd.ebm) for name in package.__all__]
    classes = {x for x in public if inspect.isclass(x) and issubclass(x, metrics.Metric)}
    not_numbers = {metrics.Metric, kd.ebm.EnergyLandscape, kd.ebm.SampleGrid}
    assert classes - not_numbers == set(map(type, METRICS))
