"""Learning rates that fall from the head to the input, for fine-tuning."""

import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from kauldron_lite._errors import UserError, require_choice, require_within
from kauldron_lite.kontext import dotted
from kauldron_lite.optim._masks import compile_patterns, is_masked, require_matches

_Layer = tuple[int, tuple[int, ...], str]  # Its pattern's place, its numbers, and its name


def scale_by_layer(
    decay: float,
    layers: str | Sequence[str] = ("embeddings", r"layer_\d+"),
    *,
    stacked: str | None = None,
) -> optax.GradientTransformation:
    """Layer-wise learning rate decay: the nearer a layer is to the input, the lower its rate.

    The last layer's updates are multiplied by `decay`, those of the one before by `decay²`, and so
    on. A weight in no layer, such as the head, keeps the full rate. It goes after the optimizer in
    a chain.

    Args:
        decay: The factor from one layer to the one before, from 0 to 1.
        layers: Patterns as for `select`, from the input on. Each distinct text that one matches is
            a layer, in the order of its numbers. The default suits the pretrained image models.
        stacked: The one pattern of `layers` whose weights have a first axis of layers, as under
            `nn.scan`.

    Examples:
        >>> ones = {"embeddings": 1.0, "layer_9": 1.0, "layer_10": 1.0, "head": 1.0}
        >>> {name: float(x) for name, x in scale_by_layer(0.5).update(ones, ())[0].items()}
        {'embeddings': 0.125, 'head': 1.0, 'layer_10': 0.5, 'layer_9': 0.25}
    """
    require_within("scale_by_layer's decay", decay, 0, 1)
    regexes = compile_patterns("scale_by_layer's layers", layers)
    require_choice("scale_by_layer's stacked", stacked, (None, *regexes))
    stack_place = None if stacked is None else list(regexes).index(stacked)

    def layer_of(path: Any) -> _Layer | None:
        for place, regex in enumerate(regexes.values()):
            if match := regex.search(dotted(path)):
                return place, tuple(map(int, re.findall(r"\d+", match[0]))), match[0]
        return None

    def depths_in(tree: Any) -> dict[_Layer, np.ndarray]:
        """How far each layer is from the head. A frozen one counts too."""
        require_matches(regexes, tree)
        shapes: dict[_Layer, set[tuple[int, ...]]] = {}
        for path, x in jax.tree.leaves_with_path(tree, is_leaf=is_masked):
            if layer := layer_of(path):
                seen = shapes.setdefault(layer, set())
                seen |= {x.shape[:1]} if layer[0] == stack_place and not is_masked(x) else set()
        depths, above = {}, 0
        for layer in sorted(shapes, reverse=True):
            if len(shapes[layer]) > 1 or () in shapes[layer]:
                raise UserError(f"The weights of {layer[2]} share no first axis of layers.")
            (count,) = max(shapes[layer], default=(1,))
            depths[layer], above = above + np.arange(count, 0, -1), above + count
        return depths

    def init(params: Any) -> optax.EmptyState:
        depths_in(params)
        return optax.EmptyState()

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        depths = depths_in(updates)

        def scale(path: Any, x: Any) -> Any:
            if not (layer := layer_of(path)):
                return x
            if layer[0] != stack_place:
                return x * decay ** int(depths[layer][0])
            factors = decay ** jnp.asarray(depths[layer], "float32")
            return x * factors.reshape(-1, *[1] * (x.ndim - 1)).astype(x.dtype)

        return jax.tree.map_with_path(scale, updates), state

    return optax.GradientTransformationExtraArgs(init, update)
