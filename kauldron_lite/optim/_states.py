"""Looking into an optimizer's state, which shows its parts through any wrapper."""

from typing import Any

import jax

from kauldron_lite._types import PyTree


def states_in(opt_state: PyTree, kinds: Any) -> list[Any]:
    """The outermost nodes that are instances of `kinds`."""
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, kinds))
    return [node for node in nodes if isinstance(node, kinds)]
