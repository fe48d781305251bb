"""A callback that keeps a run's numbers in memory."""

import dataclasses
import logging
import math
from typing import Any

from kauldron_lite._errors import UserError, suggest
from kauldron_lite._triggers import EveryNSteps, Trigger
from kauldron_lite.callbacks._callback import Callback
from kauldron_lite.callbacks._context import StepContext

_log = logging.getLogger(__name__)
_Row = dict[str, Any]


@dataclasses.dataclass(eq=False)
class History(Callback):
    """Keeps a run's losses and metrics in memory, also across a resume.

    `history["eval/losses/total"]` lists the values of one name. Each row is a dict of `step` and
    such names.

    Attributes:
        when: The steps to keep. Fewer steps let the loop run faster.
        steps: The train rows.
        epochs: One row an epoch, with its `epoch` and any evaluation at its end. The total loss is
            the mean over all its finite steps, and the other values are means over the kept steps.
        evals: One row for each step at which evaluators ran.
    """

    when: Trigger = EveryNSteps(1)
    steps: list[_Row] = dataclasses.field(default_factory=list, init=False, repr=False)
    epochs: list[_Row] = dataclasses.field(default_factory=list, init=False, repr=False)
    evals: list[_Row] = dataclasses.field(default_factory=list, init=False, repr=False)

    def __getitem__(self, name: str) -> list[float]:
        """Every value of `name`, from the steps or the evaluations."""
        rows = self.steps if name.startswith("train/") else self.evals
        if values := [row[name] for row in rows if name in row]:
            return values
        names = {key for row in self.steps + self.evals for key in row} - {"step"}
        raise UserError(f"The history has no {name!r}. {suggest(name, names)}")

    def on_train_begin(self, ctx: StepContext) -> None:
        self._keep(
            {
                name: [row for row in rows if ctx.step and row["step"] <= ctx.step]
                for name, rows in self.state_dict().items()
            }
        )

    def on_step_end(self, ctx: StepContext) -> None:
        self.steps.append({"step": ctx.step, **(ctx.metrics or {})})

    def on_eval_end(self, ctx: StepContext) -> None:
        self.evals.append({"step": ctx.step, **(ctx.metrics or {})})

    def on_epoch_end(self, ctx: StepContext) -> None:
        assert ctx.epoch is not None and ctx.batch_number is not None
        # If the batch size has changed on the way, the batch's number does not tell the start.
        ends = {-1: 0} | {row["epoch"]: row["step"] for row in self.epochs[-1:]}
        start = ends.get(ctx.epoch - 1, ctx.step - ctx.batch_number - 1)
        columns: dict[str, list[float]] = {}
        for row in self.steps[start - ctx.step :]:
            for name, value in row.items():
                if row["step"] > start and math.isfinite(value):
                    columns.setdefault(name, []).append(value)
        means = {name: math.fsum(values) / len(values) for name, values in columns.items()}
        self.epochs.append({**means, **(ctx.metrics or {}), "step": ctx.step, "epoch": ctx.epoch})

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "epochs": self.epochs, "evals": self.evals}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A resume of the run that it holds drops only rows that will be made again.
        is_own = all(
            repr(rows[: len(state[name])]) == repr(state[name][: len(rows)])
            for name, rows in self.state_dict().items()
        )
        self._keep(state, quietly=is_own)

    def _keep(self, kept: dict[str, list[_Row]], *, quietly: bool = False) -> None:
        if not quietly and any(rows and rows != kept[k] for k, rows in self.state_dict().items()):
            _log.warning(
                "This History held another run's rows, up to step %d, and drops them. Copies of a "
                "trainer share their callbacks: to keep both, give each a History of its own.",
                max(rows[-1]["step"] for rows in self.state_dict().values() if rows),
            )
        self.steps, self.epochs, self.evals = (list(kept[k]) for k in ("steps", "epochs", "evals"))
