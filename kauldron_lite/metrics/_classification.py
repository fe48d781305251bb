"""Metrics of classifiers. An unmasked NaN, or label that names no class, makes the result NaN."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from kauldron_lite import kontext
from kauldron_lite._errors import UserError, require_sizes, suggest
from kauldron_lite.metrics._arrays import (
    InputError,
    align_mask,
    are_mixed,
    as_array,
    as_float,
    class_labels,
    class_shares,
    has_top,
    nan_outside_classes,
    require_classes,
    same_shape,
)
from kauldron_lite.metrics._auto_state import AutoState, concat_field
from kauldron_lite.metrics._metric import Metric
from kauldron_lite.metrics._state import AverageState


@dataclasses.dataclass(frozen=True, kw_only=True)
class Accuracy(Metric):
    """The fraction of predictions that equal their label.

    Of equal logits, the first is the prediction. A mixed label `[..., classes]`, as MixUp makes it,
    counts with the probability that it gives to the predicted class.

    Attributes:
        labels: The key of the integer labels, `[...]` or `[..., 1]`.
        logits: The key of the scores `[..., classes]`, the largest of which is the prediction.
        pred_labels: In place of `logits`, the key of the predicted integers.
        mask: The key of a boolean mask or of weights.

    Examples:
        >>> float(Accuracy()(logits=np.array([[0.0, 1.0], [0.0, 1.0]]), labels=np.array([1, 0])))
        0.5
    """

    labels: kontext.Key = kontext.REQUIRED
    logits: kontext.Key | None = None
    pred_labels: kontext.Key | None = None
    mask: kontext.Key | None = None

    State = AverageState

    def get_state(
        self, *, labels: Any, logits: Any = None, pred_labels: Any = None, mask: Any = None
    ) -> AverageState:
        if (logits is None) == (pred_labels is None):
            raise InputError("Set exactly one of logits and pred_labels.")
        if logits is None:
            correct = jnp.equal(*label_pairs(labels, pred_labels))
        elif are_mixed(labels, as_array(logits).shape):
            logits = as_array(logits)
            require_classes(logits, "BinaryAccuracy")
            correct = _share_in(is_largest(logits), logits, labels)
        else:
            logits = as_array(logits)
            labels = class_labels(labels, logits.shape)
            require_classes(logits, "BinaryAccuracy")
            correct = logits.argmax(-1, keepdims=True) == labels
            correct = jnp.where(has_top(logits), correct, jnp.nan)
            correct = nan_outside_classes(correct, labels, logits.shape[-1])
        return self.State.from_values(correct, mask=mask)


def label_pairs(labels: Any, pred_labels: Any) -> tuple[jax.Array, jax.Array]:
    """True and predicted integers, each `[...]` or `[..., 1]`, both as `[..., 1]`."""
    shape = as_array(pred_labels).shape
    if shape[-1:] != (1,) or as_array(labels).ndim > len(shape):
        shape = (*shape, 1)
    return class_labels(labels, shape), class_labels(pred_labels, shape)


def is_largest(logits: jax.Array) -> jax.Array:
    """True at the first of the largest logits of each row."""
    return logits.argmax(-1, keepdims=True) == jnp.indices(logits.shape, sparse=True)[-1]


def _share_in(is_chosen: jax.Array, logits: jax.Array, labels: Any) -> jax.Array:
    """How much of each label lies on the classes that its logits choose."""
    shares, is_valid = class_shares(labels, logits.shape)
    hits = jnp.where(is_chosen, shares, 0).sum(-1, keepdims=True)
    return jnp.where(is_valid & has_top(logits), hits, jnp.nan)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OfLogits(Metric):
    """A metric that compares logits with labels.

    Attributes:
        logits: The key of the unnormalised scores.
        labels: The key of the labels.
        mask: The key of a boolean mask or of weights.
    """

    logits: kontext.Key = kontext.REQUIRED
    labels: kontext.Key = kontext.REQUIRED
    mask: kontext.Key | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TopKAccuracy(_OfLogits):
    """The fraction of labels that are among the `k` largest logits.

    The labels are integers or mixed, as for `Accuracy`. Of equal logits the later class ranks
    first, as in scikit-learn.

    Attributes:
        k: How many of the top classes count as a hit.

    Examples:
        >>> logits = np.array([[1.0, 2.0, 3.0]] * 2)
        >>> float(TopKAccuracy(k=2)(logits=logits, labels=np.array([1, 0])))
        0.5
    """

    k: int = 5

    State = AverageState

    def __post_init__(self) -> None:
        require_sizes(self, "k")

    def get_state(self, logits: Any, labels: Any, mask: Any = None) -> AverageState:
        logits = as_float(logits)
        require_classes(logits, "BinaryAccuracy")
        if self.k > logits.shape[-1]:
            raise InputError(f"k={self.k} is more than the {logits.shape[-1]} classes.")
        lowest = jax.lax.top_k(logits, self.k)[0][..., -1:]
        is_above, is_tied = logits > lowest, logits == lowest
        ranks = is_above.sum(-1, keepdims=True) + is_tied[..., ::-1].cumsum(-1)[..., ::-1]
        hits = _share_in(is_above | (is_tied & (ranks <= self.k)), logits, labels)
        return self.State.from_values(hits, mask=mask)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Precision1(_OfLogits):
    """Precision at 1 for multi-label tasks: the mean label of the class with the largest logit.

    `logits` and the multi-hot `labels` are both `[..., classes]`.
    """

    State = AverageState

    def get_state(self, logits: Any, labels: Any, mask: Any = None) -> AverageState:
        logits, labels = same_shape(logits, labels)
        require_classes(logits, "BinaryAccuracy")
        hits = jnp.where(is_largest(logits), labels, 0).sum(-1, keepdims=True)
        return self.State.from_values(jnp.where(has_top(logits), hits, jnp.nan), mask=mask)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BinaryAccuracy(_OfLogits):
    """The fraction of labels, each 0 or 1, that equal `logits > 0`. Both have one shape."""

    State = AverageState

    def get_state(self, logits: Any, labels: Any, mask: Any = None) -> AverageState:
        logits, labels = same_shape(logits, labels)
        is_valid = ((labels == 0) | (labels == 1)) & ~jnp.isnan(logits)
        correct = jnp.where(is_valid, (logits > 0) == labels, jnp.nan)
        return self.State.from_values(correct, mask=mask)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RocAuc(_OfLogits):
    """The area under the ROC curve of `softmax(logits)`, for integer labels.

    Examples are ranked by their log-odds, so confident predictions do not tie. The result is NaN if
    only one class occurs.

    Attributes:
        unique_labels: The classes that the softmax runs over; by default those that occur.
        multi_class_mode: Average over each class against the rest ("ovr") or each other ("ovo").
    """

    unique_labels: Sequence[int] | None = None
    multi_class_mode: str = "ovr"

    def __post_init__(self) -> None:
        if (mode := self.multi_class_mode) not in ("ovr", "ovo"):
            raise UserError(f"RocAuc has no mode {mode!r}. {suggest(mode, ['ovr', 'ovo'])}")
        require_sizes(self, "unique_labels", least=0)
        labels = self.unique_labels
        if isinstance(labels, list | tuple) and len(set(labels)) < max(len(labels), 2):
            raise UserError(f"RocAuc.unique_labels must be two or more, each once, not {labels}.")

    @flax.struct.dataclass
    class State(AutoState["RocAuc"]):
        logits: Any = concat_field()
        labels: Any = concat_field()
        weights: Any = concat_field()

        def compute(self) -> float:
            seen = super().compute()
            if seen.labels is None:
                return np.nan
            kept = seen.weights != 0
            return self.parent._mean_area(seen.logits[kept], seen.labels[kept], seen.weights[kept])

    def get_state(self, logits: Any, labels: Any, mask: Any = None) -> State:
        logits = as_float(logits)
        labels, count = class_labels(labels, logits.shape), logits.shape[-1]
        require_classes(logits, "the two logits [0, x]")
        if self.unique_labels is not None and not set(self.unique_labels) <= set(range(count)):
            raise InputError(f"unique_labels must lie between 0 and {count - 1}.")
        weights = align_mask(1 if mask is None else mask, labels.shape)
        weights = jnp.broadcast_to(weights, labels.shape)
        return self.State(logits.reshape(-1, count), labels.ravel(), weights.ravel())

    def _mean_area(self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
        present = np.unique(labels).tolist()
        classes = present if self.unique_labels is None else list(self.unique_labels)
        if len(present) < 2 or not set(present) <= set(classes) & set(range(logits.shape[1])):
            return np.nan
        scores = _log_odds(logits[:, classes].astype(np.float64))
        if np.isnan(scores).any() or np.isnan(logits).any():
            return np.nan

        def area(positive: int, rows: Any) -> float:
            column = scores[rows, classes.index(positive)]
            return _area(column, labels[rows] == positive, weights[rows])

        if self.multi_class_mode == "ovr":
            return float(np.mean([area(label, slice(None)) for label in present]))
        pairs = itertools.permutations(present, 2)
        return float(np.mean([area(a, (labels == a) | (labels == b)) for a, b in pairs]))


def _log_odds(logits: np.ndarray) -> np.ndarray:
    """Of each class in a softmax. They rank as its shares do, which round to 1 and so tie."""
    with np.errstate(invalid="ignore"):
        logits = logits - logits.max(axis=1, keepdims=True)
        rest = np.sort(logits, axis=1)[:, :-1]  # In one order, so that equal rows round alike.
        log_rest = np.logaddexp.reduce(rest, axis=1, keepdims=True)
        others = np.log1p(np.exp(log_rest) - np.exp(logits), where=logits != 0, out=logits.copy())
        return logits - np.where(logits == 0, log_rest, others)


def _area(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> float:
    """The chance that a positive outscores a negative, with ties counted as half."""
    _, rank = np.unique(scores, return_inverse=True)
    positives = np.bincount(rank, weights * is_positive)
    negatives = np.bincount(rank, weights * ~is_positive)
    beaten = np.cumsum(negatives) - negatives / 2
    return positives @ beaten / (positives.sum() * negatives.sum())
