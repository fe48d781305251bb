"""Makes `optax.lookahead` an ordinary transformation.

Optax wants the weights to be a pair of fast and slow ones. Here the model keeps the fast ones, and
the slow ones go into the optimizer's state.
"""

import functools
import logging
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from kauldron_lite._copies import copy_with
from kauldron_lite._errors import UserError
from kauldron_lite._types import Params, PyTree
from kauldron_lite.optim._states import states_in

_MISPLACED = (
    "optax.lookahead changes the structure of the weights, which the rest of this optimizer cannot "
    "take. Put it outermost, or directly in kd.optim.named_chain or kd.optim.partial_updates."
)


class SlowWeightsState(NamedTuple):
    slow: Params
    inner_state: PyTree


def keeping_slow_weights(optimizer: Any) -> Any:
    """A copy that takes and updates plain weights. Without a lookahead it does the same as ever."""

    def init(params: Params) -> PyTree:
        def is_news(record: logging.LogRecord) -> bool:
            return "no attribute `fast`" not in str(record.msg)

        (log := logging.getLogger("absl")).addFilter(is_news)
        try:
            state = optimizer.init(params)
        finally:
            log.removeFilter(is_news)
        found = states_in(state, (optax.LookaheadState, SlowWeightsState))
        is_bare = any(isinstance(x, optax.LookaheadState) for x in found)
        if not is_bare or isinstance(params, optax.LookaheadParams):
            return state
        return SlowWeightsState(jax.tree.map(jnp.array, params), state)

    @functools.wraps(optimizer.update)
    def update(*args: Any, **extra: Any) -> tuple[Params, PyTree]:
        if len(args) < 2 or not isinstance(state := args[1], SlowWeightsState):
            return optimizer.update(*args, **extra)
        pair = optax.LookaheadParams(args[2] if args[2:] else extra.pop("params"), state.slow)
        try:
            updates, inner_state = optimizer.update(args[0], state.inner_state, pair, **extra)
            slow = optax.apply_updates(state.slow, updates.slow)
        except (ValueError, AttributeError) as error:
            raise UserError(f"{_MISPLACED} ({str(error).splitlines()[0][:200]})") from error
        return updates.fast, SlowWeightsState(slow, inner_state)

    return copy_with(optimizer, init=init, update=update)
