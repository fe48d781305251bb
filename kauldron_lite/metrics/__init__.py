"""Metrics, and the mergeable states that make their results independent of the batching."""

from kauldron_lite._errors import explain_missing_names
from kauldron_lite.metrics import _arrays
from kauldron_lite.metrics._auto_state import (
    AutoState,
    CollectingState,
    concat_field,
    state_field,
    static_field,
    sum_field,
    truncate_field,
)
from kauldron_lite.metrics._classification import (
    Accuracy,
    BinaryAccuracy,
    Precision1,
    RocAuc,
    TopKAccuracy,
)
from kauldron_lite.metrics._f1 import F1, Precision, Recall
from kauldron_lite.metrics._image import Psnr, Ssim
from kauldron_lite.metrics._metric import Metric, NoopMetric
from kauldron_lite.metrics._state import AverageState, EmptyState, State
from kauldron_lite.metrics._stats import Norm, SingleDimension, Std
from kauldron_lite.metrics._wrappers import SkipIfMissing, TreeMap, TreeReduce

arrays = _arrays  # For the losses and summaries; not public.

__all__ = [
    "F1",
    "Accuracy",
    "AutoState",
    "AverageState",
    "BinaryAccuracy",
    "CollectingState",
    "EmptyState",
    "Metric",
    "NoopMetric",
    "Norm",
    "Precision",
    "Precision1",
    "Psnr",
    "Recall",
    "RocAuc",
    "SingleDimension",
    "SkipIfMissing",
    "Ssim",
    "State",
    "Std",
    "TopKAccuracy",
    "TreeMap",
    "TreeReduce",
    "concat_field",
    "state_field",
    "static_field",
    "sum_field",
    "truncate_field",
]

__getattr__ = explain_missing_names(__name__)
