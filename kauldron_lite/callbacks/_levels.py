"""How far above its recent values a loss or a gradient norm may go. It is plain arithmetic."""

import math

import numpy as np

_LEAST_VALUES = 12
_DEVIATIONS = 6
_MOST_BY_SPREAD = 30.0  # Times the median.
_MAD_OF_DIFFERENCES = 1.4826 / math.sqrt(2)  # Gives the deviation of normal noise.
_HARMLESS_SHARE = 0.25  # Of the run's first level. Near zero, a high ratio is no spike.
_FITTED = 1 / 30  # Of that level. Below it, one hard example can outweigh all the rest of a batch.


def median(values: np.ndarray) -> float:
    """That of the values that are not NaN, or NaN if there are none."""
    known = np.sort(values[~np.isnan(values)])
    return float(known[len(known) // 2]) if len(known) else math.nan


def spike_limit(values: np.ndarray, first: float, margin: float) -> float:
    """The least value that is a spike after `values`.

    It lies far above their median, by a spread that neither a trend nor a few outliers widen. It
    also lies `margin` times above all but their highest few, which may be a kind of their own.

    >>> spike_limit(np.full(20, 2.0), first=3.0, margin=1.0)
    4.0

    Args:
        first: The level at the start of the run, which gives the scale.
    """
    values = values[np.isfinite(values)]
    if len(values) < _LEAST_VALUES or not values.any():
        return math.inf
    ordered = np.sort(values)
    middle, top = ordered[len(values) // 2], _top(ordered)
    if ordered[0] > 0 and first > 0:
        tame = ordered[ordered <= _MOST_BY_SPREAD * middle]
        if len(tame) > 0.9 * len(ordered):  # A bad example may have come before there were limits.
            top = _top(tame)
        by_spread = middle * math.exp(min(_spread(np.log(values)), math.log(_MOST_BY_SPREAD)))
        harmless = first * (1 if middle < _FITTED * first else _HARMLESS_SHARE)
        return float(max(by_spread, top * (1 + margin), top + harmless))
    scale = max(abs(first), abs(top), abs(middle))  # Ratios mean nothing where the sign changes.
    return float(top + max(2 * _spread(values), 2 * margin * scale)) if scale else math.inf


def drift_limit(best: float, first: float) -> float:
    """The least median loss that has drifted up from `best`.

    A loss that never fell, such as a GAN's, is not the measure of progress and gets more room.
    """
    if best > 0 and first > 0:
        return max(best * (2 if best < 0.7 * first else 5), best + _HARMLESS_SHARE * first)
    return best + (4 * max(abs(first), abs(best)) or math.inf)


def is_nearer(value: float, low: float, high: float) -> bool:
    """Whether `value` is nearer to `low` than to `high`: by their ratios, if all are positive."""
    return value <= (math.sqrt(low * high) if low > 0 and high > 0 else (low + high) / 2)


def _top(ordered: np.ndarray) -> float:
    return ordered[-1 - max(len(ordered) // 32, 1)]


def _spread(values: np.ndarray) -> float:
    return _DEVIATIONS * _MAD_OF_DIFFERENCES * median(np.abs(np.diff(values)))
