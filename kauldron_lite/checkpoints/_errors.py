"""The ways in which saving or reading a checkpoint can fail."""

import re

from kauldron_lite._errors import UserError


class CheckpointError(UserError):
    """A checkpoint could not be saved or read, or does not fit the state."""


class MissingCheckpointError(CheckpointError, FileNotFoundError):
    """There is no such checkpoint, or it was deleted while it was being read."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are not the ones that were saved."""


class FrozenWeightsError(DamagedCheckpointError):
    """The weights that a run's checkpoints share are missing or damaged."""


def cause(error: BaseException) -> str:
    """The gist of an error, without the source locations that TensorStore appends."""
    return re.split(r" \[(?:source locations|\w+)=", str(error))[0] or type(error).__name__
