"""Makes a past update again, by a run with the same loop that writes nothing."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from kauldron_lite._errors import UserError
from kauldron_lite._triggers import HaltBounds, Once
from kauldron_lite._types import Batch
from kauldron_lite.callbacks import Callback, Guard, Past, Refusal, StepContext
from kauldron_lite.checkpoints import NoopCheckpointer
from kauldron_lite.loop._clock import Clock
from kauldron_lite.loop._job import Job
from kauldron_lite.loop._record import Record
from kauldron_lite.loop._run import Run
from kauldron_lite.loop._start import snapshot_before
from kauldron_lite.loop._workdir import Workdir
from kauldron_lite.state import TrainState
from kauldron_lite.step import NonFiniteError
from kauldron_lite.writers import WriterBase


class Replay(NamedTuple):
    """One update.

    Attributes:
        state: The state before it.
        start: The step from which it was reached.
        losses: The total loss of each step on the way that has a row, and of this one.
        refusal: Set if it was refused, or is not finite.
    """

    state: TrainState
    batch: Batch
    start: int
    losses: dict[int, float]
    refusal: Refusal | None


def replay(job: Job, record: Record, step: int, logged: Mapping[int, float]) -> Replay:
    """The update that made `step`. It goes on to the next step that is `logged`, if any is."""
    snapshot = snapshot_before(job, step, record)
    start, catcher, writer = snapshot.progress.step, _Catcher(step), _Losses(workdir=None)
    stop = min((x for x in logged if x >= step), default=step)
    refusals = [x for x in record.refusals if not x.is_abandoned and x.step > start]
    quiet = dataclasses.replace(
        job,
        name="replay",
        workdir=None,
        stop_after_steps=stop,
        log_summaries_every=0,
        evaluators={},
        callbacks={"replay": catcher},
        guard=_AsRecorded({x.step: x.reason for x in refusals}),
        program=dataclasses.replace(job.program, guarded=job.program.guarded or bool(refusals)),
        checkpointer=NoopCheckpointer(),
        writer=writer,
    )
    run = Run(quiet, Workdir(None), Clock())
    progress = dataclasses.replace(snapshot.progress, callbacks={})
    run.restore(snapshot._replace(progress=progress, is_fork=False))
    with (
        contextlib.closing(run.source),
        contextlib.closing(run.reporter),
        contextlib.suppress(NonFiniteError),  # Of a last state that nobody will save.
    ):
        run.train(lambda: None)
    if catcher.state is None:
        raise UserError(f"The run ends at step {run.progress.step}, so it has no step {step}.")
    made = (x for x in run.progress.record.refusals if x.step == step and not x.is_abandoned)
    losses = writer.losses | {step: catcher.loss}
    return Replay(catcher.state, catcher.batch, start, losses, next(made, None))


class _Catcher(Callback):
    state: TrainState | None = None

    def __init__(self, step: int) -> None:
        self.when = Once(step)

    def on_step_begin(self, ctx: StepContext) -> None:
        self.state, self.batch = ctx.state, ctx.batch

    def on_step_end(self, ctx: StepContext) -> None:
        assert ctx.metrics is not None
        self.loss = ctx.metrics["train/losses/total"]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class _Losses(WriterBase):
    losses: dict[int, float] = dataclasses.field(default_factory=dict)

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        self.losses[step] = scalars["losses/total"]


class _AsRecorded(Guard):
    """Refuses the updates that the run refused, and any that is not finite."""

    is_active = True

    def __init__(self, reasons: dict[int, str]) -> None:
        self._reasons = reasons

    def next_review(self, step: int) -> int | None:
        return min((x - 1 for x in self._reasons if x - 1 > step), default=None)

    def bounds(self, step: int) -> HaltBounds:
        return HaltBounds(loss_above=-np.inf) if step + 1 in self._reasons else HaltBounds()

    def judge(self, step: int, values: np.ndarray, problem: str | None, past: Past) -> str | None:
        return self._reasons.get(step, problem)
