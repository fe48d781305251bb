"""What stands out in one update: the examples by their loss, the layers by their gradient."""

import collections
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kauldron_lite import kontext
from kauldron_lite._errors import UserError
from kauldron_lite._tables import format_table
from kauldron_lite.data import batch_size_of
from kauldron_lite.losses import compute_losses
from kauldron_lite.state import Context
from kauldron_lite.train import Trainer, replay_update

_SHOWN_VALUES = 4


def report_update(trainer: Trainer, step: int, top: int) -> str:
    """Replays the update that made `step`, and lists its `top` examples and layers."""
    context, start, refusal, verdict, _ = replay_update(trainer, step)
    head = f"Step {step}, replayed from step {start}: loss {float(context.loss_total):.6g}."
    lines = [f"{head} {verdict}", *([f"It was not applied. {refusal}"] if refusal else [])]
    return "\n\n".join(["\n".join(lines), _examples(trainer, context, top), _layers(context, top)])


def _examples(trainer: Trainer, context: Context, top: int) -> str:
    try:
        losses = _example_losses(trainer.trainstep.aux.losses, context)
    except (UserError, TypeError, ValueError, IndexError) as error:
        return f"The losses cannot be computed for single examples. {error}"
    fields = kontext.flatten_with_path(jax.device_get(context.batch))
    fields = {key: x for key, x in fields.items() if x.shape[:1] == losses.shape}
    # One NaN can spread over the whole batch, so an example that brought one comes first.
    is_clean = np.ones(len(losses), bool)
    for x in fields.values():
        is_clean &= np.isfinite(x.astype(float)).reshape(len(x), -1).all(1)
    order = np.lexsort((_descending(losses), is_clean))[:top]
    rows = [(str(i), f"{losses[i]:.4g}", *(_brief(x[i]) for x in fields.values())) for i in order]
    return format_table(("Row of the batch", "Loss", *fields), rows, right=[0, 1])


def _example_losses(losses: Any, context: Context) -> np.ndarray:
    """The total loss of each example, as a batch of its own with the predictions that it had."""
    size = batch_size_of(context.batch)

    def loss_of(context: Context, row: jax.Array) -> jax.Array:
        parts = jax.tree.map(
            lambda x: x[row][None] if jnp.shape(x)[:1] == (size,) else x,
            {key: getattr(context, key) for key in ("batch", "preds", "interms")},
        )
        return compute_losses(losses, context.replace(**parts))[0]

    def each(context: Context) -> jax.Array:
        return jax.lax.map(lambda row: loss_of(context, row), jnp.arange(size))

    return np.asarray(jax.jit(each)(context))


def _layers(context: Context, top: int) -> str:
    if context.grads is None:
        return "This step does not show its gradients."
    norms = dict(_norms(context.grads))
    weights = dict(_norms(context.params))
    names = [[*norms][i] for i in np.argsort(_descending(np.array([*norms.values()])))[:top]]
    rows = [(x, f"{norms[x]:.4g}", f"{weights[x]:.4g}" if x in weights else "") for x in names]
    return format_table(("Layer", "Gradient norm", "Weight norm"), rows, right=[1, 2])


def _norms(tree: Any) -> Iterator[tuple[str, float]]:
    squares: dict[str, float] = collections.defaultdict(float)
    for key, x in kontext.flatten_with_path(tree).items():
        squares[key.rpartition(".")[0] or key] += np.square(np.asarray(x, float)).sum()
    return ((layer, total**0.5) for layer, total in squares.items())


def _descending(values: np.ndarray) -> np.ndarray:
    """Sort keys that put what is not finite first, and then the largest."""
    return np.where(np.isfinite(values), -values, -np.inf)


def _brief(value: np.ndarray) -> str:
    if value.size <= _SHOWN_VALUES:
        return " ".join(
            f"{x:.4g}" if isinstance(x, float) else str(x) for x in value.ravel().tolist()
        )
    return f"{float(value.min()):.4g} to {float(value.max()):.4g}"
