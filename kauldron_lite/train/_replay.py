"""A look at a past update, and whether it can be trusted to be the one that was made."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

from kauldron_lite import konfig
from kauldron_lite._errors import UserError, require_count
from kauldron_lite.loop import DESCRIPTION_MARK, Job, Record, Workdir, replay
from kauldron_lite.state import Context
from kauldron_lite.step import recompute_context
from kauldron_lite.train._check import job_of_the_past
from kauldron_lite.train._experiment import Experiment
from kauldron_lite.writers import read_rows

# The fields that decide an update. Others reach it only through these.
_DECISIVE = (
    "seed",
    "train_ds",
    "model",
    "rng_streams",
    "train_losses",
    "optimizer",
    "init_transform",
    "trainstep",
    "precision",
    "num_microbatches",
)
_ROUNDING = 1e-4


class Replayed(NamedTuple):
    """An update that was made again.

    Attributes:
        start: The step from which it was reached.
        refusal: Why it was not applied, if it was not.
        verdict: A sentence on how the losses compare with the logged ones.
    """

    context: Context
    start: int
    refusal: str | None
    verdict: str
    is_different: bool


def replay_update(trainer: Experiment, step: int, record: Record | None = None) -> Replayed:
    """The update that made `step`. `record` stands in for that of a run with no workdir."""
    require_count("The step to replay", step)
    logged: dict[int, float] = {}
    if (workdir := Workdir(trainer.workdir)).path is not None:
        _require_same_run(trainer, workdir)
    job = job_of_the_past(trainer)
    if workdir.path is not None:
        rows = read_rows(workdir.path / job.writer.collection)
        logged = {x["step"]: x["losses/total"] for x in rows if "losses/total" in x}
        record = Record.read(workdir)
        _require_reached(job, workdir, step, max(logged, default=0))
    made = replay(job, record or Record(), int(step), logged)
    keys = [field.name for field in dataclasses.fields(Context)]
    values, _ = recompute_context(job.trainstep, made.state, made.batch, keys, summaries=False)
    refusal = made.refusal.reason if made.refusal else None
    return Replayed(Context(**values), made.start, refusal, *_compare(step, made.losses, logged))


def _require_same_run(trainer: Experiment, workdir: Workdir) -> None:
    if (then := workdir.config()) is None:
        raise UserError(f"{workdir.path} holds no run to replay: it has no config.json.")
    now = trainer._config_json()
    if (DESCRIPTION_MARK in then) != (DESCRIPTION_MARK in now):
        return  # A config and a trainer that was built in Python. Only the losses can tell.
    lines = [
        f"\n  {key}: {old} -> {new}"
        for key, old, new in konfig.differences(then, now)
        if key.replace("[", ".").partition(".")[0] in _DECISIVE
    ]
    if lines:
        raise UserError(f"This config would not repeat the run in {workdir.path}:{''.join(lines)}")


def _require_reached(job: Job, workdir: Workdir, step: int, last_row: int) -> None:
    """The update after the last may be the one that failed."""
    status = workdir.status() or {}
    reached = max(last_row, status.get("step", 0), job.checkpointer.latest_step or 0)
    is_lagging = status.get("state") == "running"  # Or killed: it has gone past its last row.
    if step > reached + (job.log_metrics_every if is_lagging else 1):
        raise UserError(f"The run in {workdir.path} has only reached step {reached}, not {step}.")


def _compare(step: int, ours: Mapping[int, float], logged: Mapping[int, float]) -> tuple[str, bool]:
    if not (shared := sorted(ours.keys() & logged.keys())):
        return "No loss was logged on the way, so the replay cannot be checked.", False
    unequal = [x for x in shared if repr(ours[x]) != repr(logged[x])]
    if apart := [x for x in unequal if not math.isclose(ours[x], logged[x], rel_tol=_ROUNDING)]:
        return (
            f"The replay differs from the run: at step {apart[0]} its loss is "
            f"{ours[apart[0]]:.7g}, and {logged[apart[0]]:.7g} was logged. The code, the data, the "
            "devices or an earlier launch's config may differ, or a callback may have changed "
            "the run."
        ), True
    words = f"The loss matches the logged one{' within rounding' * bool(unequal)}"
    if (last := shared[-1]) < step:
        return f"{words} at step {last}. No later loss was logged to check against.", False
    return f"{words}{f' at step {last}, the next that was logged' * (last > step)}.", False
