"""A model that is a pair of functions."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from kauldron_lite import kontext
from kauldron_lite._errors import UserError, brief, require_kind
from kauldron_lite._types import PyTree
from kauldron_lite.external._adapters import Adapters
from kauldron_lite.external._precision import in_full_width
from kauldron_lite.external._style import Call, Result, Style, Variables, is_float

_WHOLE = "tree"  # The name of a tree that is no dict of names, as each of Linen's collections is.


@dataclasses.dataclass(frozen=True)
class Functional:
    """A model written as two plain functions. Wrap it in `kd.nn.ExternalModule` to train it.

    Attributes:
        init: `init(key, *inputs) -> params`, any pytree of floats.
        apply: `apply(params, *inputs) -> output`.
        has_state: Whether they are `init -> (params, state)` and `apply(params, state, *inputs) ->
            (output, state)` instead.

    Examples:
        >>> from kauldron_lite import kd
        >>> linear = Functional(
        ...     init=lambda key, x: {"w": jnp.zeros((x.shape[-1], 10))},
        ...     apply=lambda params, x: x @ params["w"],
        ... )
        >>> model = kd.nn.ExternalModule(linear, keys="batch.x")
        >>> jax.eval_shape(model.init, jax.random.key(0), jnp.ones((1, 4)))["params"]["w"].shape
        (4, 10)
    """

    init: Callable[..., Any]
    apply: Callable[..., Any]
    has_state: bool = False

    def __post_init__(self) -> None:
        for name in ("init", "apply"):
            require_kind(f"Functional.{name}", getattr(self, name), Callable, "a function")
        require_kind("Functional.has_state", self.has_state, bool, "True or False")


@dataclasses.dataclass(frozen=True)
class FunctionalStyle(Style):
    """The state is the collection `state`."""

    model: Functional

    def initial(self, call: Call) -> Variables:
        made = self.model.init(call.rngs["params"], *call.args, **call.kwargs)
        params, state = _pair(made, "init", "params") if self.model.has_state else (made, {})
        for key, leaf in kontext.flatten_with_path(params, prefix="params").items():
            if not (is_float(leaf) or isinstance(leaf, float)):
                raise UserError(
                    f"Functional.init gives `{key}` as {brief(leaf)}, which has no gradient. Let "
                    "`apply` close over it or, if it is an array, keep it in the state."
                )
        return jax.tree.map(jnp.asarray, {"params": _named(params), "state": _named(state)})

    def run(self, variables: Variables, call: Call, adapters: Adapters) -> Result:
        name = "apply" if call.method == "__call__" else call.method
        params, *state = self._trees(variables)
        output = dataclasses.replace(call, method=name).of(
            getattr(self.model, name), in_full_width(params), *state
        )
        if not self.model.has_state:
            return Result(output, {})
        output, new = _pair(output, name, "output")
        if jax.tree.structure(new) != jax.tree.structure(*state):  # type: ignore[operator]
            raise UserError(
                f"Functional.{name} changes the structure of its state, from "
                f"{jax.tree.structure(*state)} to {jax.tree.structure(new)}."
            )
        return Result(output, {"state": _named(new)})

    def rebuilt(self, variables: Variables) -> Any:
        return functools.partial(self.model.apply, *self._trees(variables))

    def _trees(self, variables: Variables) -> list[PyTree]:
        collections = ["params", "state"] if self.model.has_state else ["params"]
        trees = [jax.tree.map(lambda x: x, variables.get(name, {})) for name in collections]
        return [tree[_WHOLE] if list(tree) == [_WHOLE] else tree for tree in trees]


def _named(tree: PyTree) -> Mapping[str, PyTree]:
    is_named = type(tree) is dict and all(isinstance(name, str) for name in tree)
    return tree if is_named and list(tree) != [_WHOLE] else {_WHOLE: tree}


def _pair(result: Any, function: str, first: str) -> tuple[Any, Any]:
    if not (isinstance(result, tuple) and len(result) == 2):
        raise UserError(
            f"With has_state, Functional.{function} must return ({first}, state), "
            f"not a {type(result).__name__}."
        )
    return result
