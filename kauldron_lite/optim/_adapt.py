"""An optimizer as the trainer and our combinators run it."""

from typing import Any

import jax
import optax

from kauldron_lite._copies import copy_with
from kauldron_lite._types import Params
from kauldron_lite.optim._extras import dropping_unknown_extras
from kauldron_lite.optim._float32 import in_float32, is_half
from kauldron_lite.optim._lookahead import keeping_slow_weights


def adapted(optimizer: Any, params: Params = None) -> Any:
    """A copy of the same class that can be run like any other, in float32 if `params` are not."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        return optimizer  # A `TrainStep` subclass knows what it is.
    optimizer = copy_with(optimizer, update=dropping_unknown_extras(optimizer.update))
    optimizer = keeping_slow_weights(optimizer)
    return in_float32(optimizer) if any(map(is_half, jax.tree.leaves(params))) else optimizer


def as_part(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """`adapted`, in the class to which Optax's wrappers pass extra arguments on."""
    optimizer = adapted(optax.GradientTransformation(optimizer.init, optimizer.update))
    return optax.GradientTransformationExtraArgs(*optimizer)
