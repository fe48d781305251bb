"""A Flax NNX instance."""

import collections
import copy
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
from flax import nnx, traverse_util

from kauldron_lite._errors import UserError
from kauldron_lite.external._adapters import NORMALISED, TIED, Adapters, Dense
from kauldron_lite.external._layers import LayerCall, Path, Tag, call_layer
from kauldron_lite.external._style import (
    Call,
    Leaves,
    Result,
    Style,
    Variables,
    as_array,
    is_array,
    is_float,
    names,
)

_NOT_KEPT = (nnx.RngState, nnx.Intermediate, nnx.Perturbation)
_CONTAINERS = (nnx.List, nnx.Dict, nnx.bridge.ToNNX)  # They take any attribute for an element.
_NORMALISERS = (nnx.SpectralNorm, nnx.WeightNorm)
_COLLECTIONS = {nnx.BatchStat: "batch_stats", nnx.Cache: "cache"}
_MODES = ("deterministic", "use_running_average")  # A model may hold a part of itself in one.


class NnxStyle(Style):
    """Each kind of `nnx.Variable` is a collection. Random streams are seeded for each call."""

    def __init__(self, model: nnx.Module) -> None:
        self._model = model
        self._graph, self._state = nnx.split(model, graph=True)
        self._leaves = _leaves_of(self._state)

    def initial(self, call: Call) -> Variables:
        flat = self._leaves.by_key
        for path, variable in nnx.to_flat_state(self._state):
            key = ("params", *map(str, path))
            if key in flat and (spec := nnx.get_partition_spec(variable).get_raw_value()):
                flat[key] = nn.Partitioned(flat[key], tuple(spec))
        return traverse_util.unflatten_dict(flat)

    def run(self, variables: Variables, call: Call, adapters: Adapters) -> Result:
        model = self.rebuilt(variables)
        if call.is_training:
            type(model).train(model)
        tags = {x.tag for _, x in nnx.to_flat_state(self._state) if isinstance(x, nnx.RngKey)}
        rngs = nnx.Rngs(**{name: jax.random.fold_in(x, 1) for name, x in call.rngs.items()})
        keys = {tag: _key_for(tag, index, call) for index, tag in enumerate(sorted(tags))}
        nnx.reseed(model, policy="match_shape", graph=True, **keys)
        for path, layer in _modules(model):
            if not isinstance(layer, _CONTAINERS):
                object.__setattr__(layer, "__class__", _tagged(layer.__class__))
                layer._layer_tag = Tag.at(path)
            if path in adapters:
                layer._lora = nnx.Param(adapters[path])
        before = dict(_attributes(model))

        def make_call(model: nnx.Module) -> Any:
            for _, module in list(_modules(model)):
                if isinstance(module, _CONTAINERS) and "__captures__" in vars(module):
                    delattr(module, "__captures__")  # `nnx.capture` has put it there.
            return call.of(getattr(model, call.method), rngs=rngs)

        output, sown = nnx.capture(make_call, nnx.Intermediate)(model)
        _require_unchanged(model, before)
        state = nnx.state(model, graph=True)
        written = {path: (x,) for path, x in _values(nnx.filter_state(state, nnx.Intermediate))}
        return Result(output, _leaves_of(state).collections, written | dict(_values(sown)))

    def rebuilt(self, variables: Variables) -> nnx.Module:
        model = nnx.merge(self._graph, self._leaves.filled(variables), copy=True)
        for _, module in _modules(model):  # The user's instance has the same plain containers.
            plain = {k: x for k, x in vars(module).items() if isinstance(x, list | dict | set)}
            vars(module).update({name: copy.copy(x) for name, x in plain.items()})
        type(model).eval(model)
        return model

    def dense_layers(self) -> Sequence[Dense]:
        modules, layers = dict(_modules(self._model)), []
        uses = collections.Counter(id(x) for part in modules.values() for x in vars(part).values())
        normalised = [path for path, part in modules.items() if isinstance(part, _NORMALISERS)]
        for path, layer in modules.items():
            # Only Flax's own method is sure to be the product that an adapter can be merged into.
            is_plain = type(layer).__call__ in (nnx.Linear.__call__, nnx.LinearGeneral.__call__)
            if is_plain and not getattr(layer, "batch_axis", None):
                ins, outs = map(jax.tree.leaves, (layer.in_features, layer.out_features))
                obstacle = TIED if uses[id(layer.kernel)] > 1 else None
                if any(path[: len(outer)] == outer for outer in normalised):
                    obstacle = NORMALISED
                stack = layer.kernel.shape[: -len(ins + outs)]
                layers.append(Dense(path, math.prod(ins), math.prod(outs), stack, obstacle))
        return layers


def _leaves_of(state: nnx.State) -> Leaves:
    nodes = {tuple(map(str, path)): node for path, node in nnx.to_flat_state(state)}

    def key_of(jax_path: Any, leaf: Any) -> Path | None:
        path = names(jax_path)
        end = next(n for n in range(len(path), 0, -1) if path[:n] in nodes)
        node, place = nodes[path[:end]], (*path[:end], *path[end + 1 :])  # Less `.value`.
        if not isinstance(node, nnx.Variable):
            return ("constants", *path) if is_array(leaf) else None
        if isinstance(node, _NOT_KEPT) or not (is_array(leaf) or isinstance(leaf, int | float)):
            return None
        if isinstance(node, nnx.Param):
            return "params" if is_float(as_array(leaf)) else "constants", *place
        known = (name for kind, name in _COLLECTIONS.items() if isinstance(node, kind))
        return next(known, type(node).__name__), *place

    return Leaves(state, key_of)


def _values(state: nnx.State) -> Iterator[tuple[Path, Any]]:
    for path, variable in nnx.to_flat_state(state):
        yield tuple(map(str, path)), variable.get_value()


def _key_for(tag: str, index: int, call: Call) -> jax.Array:
    """Apart from the call's own `key` and `rngs`, and from the model's other streams."""
    return jax.random.fold_in(call.rngs.get(tag, call.rngs["default"]), 2 + index)


def _modules(model: nnx.Module) -> Iterator[tuple[Path, Any]]:
    for path, module in nnx.iter_modules(model, graph=True):
        yield tuple(map(str, path)), module


@functools.cache
def _tagged(cls: Any) -> type:
    @functools.wraps(cls.__call__, updated=())
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        function = super(tagged, self).__call__  # type: ignore[arg-type]

        def run() -> Any:
            output = function(*args, **kwargs)
            if "_lora" not in vars(self):
                return output
            x, axes = args[0] if args else kwargs["inputs"], getattr(self, "axis", [-1])
            return self._lora.get_value().added_to(output, x, axes)

        layer = LayerCall((), cls.__name__, "__call__", run, function, args, kwargs)
        return call_layer(vars(self).get("_layer_tag"), layer)

    def sow(self: Any, variable_type: Any, *args: Any, **kwargs: Any) -> bool:
        return cls.sow(self, nnx.Intermediate, *args, **kwargs)  # Or another kind would be lost.

    members = {"__module__": cls.__module__, "sow": sow}
    is_layer = any("__call__" in vars(base) for base in cls.__mro__)
    tagged = type(cls)(cls.__name__, (cls,), members | ({"__call__": call} if is_layer else {}))
    return tagged


def _attributes(model: nnx.Module) -> Iterator[tuple[Path, Any]]:
    """Every attribute of every module, with its value or length if that is plain Python."""
    for path, module in _modules(model):
        for name, value in vars(module).items():
            if name not in _MODES and not name.startswith("__"):
                value = len(value) if isinstance(value, list | dict | set) else value
                is_setting = isinstance(value, int | float | str | None)
                yield (*path, name), repr(value) if is_setting else None


def _require_unchanged(model: nnx.Module, before: dict[Path, Any]) -> None:
    after = dict(_attributes(model))
    if changed := sorted(path for path, _ in before.items() ^ after.items()):
        raise UserError(
            f"{type(model).__name__} changes its own structure in a call: it sets "
            f"`{'.'.join(changed[0])}`. A compiled step would do that once only. Create it in "
            "`__init__`, as an nnx.Variable if it is to change, or `sow` it."
        )
