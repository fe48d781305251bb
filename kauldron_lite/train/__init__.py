"""The `Trainer`, and what it is made of."""

from kauldron_lite._errors import explain_missing_names
from kauldron_lite.state import (
    AuxiliariesOutput,
    AuxiliariesState,
    Context,
    RngStream,
    RngStreams,
    TrainState,
)
from kauldron_lite.step import (
    Auxiliaries,
    NonFiniteError,
    Precision,
    TokenCount,
    TrainStep,
    forward,
    forward_with_loss,
)
from kauldron_lite.train._eval_only import warn_of_training_weights as warn_of_training_weights
from kauldron_lite.train._replay import replay_update as replay_update
from kauldron_lite.train._setup import Setup, TqdmInfo
from kauldron_lite.train._trainer import Trainer
from kauldron_lite.writers import (
    JsonlWriter,
    KDMetricWriter,
    MlflowWriter,
    MultiWriter,
    NoopWriter,
    TensorBoardWriter,
    WandbWriter,
    WriterBase,
    read_rows,
)

__all__ = [
    "Auxiliaries",
    "AuxiliariesOutput",
    "AuxiliariesState",
    "Context",
    "JsonlWriter",
    "KDMetricWriter",
    "MlflowWriter",
    "MultiWriter",
    "NonFiniteError",
    "NoopWriter",
    "Precision",
    "RngStream",
    "RngStreams",
    "Setup",
    "TensorBoardWriter",
    "TokenCount",
    "TqdmInfo",
    "TrainState",
    "TrainStep",
    "Trainer",
    "WandbWriter",
    "WriterBase",
    "forward",
    "forward_with_loss",
    "read_rows",
]

__getattr__ = explain_missing_names(__name__)
