"""The weights to evaluate, where an optimizer takes its gradients at other ones."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from optax import contrib

from kauldron_lite._errors import UserError
from kauldron_lite._types import Params, PyTree
from kauldron_lite.optim._lookahead import SlowWeightsState
from kauldron_lite.optim._masks import is_masked
from kauldron_lite.optim._states import states_in
from kauldron_lite.state import TrainState, has_other_params

# For each such optimizer's state, the field that holds its other weights.
_FIELDS: dict[type, str] = {
    SlowWeightsState: "slow",
    contrib.SAMState: "cache",
    contrib.ScheduleFreeState: "z",
}
_KINDS: Any = tuple(_FIELDS)


def has_eval_weights(opt_state: PyTree) -> bool:
    """Whether `with_eval_weights` has anything to do."""
    return bool(_holders(opt_state))


def may_have_eval_weights(saved: Iterable[str]) -> bool:
    """The same, as far as the names of a checkpoint's leaves tell."""
    endings = (".steps_since_sync", ".max_lr")
    return any(name.startswith("opt_state") and name.endswith(endings) for name in saved)


def with_eval_weights(state: TrainState) -> TrainState:
    """`state` with the weights that its optimizer prescribes for evaluation, not to train on.

    Those are lookahead's slow weights, the average of a schedule-free optimizer, and SAM's
    weights without its perturbation. Weights that someone has put in with `replace` stay.
    """
    if not (holders := _holders(getattr(state, "opt_state", None))) or has_other_params(state):
        return state
    params = _chosen(holders, state.params)
    return state.replace(opt_state=_holding(params, state.opt_state)).replace(params=params)


def _holders(opt_state: PyTree) -> list[Any]:
    """The states that hold other weights, the outer ones first. An opaque SAM holds none."""
    nodes = (x for node in states_in(opt_state, _KINDS) for x in (node, *_holders(tuple(node))))
    return [node for node in nodes if getattr(node, _FIELDS[type(node)]) is not None]


def _holding(params: Params, opt_state: PyTree) -> PyTree:
    """With these as its other weights too, so that whoever averages again gets the same."""

    def hold(node: Any) -> Any:
        if not isinstance(node, _KINDS):
            return node
        name, node = _FIELDS[type(node)], type(node)(*_holding(params, tuple(node)))
        if getattr(node, name) is None:
            return node
        held = jax.tree.map(
            lambda old, new: old if is_masked(old) else new.astype(old.dtype),
            getattr(node, name),
            params,
            is_leaf=is_masked,
        )
        return node._replace(**{name: held})

    return jax.tree.map(hold, opt_state, is_leaf=lambda node: isinstance(node, _KINDS))


@jax.jit
def _chosen(holders: list[Any], params: Params) -> Params:
    for node in holders:

        def choose(held: Any, weight: Any, node: Any = node) -> Any:
            if is_masked(held):
                return weight
            if isinstance(node, contrib.ScheduleFreeState):
                held = contrib.schedule_free_eval_params(node._replace(z=held), weight)
            elif isinstance(node, contrib.SAMState):
                held = jnp.where(node.steps_since_sync == 0, weight, held)
            return held.astype(weight.dtype)

        try:
            params = jax.tree.map(
                choose, getattr(node, _FIELDS[type(node)]), params, is_leaf=is_masked
            )
        except (ValueError, AttributeError, TypeError) as error:
            raise UserError(
                f"The weights to evaluate are in the optimizer's {type(node).__name__}, but not in "
                "the model's structure. Take away what reshapes them, such as optax.flatten."
            ) from error
    return params
