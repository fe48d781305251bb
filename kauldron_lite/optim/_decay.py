"""Weight decay towards the starting point, for fine-tuning."""

import logging
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from kauldron_lite._errors import UserError, require_within

_log = logging.getLogger(__name__)


class DecayToInitState(NamedTuple):
    init_params: Any


def decay_to_init(
    weight_decay: float | jax.Array, mask: Any = None
) -> optax.GradientTransformation:
    """Decays the weights towards their initial values instead of 0, for fine-tuning.

    It adds `weight_decay * (weight - initial weight)` to the update. Like
    `optax.add_decayed_weights`, it goes before the learning rate in a chain.

    Args:
        weight_decay: The strength of the decay.
        mask: True for the weights to decay: a tree of bools, or a function such as
            `kd.optim.exclude("bias")`. None decays all.
    """
    require_within("decay_to_init's weight_decay", weight_decay)
    if isinstance(weight_decay, numbers.Real) and float(weight_decay) < 0:
        _log.warning(
            "decay_to_init's weight_decay is negative. Before the learning rate in a chain, that "
            "pushes the weights away from their start."
        )

    def init(params: Any) -> DecayToInitState:
        # Copies, since the step donates the weights.
        return DecayToInitState(jax.tree.map(jnp.array, params))

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        if params is None:
            raise UserError("decay_to_init needs the weights: call `update(grads, state, params)`.")
        drift = optax.tree.sub(params, state.init_params)
        return jax.tree.map(lambda u, d: u + weight_decay * d, updates, drift), state

    decay = optax.GradientTransformationExtraArgs(init, update)
    return decay if mask is None else optax.masked(decay, mask)
