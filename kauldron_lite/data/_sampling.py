"""Epochs that draw some examples more often than others."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kauldron_lite._errors import UserError, located, require_kind
from kauldron_lite.data._examples import ReadColumn, class_numbers, one_each


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Sampling:
    """Draws some examples more often than others. An evaluation still takes each example once.

    Attributes:
        balance: A field of classes, each of which then fills an equal share of every epoch.
        sample_weights: A field, or one number for each example. Examples are drawn in proportion
            to it; with `balance`, within their class.
    """

    balance: str | None = None
    sample_weights: str | Sequence[float] | np.ndarray | None = None

    @property
    def _is_sampled(self) -> bool:
        return self.balance is not None or self.sample_weights is not None

    def _check_sampling(self, *, shuffle: bool) -> None:
        name = type(self).__name__
        require_kind(f"{name}.balance", self.balance, str | None, "a field, such as 'label'")
        if not isinstance(given := self.sample_weights, str | None):
            with located(f"{name}.sample_weights"):
                _as_weights(given, len(np.atleast_1d(given)))
        if self._is_sampled and not shuffle:
            raise UserError(f"{name} samples at random, so it needs shuffle=True.")

    def _sampler(self, read: ReadColumn, count: int, seed: int) -> Callable[[int], np.ndarray]:
        """A function from an epoch to its rows."""
        weights, given = np.ones(count), self.sample_weights
        if given is not None:
            with located(f"{type(self).__name__}.sample_weights"):
                weights = _as_weights(read(given) if isinstance(given, str) else given, count)
        order = np.arange(count, dtype=np.int32)
        if self.balance is not None:
            with located(f"{type(self).__name__}.balance"):
                _, classes = class_numbers(read(self.balance))
            totals = np.bincount(classes, weights)
            weights = weights / np.where(totals, totals, 1)[classes]
            order = order[np.argsort(classes, kind="stable")]
        return _Sampler(order, weights[order].cumsum(), seed)


@dataclasses.dataclass(frozen=True, eq=False)
class _Sampler:
    """Systematic sampling: a row, and a run of rows, is drawn as often as expected, within one."""

    rows: np.ndarray
    cumulative: np.ndarray
    seed: int

    @functools.lru_cache(maxsize=8)  # noqa: B019
    def __call__(self, epoch: int) -> np.ndarray:
        bits = np.random.PCG64(np.random.SeedSequence(self.seed, spawn_key=(epoch,)))
        random, count = np.random.RandomState(bits), len(self.rows)  # The same in every NumPy.
        marks = (random.permutation(count) + 1 - random.random_sample()) / count
        return self.rows[self.cumulative.searchsorted(marks * self.cumulative[-1])]


def _as_weights(values: Any, count: int) -> np.ndarray:
    weights = one_each(values)
    if weights.dtype.kind not in "biuf" or len(weights) != count:
        raise UserError(f"It needs {count} numbers, but has {len(weights)} of {weights.dtype}.")
    if len(odd := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise UserError(f"Example {odd[0]} has the weight {weights[odd[0]]}. It must be 0 or more.")
    if not weights.any():
        raise UserError("Every weight is 0.")
    return weights.astype(np.float64)
