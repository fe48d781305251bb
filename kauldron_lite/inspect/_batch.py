"""The numbers and pictures in a batch."""

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from kauldron_lite import kontext
from kauldron_lite._errors import UserError
from kauldron_lite.inspect._display import new_figure, new_table
from kauldron_lite.step import describe

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

_NUM_IMAGES = 8


def get_batch_stats(batch: Any) -> "DataFrame":
    """A table of each field of a batch: its type, shape, range, mean and standard deviation.

    The statistics are computed in float64 over the finite values, and `Non-finite` counts the
    others. Text has none.

    Args:
        batch: A batch of a pipeline.
    """
    columns = ("Name", "Dtype", "Shape", "Min", "Max", "Mean", "StdDev", "Non-finite")
    fields = _fields(batch).items()
    return new_table(columns, ((key, x.dtype, x.shape, *_stats(x)) for key, x in fields))


def plot_batch(batch: Any) -> "Figure":
    """A figure of the first eight images of each field, with the contrast stretched to fit.

    Args:
        batch: A batch with at least one field of floats or bytes of shape `[b, h, w, c]`, with 1, 3
            or 4 channels.
    """
    if not (fields := image_fields(batch)):
        found = ", ".join(f"{key} {describe(x)}" for key, x in _fields(batch).items())
        raise UserError(f"Images are floats or uint8 [b, h, w, 1, 3 or 4]. The batch has {found}.")
    figure = new_figure(1.2 * _NUM_IMAGES, 1.5 * len(fields))
    panels = figure.subfigures(len(fields), squeeze=False).flat
    for panel, (key, field) in zip(panels, fields.items(), strict=True):
        images = field[:_NUM_IMAGES].astype(np.float64)
        finite = images[np.isfinite(images)]
        low, high = finite.min(initial=0), finite.max(initial=0) or 1
        panel.suptitle(f"{key}: {low:.3g} is black and {high:.3g} white", parse_math=False)
        for index, image in enumerate(((images - low) / (high - low)).clip(0, 1)):
            axes = panel.add_subplot(1, _NUM_IMAGES, index + 1, xticks=[], yticks=[])
            axes.imshow(image, cmap="gray", vmin=0, vmax=1)
    return figure


def image_fields(batch: Any) -> dict[str, np.ndarray]:
    """The fields that hold images, by key."""
    return {
        key: x
        for key, x in _fields(batch).items()
        if x.size and x.ndim == 4 and x.shape[-1] in (1, 3, 4)
        if x.dtype == np.uint8 or jnp.issubdtype(x.dtype, jnp.floating)
    }


def _fields(batch: Any) -> dict[str, np.ndarray]:
    def is_column(node: Any) -> bool:
        return isinstance(node, list) and all(map(np.isscalar, node))

    fields = kontext.flatten_with_path(batch, prefix="batch", is_leaf=is_column)
    for key, x in fields.items():
        if not (hasattr(type(x), "__array__") or np.isscalar(x) or is_column(x)):
            raise UserError(
                f"`{key}` is a {type(x).__name__}, not an array. "
                "Take a batch with next(iter(trainer.train_ds))."
            )
    return {key: np.asarray(x) for key, x in fields.items()}


def _stats(field: np.ndarray) -> tuple[float, ...]:
    if not any(jnp.issubdtype(field.dtype, kind) for kind in (bool, jnp.integer, jnp.floating)):
        return (np.nan,) * 5
    values = field.astype(np.float64)
    x = values[np.isfinite(values)]
    stats = (x.min(), x.max(), x.mean(), x.std()) if x.size else (np.nan,) * 4
    return *stats, values.size - x.size
