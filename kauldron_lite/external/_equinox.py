"""An Equinox instance. Only a user who has one imports this file."""

import functools
import inspect
import logging
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from flax import traverse_util

from kauldron_lite._errors import UserError
from kauldron_lite.external._adapters import NORMALISED, TIED, Adapters, Dense
from kauldron_lite.external._layers import LayerCall, Path, Tag, call_layer
from kauldron_lite.external._style import (
    Call,
    Leaves,
    Result,
    Style,
    Variables,
    is_array,
    is_float,
    names,
)

_log = logging.getLogger(__name__)
_NORMALISERS = (eqx.nn.SpectralNorm, eqx.nn.WeightNorm)


class EquinoxStyle(Style):
    """Arrays of floats are `params`, other arrays `constants`, and an `eqx.nn.State` is `state`.

    Between calls, each `StateIndex` holds its own value, as it does in a new model.
    """

    def __init__(self, model: eqx.Module, state: eqx.nn.State | None) -> None:
        held = _holding(model, _state_of(model) if state is None else state)
        if held is None:
            raise UserError(
                f"ExternalModule.state is not the state of this {type(model).__name__}, or a call "
                "has consumed it. Give the one that came with the model, or the newest."
            )
        self._model = held
        self._leaves = _leaves_of(self._model)

    def initial(self, call: Call) -> Variables:
        first: dict[int, Path] = {}
        for key, leaf in (flat := self._leaves.by_key).items():
            if key[0] == "params" and leaf.ndim > 1 and first.setdefault(id(leaf), key) != key:
                _log.warning(
                    "`%s` and `%s` start as one array, but in Equinox they train as two. To tie "
                    "them, use eqx.nn.Shared.",
                    *(".".join(x) for x in (first[id(leaf)], key)),
                )
                break
        return traverse_util.unflatten_dict(flat)

    def run(self, variables: Variables, call: Call, adapters: Adapters) -> Result:
        model = _in_mode(self._leaves.filled(variables), inference=not call.is_training)
        layers = _map_modules(functools.partial(_tag, adapters), eqx.nn.delete_init_state(model))
        function = getattr(layers, call.method)
        if not _indices(model):
            return Result(call.of(function), {})
        state = eqx.nn.State(model)
        output, new = _split_state(call.of(function, **{_state_argument(function): state}))
        if (held := _holding(model, new or state)) is None:
            raise UserError(
                f"{type(model).__name__}.{call.method} changes its state, so it must return "
                "(output, state), with the newest state."
            )
        return Result(output, _leaves_of(held).collections)

    def rebuilt(self, variables: Variables) -> eqx.Module:
        return _in_mode(self._leaves.filled(variables), inference=True)

    def dense_layers(self) -> Sequence[Dense]:
        modules: dict[Path, Any] = {}
        _map_modules(modules.setdefault, self._model)
        shared = [x.get(x.pytree) for x in modules.values() if isinstance(x, eqx.nn.Shared)]
        sources, layers = set(map(id, jax.tree.leaves(shared))), []
        for path, layer in modules.items():
            # Only Equinox's own method is sure to be the product that an adapter can merge into.
            if type(layer).__call__ is eqx.nn.Linear.__call__:
                *stack, outs, ins = layer.weight.shape if is_array(layer.weight) else (0, 0)
                is_tied = not is_array(layer.weight) or id(layer.weight) in sources
                is_normalised = isinstance(modules.get(path[:-1]), _NORMALISERS)
                obstacle = NORMALISED if is_normalised else TIED if is_tied else None
                layers.append(Dense(path, ins, outs, tuple(stack), obstacle))
        return layers


def _is_index(node: Any) -> bool:
    return isinstance(node, eqx.nn.StateIndex)


def _indices(model: eqx.Module) -> dict[Path, Any]:
    pairs = jax.tree.leaves_with_path(model, is_leaf=_is_index)
    return {names(path): node for path, node in pairs if _is_index(node)}


def _state_of(model: eqx.Module) -> eqx.nn.State:
    try:
        return eqx.nn.State(model)
    except ValueError:
        raise UserError(
            f"{type(model).__name__} came from eqx.nn.make_with_state, with a state. Give both: "
            "kd.nn.ExternalModule(model=model, state=state, ...)."
        ) from None


def _holding(model: eqx.Module, state: eqx.nn.State) -> eqx.Module | None:
    """The model with the state's values in its indices. None if the state is stale or another's."""

    def hold(node: Any) -> Any:
        return eqx.tree_at(lambda x: x.init, node, state.get(node)) if _is_index(node) else node

    try:
        return jax.tree.map(hold, model, is_leaf=_is_index)
    except (KeyError, ValueError):
        return None


def _leaves_of(model: eqx.Module) -> Leaves:
    indices = _indices(model)

    def key_of(jax_path: Any, leaf: Any) -> Path | None:
        path = names(jax_path)
        if end := next((n for n in range(len(path)) if path[:n] in indices), 0):
            return "state", *path[:end], *path[end + 1 :]  # Less `.init`.
        return ("params" if is_float(leaf) else "constants", *path) if is_array(leaf) else None

    return Leaves(model, key_of)


def _state_argument(function: Callable[..., Any]) -> str:
    """The argument that is annotated as one, or else `state`."""
    for name, argument in inspect.signature(function).parameters.items():
        if argument.annotation in (eqx.nn.State, "eqx.nn.State"):
            return name
    return "state"


def _split_state(result: Any) -> tuple[Any, eqx.nn.State | None]:
    if not (type(result) is tuple and len(result) > 1 and isinstance(result[-1], eqx.nn.State)):
        return result, None
    return result[0] if len(result) == 2 else result[:-1], result[-1]


def _map_modules(function: Callable[[Path, Any], Any], node: Any, path: Path = ()) -> Any:
    """Replaces each module in `node` by a function of its copy, inner ones first."""
    if not isinstance(node, eqx.Module) or _is_index(node):
        return node
    inner = jax.tree.map_with_path(
        lambda keys, child: _map_modules(function, child, (*path, *names(keys))),
        node,
        is_leaf=lambda child: child is not node and isinstance(child, eqx.Module),
    )
    return function(path, inner)


def _in_mode(model: eqx.Module, *, inference: bool) -> eqx.Module:
    """Like `eqx.nn.inference_mode`, which takes a method or a layer of that name for a flag."""

    def switch(_: Path, copy: Any) -> Any:
        if isinstance(vars(copy).get("inference"), bool):
            vars(copy)["inference"] = inference
        return copy

    return _map_modules(switch, model)


def _tag(adapters: Adapters, path: Path, layer: Any) -> Any:
    if not callable(layer) or isinstance(layer, eqx.nn.Shared):
        return layer
    tagged = object.__new__(_tagged(layer.__class__))
    vars(tagged).update(vars(layer), _layer_tag=Tag.at(path), _lora=adapters.get(path))
    return tagged


@functools.cache
def _tagged(cls: Any) -> Any:
    class Tagged(cls):
        _layer_tag: Tag | None = eqx.field(static=True, default=None, kw_only=True, repr=False)
        _lora: Any = eqx.field(default=None, kw_only=True, repr=False)

        @functools.wraps(cls.__call__, updated=())
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            function = super().__call__
            states: list[eqx.nn.State] = []

            def run() -> Any:  # A state is no output to look at.
                result = function(*args, **kwargs)
                if type(result) is tuple and len(result) == 2 and _split_state(result)[1]:
                    result, *states[:] = result
                if self._lora is None:
                    return result
                x = jnp.atleast_1d(args[0] if args else kwargs["x"])
                return self._lora.added_to(result, x, [-1])

            layer = LayerCall((), cls.__name__, "__call__", run, function, args, kwargs)
            output = call_layer(self._layer_tag, layer)
            return (output, *states) if states else output

    Tagged.__name__ = Tagged.__qualname__ = cls.__name__
    return Tagged
