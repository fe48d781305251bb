"""Saving a run, resuming it, and loading weights from another run."""

from kauldron_lite._errors import explain_missing_names
from kauldron_lite.checkpoints._base import BaseCheckpointer, NoopCheckpointer
from kauldron_lite.checkpoints._base import is_overdue as is_overdue
from kauldron_lite.checkpoints._base import keep as keep
from kauldron_lite.checkpoints._base import metrics_at as metrics_at
from kauldron_lite.checkpoints._base import note_start as note_start
from kauldron_lite.checkpoints._base import require_ranking_metric as require_ranking_metric
from kauldron_lite.checkpoints._base import resume as resume
from kauldron_lite.checkpoints._checkpointer import Checkpointer
from kauldron_lite.checkpoints._errors import (
    CheckpointError,
    DamagedCheckpointError,
    MissingCheckpointError,
)
from kauldron_lite.checkpoints._fork import Fork
from kauldron_lite.checkpoints._fork import Forked as Forked
from kauldron_lite.checkpoints._loaders import MultiTransform, PartialKauldronLoader
from kauldron_lite.checkpoints._loaders import saved_names as saved_names
from kauldron_lite.checkpoints._rewinding import discard_after as discard_after
from kauldron_lite.checkpoints._rewinding import (
    prepare_abandoned_folder as prepare_abandoned_folder,
)
from kauldron_lite.checkpoints._rewinding import usable_step as usable_step
from kauldron_lite.checkpoints._safetensors import SafetensorsLoader
from kauldron_lite.state import InitTransform, NoopTransform

AbstractPartialLoader = InitTransform

__all__ = [
    "AbstractPartialLoader",
    "BaseCheckpointer",
    "CheckpointError",
    "Checkpointer",
    "DamagedCheckpointError",
    "Fork",
    "InitTransform",
    "MissingCheckpointError",
    "MultiTransform",
    "NoopCheckpointer",
    "NoopTransform",
    "PartialKauldronLoader",
    "SafetensorsLoader",
]

__getattr__ = explain_missing_names(__name__)
