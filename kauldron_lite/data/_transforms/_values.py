"""Transforms of an array's type, range and axes."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import einops
import jax.numpy as jnp
import numpy as np

from kauldron_lite._errors import UserError, require_sizes
from kauldron_lite.data._transforms._base import ColumnTransform

_log = logging.getLogger(__name__)
_BYTES = (0.0, 255.0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cast(ColumnTransform):
    """Converts fields to another type, as NumPy's `astype` does.

    It warns once if a value wraps around, overflows, or loses its fraction or its NaN, and if a
    field of integers, such as ids, does not fit a float exactly.

    Attributes:
        dtype: The new type. `bool` is true where a value is not 0.
    """

    dtype: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            np.dtype(self.dtype)
        except TypeError as error:
            raise UserError(f"{type(self).__name__}.dtype: {error}.") from error

    def _map_column(self, column: np.ndarray) -> np.ndarray:
        return self._convert(column.copy() if column.dtype == self.dtype else column)

    def _convert(self, values: np.ndarray, *, keeps_whole_numbers: bool = True) -> np.ndarray:
        with np.errstate(invalid="ignore", over="ignore"):
            result = values.astype(self.dtype, copy=False)
            if "_has_warned" in vars(self) or not _may_lose(values.dtype, result.dtype):
                return result
            if not jnp.issubdtype(result.dtype, jnp.floating):
                is_lost = result != values
            elif keeps_whole_numbers and (values == np.floor(values)).all():  # Such as ids.
                is_lost = result.astype(values.dtype) != values
            else:
                is_lost = np.isfinite(values) & ~np.isfinite(result)
        if is_lost.any():
            old, new = values[is_lost][0], result[is_lost][0]
            self._warn(
                f"{old} becomes {new} in {result.dtype}. Choose a dtype that holds the values, or "
                "scale, clip and round them with ValueRange."
            )
        return result

    def _warn(self, problem: str) -> None:
        if "_has_warned" not in vars(self):
            vars(self)["_has_warned"] = True
            _log.warning("%s of %s: %s", type(self).__name__, list(self.key), problem)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ValueRange(Cast):
    """Rescales values linearly from one range to another, such as bytes to floats from 0 to 1.

    It warns once if a value does not fit `dtype`, or if the default `in_vrange` clips integers
    above 255.

    Attributes:
        vrange: The output's `(low, high)`.
        in_vrange: The input's `(low, high)`.
        dtype: The output's type. For an integer type, values are rounded to the nearest.
        clip_values: Whether the output is clipped to `vrange`.

    Examples:
        >>> ValueRange(key="x", vrange=(-1, 1)).map({"x": np.array([0, 255], np.uint8)})
        {'x': array([-1.,  1.], dtype=float32)}
    """

    vrange: tuple[float, float]
    in_vrange: tuple[float, float] = _BYTES
    dtype: Any = np.float32
    clip_values: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, ends in (("vrange", self.vrange), ("in_vrange", self.in_vrange)):
            is_pair = np.shape(ends) == (2,) and ends[0] != ends[1]
            if not is_pair or any(isinstance(end, float) and not np.isfinite(end) for end in ends):
                raise UserError(f"ValueRange.{name} must be two different numbers, not {ends!r}.")

    def _map_column(self, column: np.ndarray) -> np.ndarray:
        (in_low, in_high), (low, high) = self.in_vrange, self.vrange
        wide = np.dtype(self.dtype).kind in "biu" or np.dtype(self.dtype) == np.float64
        # In float32, values far from 0 and near each other, such as times, would become equal.
        wide |= min(abs(in_low), abs(in_high)) > 16 * abs(in_high - in_low)
        is_deep = self.in_vrange is _BYTES and column.dtype.kind in "iu" and column.itemsize > 1
        if is_deep and self.clip_values and (top := column.max(initial=0)) > in_high:
            self._warn(f"{top} is clipped to 255. Set in_vrange to the range of the values.")
        values: Any = column.astype(np.float64 if wide else np.float32)
        values -= in_low
        values /= in_high - in_low
        values *= high - low
        values += low
        if self.clip_values:
            np.clip(values, min(low, high), max(low, high), out=values)
        if np.dtype(self.dtype).kind in "biu":
            np.rint(values, out=values)
        return self._convert(values, keeps_whole_numbers=False)


def _may_lose(old: np.dtype, new: np.dtype) -> bool:
    """A bool tells what is not 0, on purpose. NumPy calls int64 to float64 safe, but it is not."""
    are_numbers = all(jnp.issubdtype(dtype, jnp.number) for dtype in (old, new))
    is_safe = np.can_cast(old, new) and (old.kind not in "iu" or old.itemsize < new.itemsize)
    return are_numbers and old != new and "c" not in (old.kind, new.kind) and not is_safe


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rearrange(ColumnTransform):
    """Reshapes or transposes fields by an einops pattern.

    Attributes:
        pattern: The pattern for one example, with no batch axis, such as "h w c -> (h w c)".
        axes_lengths: The lengths of axes that the pattern does not determine.
    """

    pattern: str
    axes_lengths: Mapping[str, int] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_sizes(self, "axes_lengths")

    def _map_column(self, column: np.ndarray) -> np.ndarray:
        pattern = "all_rows " + self.pattern.replace("->", "-> all_rows ")
        try:
            return einops.rearrange(column, pattern, **self.axes_lengths)
        except (einops.EinopsError, ValueError) as error:
            raise UserError(
                f"Rearrange cannot apply {self.pattern!r} to an example of {list(self.key)} with "
                f"shape {column.shape[1:]}. The pattern has no batch axis."
            ) from error


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gather(ColumnTransform):
    """Takes some entries along an axis, as `np.take` does.

    Attributes:
        axis: The axis of one example, which has no batch axis.
        indices: The positions to take.
    """

    axis: int
    indices: Sequence[int]

    def _map_column(self, column: np.ndarray) -> np.ndarray:
        try:
            return np.take(column, self.indices, axis=range(1, column.ndim)[self.axis])
        except IndexError as error:
            raise UserError(f"{self} does not fit the shape {column.shape[1:]}.") from error
