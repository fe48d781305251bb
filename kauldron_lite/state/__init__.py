"""What a step reads and writes: the train state, the context and the random streams."""

from kauldron_lite.state._auxiliaries import AuxiliariesOutput, AuxiliariesState
from kauldron_lite.state._auxiliaries import as_number as as_number
from kauldron_lite.state._auxiliaries import by_tag as by_tag
from kauldron_lite.state._auxiliaries import map_named as map_named
from kauldron_lite.state._context import Context
from kauldron_lite.state._rngs import RngStream, RngStreams
from kauldron_lite.state._train_state import InitTransform, NoopTransform, TrainState
from kauldron_lite.state._train_state import LossScale as LossScale
from kauldron_lite.state._train_state import has_other_params as has_other_params
from kauldron_lite.state._train_state import progress_of as progress_of
from kauldron_lite.state._train_state import with_progress as with_progress

__all__ = [
    "AuxiliariesOutput",
    "AuxiliariesState",
    "Context",
    "InitTransform",
    "NoopTransform",
    "RngStream",
    "RngStreams",
    "TrainState",
]
