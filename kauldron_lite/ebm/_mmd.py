"""How far samples lie from data."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import flax.struct
import numpy as np

from kauldron_lite import kontext, metrics
from kauldron_lite._errors import UserError
from kauldron_lite.metrics import arrays

_BLOCK = 256  # The rows of the kernel matrix that are held at once.


@dataclasses.dataclass(frozen=True, kw_only=True)
class MMD(metrics.Metric):
    """A metric of how far samples are from data: the unbiased squared maximum mean discrepancy.

    It is computed over all batches, in time quadratic in the number of examples. For two sets from
    one distribution it is near 0, and may be negative.

    Attributes:
        samples: The key of the generated examples, `[batch, ...]`.
        data: The key of the real examples, with the same shape after the batch axis.
        bandwidths: The kernel is the mean of Gaussians of these widths, in units of the root mean
            square distance between two points of the data.
    """

    samples: kontext.Key = kontext.REQUIRED
    data: kontext.Key = kontext.REQUIRED
    bandwidths: Sequence[float] = (0.05, 0.2, 0.8)

    def __post_init__(self) -> None:
        widths = np.asarray(self.bandwidths)
        if not (widths.ndim == 1 and widths.size and widths.dtype.kind in "if" and min(widths) > 0):
            raise UserError(f"MMD.bandwidths must list positive numbers, not {self.bandwidths!r}.")

    @flax.struct.dataclass
    class State(metrics.AutoState):
        samples: Any = metrics.concat_field()
        data: Any = metrics.concat_field()

        def compute(self) -> float:
            merged = super().compute()
            x, y = np.asarray(merged.samples, float), np.asarray(merged.data, float)
            if not all(z.ndim and len(z) > 1 and np.isfinite(z).all() for z in (x, y)):
                return np.nan
            x, y = ((z - y.mean(0)) / (np.sqrt(2 * y.var(0).sum()) or 1) for z in (x, y))
            within = sum((self._kernel_sum(z, z) - len(z)) / len(z) / (len(z) - 1) for z in (x, y))
            return within - 2 * self._kernel_sum(x, y) / len(x) / len(y)

        def _kernel_sum(self, x: np.ndarray, y: np.ndarray) -> float:
            total, widths, norms = 0.0, self.parent.bandwidths, (y**2).sum(1)
            for rows in np.split(x, range(_BLOCK, len(x), _BLOCK)):
                squares = ((rows**2).sum(1)[:, None] + norms - 2 * rows @ y.T).clip(min=0)
                total += sum(np.exp(squares / (-2 * width**2)).sum() for width in widths)
            return total / len(widths)

    def get_state(self, samples: Any, data: Any) -> metrics.State:
        samples, data = arrays.as_float(samples), arrays.as_float(data)
        if not (samples.ndim and data.ndim and samples.shape[1:] == data.shape[1:]):
            raise arrays.InputError("Both need a batch axis, and the same shape after it.")
        return self.State(samples.reshape(len(samples), -1), data.reshape(len(data), -1))
