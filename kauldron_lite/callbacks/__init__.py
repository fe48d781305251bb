"""Code of yours, and ours, that runs beside the step."""

from kauldron_lite._errors import explain_missing_names
from kauldron_lite._triggers import EveryNEpochs, EveryNSeconds, EveryNSteps, Once, Trigger
from kauldron_lite.callbacks._callback import EVENTS as EVENTS
from kauldron_lite.callbacks._callback import Callback
from kauldron_lite.callbacks._callback import RunInfo as RunInfo
from kauldron_lite.callbacks._callback import overrides as overrides
from kauldron_lite.callbacks._callback import require_callback as require_callback
from kauldron_lite.callbacks._context import Controls as Controls
from kauldron_lite.callbacks._context import Request as Request
from kauldron_lite.callbacks._context import StepContext
from kauldron_lite.callbacks._context import memory_in_use as memory_in_use
from kauldron_lite.callbacks._context import peek_state as peek_state
from kauldron_lite.callbacks._dispatcher import Dispatcher as Dispatcher
from kauldron_lite.callbacks._dispatcher import prepare_callback as prepare_callback
from kauldron_lite.callbacks._guards import NanGuard, TimeLimit
from kauldron_lite.callbacks._history import History
from kauldron_lite.callbacks._monitors import LayerStats, Throughput
from kauldron_lite.callbacks._monitors import Profiler as Profiler
from kauldron_lite.callbacks._plateaus import EarlyStopping, ReduceOnPlateau
from kauldron_lite.callbacks._recovery import Guard as Guard
from kauldron_lite.callbacks._recovery import Past as Past
from kauldron_lite.callbacks._recovery import Refusal as Refusal
from kauldron_lite.callbacks._recovery import Rewind as Rewind
from kauldron_lite.callbacks._spikes import SpikeGuard
from kauldron_lite.callbacks._spikes import guard_of as guard_of

__all__ = [
    "Callback",
    "EarlyStopping",
    "EveryNEpochs",
    "EveryNSeconds",
    "EveryNSteps",
    "History",
    "LayerStats",
    "NanGuard",
    "Once",
    "ReduceOnPlateau",
    "SpikeGuard",
    "StepContext",
    "Throughput",
    "TimeLimit",
    "Trigger",
]

__getattr__ = explain_missing_names(__name__)
