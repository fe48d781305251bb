"""Callbacks that decide whether training goes on."""

import dataclasses
import logging
from typing import Any

from kauldron_lite._errors import require_count, require_positive
from kauldron_lite._triggers import EveryNSeconds
from kauldron_lite.callbacks._callback import Callback, RunInfo
from kauldron_lite.callbacks._context import Request, StepContext
from kauldron_lite.step import NonFiniteError

_log = logging.getLogger(__name__)


@dataclasses.dataclass(kw_only=True, eq=False)
class NanGuard(Callback):
    """Skips an update whose loss or gradient is NaN or infinite, and names the layer.

    Without a guard, such an update is an error.

    Attributes:
        max_skips: How many updates of the whole run may be skipped. One more is an error.
        skipped: For each skipped step, what went wrong in it.
    """

    max_skips: int = 10
    skipped: dict[int, str] = dataclasses.field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        require_count("NanGuard.max_skips", self.max_skips, least=0)

    def on_train_begin(self, ctx: StepContext) -> None:
        self.skipped = {step: why for step, why in self.skipped.items() if step <= ctx.step}

    def _on_non_finite(self, step: int, problem: str) -> None:
        if len(self.skipped) >= self.max_skips:
            limit = f"NanGuard has already skipped {len(self.skipped)} updates, which is its limit."
            raise NonFiniteError(f"{problem} {limit}", step)
        self.skipped[step] = problem
        _log.warning("%s Skipping it (%d of %d).", problem, len(self.skipped), self.max_skips)

    def state_dict(self) -> dict[str, Any]:
        return {"skipped": self.skipped}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skipped = dict(state["skipped"])


@dataclasses.dataclass(eq=False)
class TimeLimit(Callback):
    """Saves and returns from `train()` after a time. The next `train()` resumes.

    The run stays unfinished, as after SIGTERM.

    Attributes:
        seconds: The time from each call of `train()`. Leave room for three more steps, an
            evaluation that is due, and the save.

    Examples:
        >>> callbacks = {"limit": TimeLimit(seconds=4 * 3600 - 300)}  # In a job of four hours
    """

    seconds: float

    def __post_init__(self) -> None:
        require_positive("TimeLimit.seconds", self.seconds)

    def _prepare(self, info: RunInfo) -> None:
        self.when = EveryNSeconds(self.seconds)

    def on_step_end(self, ctx: StepContext) -> None:
        reason = f"its limit of {self.seconds:g} seconds"
        ctx._controls("request_stop").request(Request.PAUSE, reason)
