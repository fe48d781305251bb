"""The distribution of an array's values."""

import dataclasses
from typing import Any

import flax.struct
import numpy as np

from kauldron_lite import kontext, metrics
from kauldron_lite._errors import require_count
from kauldron_lite.metrics import arrays


@dataclasses.dataclass(frozen=True, eq=False)
class Histogram:
    """The result of a summary that is to be logged as a histogram.

    Attributes:
        tensor: The values.
        num_buckets: The number of bins.
    """

    tensor: np.ndarray
    num_buckets: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class HistogramSummary(metrics.Metric):
    """Logs a histogram of every value of an array.

    Attributes:
        tensor: The key of the array.
        num_buckets: The number of bins.
    """

    tensor: kontext.Key = kontext.REQUIRED
    num_buckets: int = 30

    def __post_init__(self) -> None:
        require_count("HistogramSummary.num_buckets", self.num_buckets)

    @flax.struct.dataclass
    class State(metrics.AutoState["HistogramSummary"]):
        tensor: Any = metrics.concat_field()

        def compute(self) -> Histogram:
            return Histogram(super().compute().tensor, self.parent.num_buckets)

    def get_state(self, tensor: Any) -> State:
        values = arrays.as_float(tensor).ravel()
        if not values.size:
            raise arrays.InputError("The tensor is empty.")
        return self.State(values)
