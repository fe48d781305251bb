"""The shapes of a trainer's context and state. Nothing is allocated or compiled."""

import functools
import math
from typing import TYPE_CHECKING, Any

import jax

from kauldron_lite import kontext
from kauldron_lite._errors import UserError
from kauldron_lite.inspect._display import new_table
from kauldron_lite.state import Context
from kauldron_lite.step import describe, forward_context
from kauldron_lite.train import Trainer

if TYPE_CHECKING:
    from pandas import DataFrame


def plot_context(trainer: Trainer) -> "DataFrame":
    """A table of the keys that a loss, metric or callback can read, with their shapes.

    Args:
        trainer: The trainer whose step is traced.
    """
    require_trainer("plot_context", trainer)
    context = forward_specs(trainer) if trainer.optimizer is None else trainer.context_specs
    params = jax.tree.map(describe, context.params)
    fields = {name: jax.tree.map(describe, tree) for name, tree in vars(context).items()}
    fields |= {name: "as params" for name in ("grads", "updates") if fields[name] == params}
    rows = [kontext.flatten_with_path(tree, prefix=name).items() for name, tree in fields.items()]
    return new_table(("Key", "Value"), (row for field in rows for row in field))


def plot_sharding(trainer: Trainer) -> "DataFrame":
    """A table of the state's arrays: how each is sharded, and what one device holds of it.

    Args:
        trainer: The trainer whose state is traced.
    """
    require_trainer("plot_sharding", trainer)
    rows = []
    for key, spec in kontext.flatten_with_path(trainer.state_specs).items():
        shard = spec.sharding.shard_shape(spec.shape)
        size = math.prod(shard) * spec.dtype.itemsize
        rows.append((key, describe(spec), layout(spec), shard, size))
    return new_table(("Key", "Value", "Sharding", "Shard Shape", "Bytes per Device"), rows)


def forward_specs(trainer: Trainer) -> Context:
    """Traces the forward pass of training anew. It needs no optimizer and no losses."""
    trace = functools.partial(forward_context, trainer.trainstep)
    return jax.eval_shape(trace, trainer.state_specs, trainer.batch_spec)


def layout(spec: jax.ShapeDtypeStruct) -> str:
    """The mesh axes that each axis of an array is split over."""
    return "replicated" if spec.sharding.is_fully_replicated else str(spec.sharding.spec)


def require_trainer(function: str, trainer: Any) -> None:
    """Refuses anything else, such as the config of one."""
    if not isinstance(trainer, Trainer):
        raise UserError(
            f"{function} takes a Trainer, not a {type(trainer).__name__}. "
            "konfig.resolve(cfg) makes one from a config."
        )
