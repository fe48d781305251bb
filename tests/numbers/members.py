"""A sample of every loss, metric and summary: valid inputs, and another value for each option."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
import pytest

from kauldron_lite import kd
from tests.numbers import public

_RNG = np.random.default_rng(0)
X, Y = _RNG.normal(size=(2, 6, 3)).astype(np.float32)
A, B = _RNG.uniform(size=(2, 6, 3, 3, 1)).astype(np.float32)
LABELS = np.array([0, 1, 2, 1, 1, 1], np.int32)
HOT = np.eye(3, dtype=np.float32)[LABELS]


class Sample(NamedTuple):
    """The first of `inputs` is the prediction."""

    inputs: dict
    options: dict = {}  # noqa: RUF012
    fields: dict = {}  # noqa: RUF012


PAIR, VALUES = {"preds": X, "targets": Y}, {"values": X}
CLASSES, SHARES = {"logits": X, "labels": LABELS}, {"logits": X, "labels": HOT}
IMAGES = {"pred": A, "target": B}
PICTURE = {"num_images": 1, "cmap": "magma", "rearrange": "b h w c -> b w h c"}
SMOOTHED = {"label_smoothing": 0.1, "class_weights": [1, 2, 3]}
SAMPLES = {
    kd.losses.AbsoluteValue: Sample(VALUES),
    kd.losses.ChunkedSoftmaxCrossEntropy: Sample(
        {"hidden": X[:, :2], "head": Y[:3, :2], "labels": LABELS}
    ),
    kd.losses.Huber: Sample(PAIR, {"delta": 0.1}),
    kd.losses.KLDivergence: Sample({"logits": X, "teacher_logits": Y}, {"temperature": 2.0}),
    kd.losses.L1: Sample(PAIR),
    kd.losses.L2: Sample(PAIR),
    kd.losses.NegativeCosineSimilarity: Sample(PAIR, {"eps": 1.0}),
    kd.losses.Perplexity: Sample(CLASSES, SMOOTHED),
    kd.losses.SigmoidBinaryCrossEntropy: Sample(SHARES),
    kd.losses.SoftmaxCrossEntropy: Sample(SHARES),
    kd.losses.SoftmaxCrossEntropyWithIntLabels: Sample(CLASSES, SMOOTHED),
    kd.losses.Value: Sample(VALUES),
    kd.metrics.Accuracy: Sample(CLASSES),
    kd.metrics.BinaryAccuracy: Sample(SHARES),
    kd.metrics.F1: Sample(CLASSES, {"average": "weighted"}),
    kd.metrics.Norm: Sample({"tensor": X}, {"axis": 0, "ord": 1, "aggregation_type": "concat"}),
    kd.metrics.Precision: Sample(CLASSES, {"average": "weighted"}),
    kd.metrics.Precision1: Sample(SHARES),
    kd.metrics.Psnr: Sample(IMAGES, {"in_vrange": (0, 2), "clip": 1.0}),
    kd.metrics.Recall: Sample(CLASSES, {"average": "weighted"}),
    kd.metrics.RocAuc: Sample(CLASSES, {"unique_labels": [0, 1], "multi_class_mode": "ovo"}),
    kd.metrics.SingleDimension: Sample({"tensor": X}, {"index": 1}),
    kd.metrics.Ssim: Sample(
        IMAGES,
        {"in_vrange": (0, 2), "filter_size": 2, "filter_sigma": 0.5, "k1": 1.0, "k2": 1.0},
        {"filter_size": 3},
    ),
    kd.metrics.Std: Sample(VALUES),
    kd.metrics.TopKAccuracy: Sample(CLASSES, {"k": 3}, {"k": 1}),
    kd.ebm.MMD: Sample({"samples": X, "data": Y}, {"bandwidths": [1.0]}),
}
SUMMARIES = {
    kd.summaries.ConfusionMatrix: Sample(
        CLASSES | {"sample_weight": np.full(6, 0.3)},
        {"normalize": "all", "precision": 1, "class_names": ["a", "b", "c"]},
    ),
    kd.summaries.HistogramSummary: Sample({"tensor": X}, {"num_buckets": 3}),
    kd.summaries.ShowDifferenceImages: Sample(
        {"images1": A, "images2": B}, PICTURE | {"vrange": (0, 2)}
    ),
    kd.summaries.ShowImages: Sample({"images": A}, PICTURE | {"in_vrange": (0, 2)}),
    kd.summaries.ShowMistakes: Sample(
        {"images": A} | CLASSES,
        {"num_images": 1, "class_names": ["a", "b", "c"], "mean": 0.2, "std": 0.5},
    ),
    kd.summaries.ShowTexts: Sample({"texts": 65 + np.int32(HOT)}, {"num_texts": 1, "decode": str}),
    kd.ebm.EnergyLandscape: Sample({"data": X[:, :2]}, {"extent": (-9, 9), "num_points": 1}),
    kd.ebm.SampleGrid: Sample({"images": A}, PICTURE | {"in_vrange": (0, 2)}),
}
WRAPPERS = [kd.metrics.SkipIfMissing, kd.metrics.TreeMap, kd.metrics.TreeReduce]


def each(classes):
    return pytest.mark.parametrize("cls", sorted(classes, key=public.name_of), ids=public.name_of)


def taking(name):
    """The losses and metrics with an input of this name."""
    return [cls for cls, sample in SAMPLES.items() if name in sample.inputs]


def options_of(cls):
    """The fields that are no keys."""
    return {x.name for x in dataclasses.fields(cls)} - set(kd.kontext.get_keypaths(cls()))


def result(cls, fields=None, **inputs):
    """Of the sample with some changes. One program costs less than each operation by itself."""
    sample = (SAMPLES | SUMMARIES)[cls]
    member = cls(**sample.fields | (fields or {}))
    state = jax.jit(lambda arrays: member.get_state(**arrays))(sample.inputs | inputs)
    return jax.device_get(state).finalize().compute()


def spoilt(array, value, index=0):
    """A copy with one entry replaced."""
    array = array.copy()
    array.flat[index] = value
    return array
