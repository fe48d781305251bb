"""The layers of a model, found by tracing it. Nothing is allocated or compiled."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax

from kauldron_lite import kontext
from kauldron_lite._errors import UserError
from kauldron_lite.data import Pipeline
from kauldron_lite.external import LayerCall
from kauldron_lite.inspect._display import new_table
from kauldron_lite.inspect._specs import forward_specs, layout, require_trainer
from kauldron_lite.sharding import FIRST_DIM, ShardingStrategy, ShardingTree
from kauldron_lite.state import RngStream, RngStreams
from kauldron_lite.step import describe, kind_of, watch_layers
from kauldron_lite.train import Trainer

if TYPE_CHECKING:
    from pandas import DataFrame

_COLUMNS = ("Path", "Module", "Inputs", "Outputs", "Parameter Shapes", "Own Params", "Total Params")


@dataclasses.dataclass
class _Layer:
    module: str
    method: str = ""
    inputs: str = ""
    outputs: str = ""
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    total: int = 0


def get_colab_model_overview(
    trainer: Trainer | None = None,
    *,
    model: nn.Module | None = None,
    train_ds: Pipeline | None = None,
    ds_sharding: ShardingTree = None,
    model_config: Any = None,
    rngs: Mapping[str, Any] | None = None,
) -> "DataFrame":
    """A table of the model's layers: their inputs, outputs, parameters and sharding.

    The model is only traced, so no weights are allocated.

    Args:
        trainer: The trainer to show. Give it alone, or else `model` and `train_ds`.
        model: Kauldron's way to give the model. The table then has no `Sharding` column.
        train_ds: The data for `model`.
        ds_sharding: How a batch of `train_ds` is sharded.
        model_config: Accepted as in Kauldron. It has no effect.
        rngs: The random streams that `model` needs. Only the names matter.
    """
    if trainer is None and model is not None and train_ds is not None:
        streams = RngStreams([RngStream(name) for name in rngs or ()])
        sharding = ShardingStrategy(batch=FIRST_DIM if ds_sharding is None else ds_sharding)
        fields: Any = {"optimizer": None, "rng_streams": streams, "sharding": sharding}
        layers = _layers(Trainer(model=model, train_ds=train_ds, **fields))
        return new_table(_COLUMNS, (_row(*item) for item in layers.items()))
    parts = (model, train_ds, ds_sharding, model_config, rngs)
    if trainer is None or any(part is not None for part in parts):
        raise UserError("get_colab_model_overview takes a trainer alone, or model= and train_ds=.")
    require_trainer("get_colab_model_overview", trainer)
    rows = [
        (*_row(path, layer), "\n".join(map(layout, layer.params.values())))
        for path, layer in _layers(trainer).items()
    ]
    return new_table((*_COLUMNS, "Sharding"), rows)


def _row(path: tuple[str, ...], layer: _Layer) -> tuple[Any, ...]:
    module = layer.module + ("" if layer.method in ("", "__call__") else f".{layer.method}")
    own = sum(spec.size for spec in layer.params.values())
    shapes = "\n".join(f"{name}: {describe(spec)}" for name, spec in layer.params.items())
    return ".".join(path), module, layer.inputs, layer.outputs, shapes, own, layer.total


def _layers(trainer: Trainer) -> dict[tuple[str, ...], _Layer]:
    """The layers by path, in the order of their first calls. Each parameter is in exactly one."""
    layers: dict[tuple[str, ...], _Layer] = {(): _Layer(kind_of(trainer.model))}

    def record(call: LayerCall) -> Any:
        layer = layers.setdefault(call.path, _Layer(call.kind))
        if layer.method == "__call__" or (layer.method and call.method != "__call__"):
            return call.run()  # The first `__call__` counts, or else the first call.
        named = inspect.signature(call.function).bind_partial(*call.args).arguments | call.kwargs
        layer.method = call.method
        layer.inputs = "\n".join(filter(None, map(_arrays, named.values(), named)))
        output = call.run()
        if layer.method == call.method:
            layer.outputs = _arrays(output)
        return output

    params = trainer.state_specs.params
    with watch_layers(record, key=object()):
        forward_specs(trainer)
    for keys, spec in jax.tree.leaves_with_path(params):
        path = kontext.Path.from_jax_path(keys).parts
        owners = [path[:depth] for depth in range(len(path)) if path[:depth] in layers]
        layers[owners[-1]].params[str(kontext.Path(*path[len(owners[-1]) :]))] = spec
        for owner in owners:
            layers[owner].total += spec.size
    return layers


def _arrays(tree: Any, name: str = "") -> str:
    """A line for each array of `tree`."""
    leaves = kontext.flatten_with_path(tree, prefix=name).items()
    lines = (f"{key}: {describe(x)}" for key, x in leaves if isinstance(x, jax.Array))
    return "\n".join(line.removeprefix(": ") for line in lines)
