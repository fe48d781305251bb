"""The metrics of classifiers equal scikit-learn's, however the examples are cut into batches."""

import functools

import jax
import numpy as np
import pytest
from sklearn import metrics as peer

from kauldron_lite import metrics
from kauldron_lite._errors import UserError

RNG = np.random.default_rng(0)
# Logits tie. Class 4 is never true, 5 is never predicted, and 6 is neither.
LOGITS = (RNG.integers(3, size=(40, 7)) - 9 * (np.arange(7) > 4)).astype(np.float32)
LABELS, OTHERS = RNG.choice([0, 0, 0, 1, 2, 3, 5], (2, 40))
PREDICTED, WEIGHTS, SHARE = LOGITS.argmax(-1), *RNG.uniform(0.1, 1, (2, 40))
MIXED = SHARE[:, None] * np.eye(7)[LABELS] + (1 - SHARE[:, None]) * np.eye(7)[OTHERS]
SCORES = {
    metrics.F1: peer.f1_score,
    metrics.Precision: peer.precision_score,
    metrics.Recall: peer.recall_score,
}
BY_CLASS = [
    (ours(average=average), functools.partial(theirs, average=average, zero_division=0))
    for ours, theirs in SCORES.items()
    for average in ("macro", "micro", "weighted")
]
EVERY_KIND = pytest.mark.parametrize(
    "metric", [metrics.Accuracy(), metrics.TopKAccuracy(k=2), metrics.F1()], ids=repr
)


def result(metric, **arrays):
    """Of the shuffled examples in batches. test_properties.py tries other ways to cut them."""
    batches = np.split(RNG.permutation(40), 4)
    states = [metric.get_state(**{k: x[rows] for k, x in arrays.items()}) for rows in batches]
    return functools.reduce(lambda a, b: a.merge(b), jax.device_get(states)).compute()


def assert_scores(metric, score, **predictions):
    """`score(labels, rows, weights)` is scikit-learn's. To it, a mixed label is two examples."""
    rows, kept = np.arange(40), np.flatnonzero(WEIGHTS > 0.4)
    cases = [
        ({"labels": LABELS}, score(LABELS, rows, None)),
        ({"labels": LABELS[:, None], "mask": WEIGHTS}, score(LABELS, rows, WEIGHTS)),
        (
            {"labels": np.where(WEIGHTS > 0.4, LABELS, -100), "mask": WEIGHTS > 0.4},
            score(LABELS[kept], kept, None),
        ),
    ]
    if "logits" in predictions:
        twice = np.r_[LABELS, OTHERS], np.r_[rows, rows], np.r_[SHARE, 1 - SHARE]
        cases.append(({"labels": MIXED}, score(*twice)))
    for arrays, expected in cases:
        assert result(metric, **predictions, **arrays) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("metric", "score"), [*BY_CLASS, (metrics.Accuracy(), peer.accuracy_score)]
)
def test_scores_of_the_top_class(metric, score):
    def expected(labels, rows, weights):
        return score(labels, PREDICTED[rows], sample_weight=weights)

    assert_scores(metric, expected, logits=LOGITS)
    assert_scores(metric, expected, pred_labels=PREDICTED)


@pytest.mark.parametrize("k", [1, 2, 6])
def test_top_k(k):
    def expected(labels, rows, weights):
        options = {"k": k, "labels": range(7), "sample_weight": weights}
        return peer.top_k_accuracy_score(labels, LOGITS[rows], **options)

    assert_scores(metrics.TopKAccuracy(k=k), expected, logits=LOGITS)


@EVERY_KIND
def test_what_means_nothing_gives_nan_unless_it_is_masked(metric):
    is_first = np.arange(40)[:, None] == 0
    for logits, labels in [
        (np.where(is_first, np.nan, LOGITS), LABELS),
        (LOGITS, np.where(is_first, 7, LABELS[:, None])),
        (LOGITS, np.where(is_first, np.nan, MIXED)),
        (LOGITS, np.where(is_first, [1.0, 1, 0, 0, 0, 0, 0], MIXED)),
        (LOGITS, np.where(is_first, [2.0, -1, 0, 0, 0, 0, 0], MIXED)),
    ]:
        assert np.isnan(result(metric, logits=logits, labels=labels))
        assert 0 < result(metric, logits=logits, labels=labels, mask=~is_first) < 1
    assert (
        metric.empty().compute()
        == result(metric, logits=LOGITS, labels=LABELS, mask=0 * SHARE)
        == 0
    )


def test_bad_settings():
    with pytest.raises(UserError, match="k=8 is more than the 7 classes"):
        metrics.TopKAccuracy(k=8)(logits=LOGITS, labels=LABELS)
    with pytest.raises(UserError, match=r"TopKAccuracy\.k must be a whole number"):
        metrics.TopKAccuracy(k=0)
    with pytest.raises(UserError, match=r"Recall\.average must be .* not 'mean'"):
        metrics.Recall(average="mean")
    with pytest.raises(UserError, match="exactly one of logits and pred_labels"):
        metrics.F1()(labels=LABELS)
