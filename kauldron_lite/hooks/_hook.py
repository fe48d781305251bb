"""A hook: which layers, when, and what to do."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from kauldron_lite._errors import UserError, require_count, suggest
from kauldron_lite._triggers import EveryNSteps
from kauldron_lite.hooks._actions import HookContext, Inspect, RecordActivations, TrackGradients
from kauldron_lite.hooks._conditions import Condition

_DIRECTIONS = ("forward", "backward", "both")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hook:
    r"""Passes the outputs or gradients of chosen layers to functions, when a condition holds.

    Attributes:
        layers: A regular expression that must match a layer's whole dotted path.
        direction: "forward" gives the layers' outputs, and "backward" the total loss's gradients
            with respect to them. "both" gives the outputs first.
        when: A trigger or a condition, or a list of them that must all hold.
        actions: Functions of a `kd.hooks.HookContext` and a NumPy array.
        max_executions: In how many steps it may fire, also across a resume. None sets no limit.
        enabled: Whether it starts enabled.

    Examples:
        >>> from kauldron_lite import kd
        >>> when = kd.hooks.GradNorm(above=10)
        >>> hook = Hook(layers=r"encoder\..*", when=when, actions=[kd.hooks.Inspect()])
        >>> callbacks = {"hooks": kd.hooks.HookManager({"spike": hook})}
    """

    layers: str = ".*"
    direction: Literal["forward", "backward", "both"] = "forward"
    when: Condition | Sequence[Condition] = EveryNSteps(1)
    actions: Sequence[Callable[[HookContext, np.ndarray], Any]] = (Inspect(),)
    max_executions: int | None = None
    enabled: bool = True

    def __post_init__(self) -> None:
        try:
            re.compile(self.layers)
        except (re.error, TypeError) as error:
            raise UserError(
                f"Hook.layers {self.layers!r} is not a valid regular expression: {error}. "
                "To match anything, write '.*'."
            ) from None
        if self.direction not in _DIRECTIONS:
            hint = suggest(self.direction, _DIRECTIONS)
            raise UserError(f"A hook has no direction {self.direction!r}. {hint}")
        if not self._conditions or not all(isinstance(c, Condition) for c in self._conditions):
            raise UserError(f"Hook.when must be a trigger or condition, not {self.when!r}.")
        actions = self.actions if isinstance(self.actions, Sequence) else ()
        if not actions or not all(callable(a) and not isinstance(a, type) for a in actions):
            raise UserError(
                f"Hook.actions must be like [kd.hooks.Inspect()], not {self.actions!r}."
            )
        idle = {"forward": TrackGradients(), "backward": RecordActivations()}.get(self.direction)
        if idle in actions:
            raise UserError(f"{idle} has nothing to do in a {self.direction} hook.")
        if self.max_executions is not None:
            require_count("Hook.max_executions", self.max_executions)

    @property
    def _conditions(self) -> list[Any]:
        return list(self.when) if isinstance(self.when, list | tuple) else [self.when]
