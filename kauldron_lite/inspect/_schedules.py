"""Schedules over the steps of a run."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from kauldron_lite import kontext
from kauldron_lite._errors import UserError, located, require_count
from kauldron_lite.inspect._display import new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_schedules(schedules: Any, num_steps: int) -> "Figure":
    """A figure with a panel for each schedule, evaluated at up to 1,000 evenly spaced steps.

    Args:
        schedules: One schedule, or a dict of schedules and numbers that may nest.
        num_steps: The last step to show.
    """
    steps, curves = sample(schedules, num_steps, num_points=1000)
    figure = new_figure(7, 0.5 + 1.8 * len(curves))
    panels = figure.subplots(len(curves), sharex=True, squeeze=False)[:, 0]
    for axes, (name, values) in zip(panels, curves.items(), strict=True):
        axes.plot(steps, values)
        axes.set_title(name, loc="left", parse_math=False)
        axes.grid(alpha=0.3)
    panels[-1].set_xlabel("step")
    return figure


def sample(schedules: Any, num_steps: int, num_points: int) -> tuple[Any, dict[str, np.ndarray]]:
    """Evenly spaced steps, and each schedule's values at them, by name."""
    require_count("num_steps", num_steps)
    if num_steps >= 2**31:
        raise UserError(f"num_steps is {num_steps:,}, but steps are counted in 32 bits.")
    if not (named := kontext.flatten_with_path(schedules)):
        raise UserError("There are no schedules to plot.")
    steps = np.unique(np.linspace(0, num_steps, num_points).round().astype(np.int32))
    named = {name or "schedule": schedule for name, schedule in named.items()}
    return steps, {name: _values(name, schedule, steps) for name, schedule in named.items()}


def _values(name: str, schedule: Any, steps: np.ndarray) -> np.ndarray:
    with located(f"schedules.{name}"):
        values = np.asarray(jax.vmap(schedule)(steps) if callable(schedule) else [schedule])
        if values.ndim != 1 or not jnp.issubdtype(values.dtype, jnp.number):
            raise UserError(
                f"A schedule is a number or a function from the step to one, not {schedule!r:.60}. "
                "Those of a config must be resolved first."
            )
    return np.broadcast_to(values.astype(np.float64), steps.shape)
