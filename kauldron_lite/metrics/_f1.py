"""Precision, recall and F1, from counts for each class that are summed over all batches."""

import abc
import dataclasses
from typing import Any, Literal

import flax.struct
import jax.numpy as jnp
import numpy as np

from kauldron_lite import kontext
from kauldron_lite._errors import require_choice
from kauldron_lite.metrics import _arrays as arrays
from kauldron_lite.metrics._auto_state import AutoState, concat_field, sum_field
from kauldron_lite.metrics._classification import is_largest, label_pairs
from kauldron_lite.metrics._metric import Metric


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ByClass(Metric):
    """A metric that scores each class over all batches, and averages as scikit-learn does.

    Attributes:
        labels: The key of the integer labels, `[...]` or `[..., 1]`. With `logits`, they may be
            mixed.
        logits: The key of the scores `[..., classes]`, the largest of which is the prediction.
        pred_labels: In place of `logits`, the key of the predicted integers.
        mask: The key of a boolean mask or of weights.
        average: "macro" is the mean over the classes that occur or are predicted, and "weighted"
            weighs each by how often it occurs. "micro" scores the counts of all classes together. A
            score of 0 / 0 is 0.
    """

    labels: kontext.Key = kontext.REQUIRED
    logits: kontext.Key | None = None
    pred_labels: kontext.Key | None = None
    mask: kontext.Key | None = None
    average: Literal["macro", "micro", "weighted"] = "macro"

    def __post_init__(self) -> None:
        place = f"{type(self).__name__}.average"
        require_choice(place, self.average, ("macro", "micro", "weighted"))

    @flax.struct.dataclass
    class State(AutoState["_ByClass"]):
        counts: Any = sum_field(default=None)  # [3, classes]: right, true and predicted
        rows: Any = concat_field(default=None)  # Without logits, the classes are not yet known.

        def compute(self) -> float:
            seen = super().compute()
            counts = seen.counts if seen.rows is None else _count(*seen.rows)
            if counts is None:
                return 0.0
            counts, average = np.asarray(counts, np.float64), self.parent.average
            right, true, predicted = counts.sum(1, keepdims=True) if average == "micro" else counts
            weights = true if average == "weighted" else true + predicted != 0
            scores = arrays.ratio(right, self.parent._denominator(true, predicted))
            return float(arrays.ratio(scores @ weights, weights.sum()))

    def get_state(
        self, *, labels: Any, logits: Any = None, pred_labels: Any = None, mask: Any = None
    ) -> State:
        if (logits is None) == (pred_labels is None):
            raise arrays.InputError("Set exactly one of logits and pred_labels.")
        mask = 1 if mask is None else mask
        if logits is None:
            labels, pred_labels = label_pairs(labels, pred_labels)
            rows = jnp.broadcast_arrays(labels, pred_labels, arrays.align_mask(mask, labels.shape))
            return self.State(rows=[x.ravel() for x in rows])
        logits = arrays.as_array(logits)
        true, is_valid = arrays.class_shares(labels, logits.shape)
        arrays.require_classes(logits, "the two logits [0, x]")
        weights = arrays.align_mask(mask, is_valid.shape)
        weights = jnp.where((is_valid & arrays.has_top(logits)) | (weights == 0), weights, jnp.nan)
        predicted, examples = is_largest(logits), tuple(range(logits.ndim - 1))
        counts = [(x * weights).sum(examples) for x in (true * predicted, true, 1.0 * predicted)]
        return self.State(counts=jnp.stack(counts))

    @abc.abstractmethod
    def _denominator(self, true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """What a class's count of right predictions is divided by."""


def _count(labels: np.ndarray, pred_labels: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    classes, places = np.unique([labels, pred_labels], return_inverse=True)
    true, predicted = places.reshape(2, -1)
    parts = (true, weights * (true == predicted)), (true, weights), (predicted, weights)
    return [np.bincount(index, x, len(classes)) for index, x in parts]


@dataclasses.dataclass(frozen=True, kw_only=True)
class F1(_ByClass):
    """The harmonic mean of each class's precision and recall, averaged over the classes.

    Examples:
        >>> round(F1()(pred_labels=np.array([0, 0, 1]), labels=np.array([0, 1, 1])), 3)
        0.667
    """

    def _denominator(self, true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return (true + predicted) / 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class Precision(_ByClass):
    """The fraction of each class's predictions that are right, averaged over the classes."""

    def _denominator(self, true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return predicted


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recall(_ByClass):
    """The fraction of each class's examples that are found, averaged over the classes."""

    def _denominator(self, true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return true
