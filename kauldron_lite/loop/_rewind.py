"""A rewind, as the workdir sees it. A kill leaves it either not begun or sure to be finished.

No checkpoint is changed. The batches to pass over are in the record, and `Run` skips them whenever
it comes to that step, so the result does not depend on the checkpoint that led there.
"""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Callable

from kauldron_lite._errors import UserError, require_count
from kauldron_lite._paths import as_path
from kauldron_lite._run_files import describe_rewind
from kauldron_lite.callbacks import Rewind
from kauldron_lite.checkpoints import discard_after, prepare_abandoned_folder, usable_step
from kauldron_lite.data import Stream
from kauldron_lite.loop._job import Job, require_enough_data
from kauldron_lite.loop._record import Record
from kauldron_lite.loop._start import saved_progress
from kauldron_lite.loop._workdir import Workdir
from kauldron_lite.sharding import barrier, exchange_bytes, is_primary
from kauldron_lite.state import TrainState
from kauldron_lite.writers import copy_logs

_log = logging.getLogger(__name__)
_MOST_REPEATS = 10
LATEST = -1


def settled_record(job: Job, workdir: Workdir) -> Record:
    """The workdir's record, once any rewind that a kill has cut short is finished."""
    record = Record.read(workdir)
    barrier("record read")
    return _finish(job, workdir, record) if record.is_rewinding else record


def agreed_wish(wish: Rewind | None) -> Rewind:
    """That of the first process that has one."""
    wishes = (json.loads(text) for text in exchange_bytes(json.dumps(wish).encode()))
    return Rewind(*next(filter(None, wishes)))


def rewind_workdir(job: Job, workdir: Workdir, record: Record, rewind: Rewind) -> Record:
    """Makes the checkpoint of a resolved rewind the latest, and returns the new record."""
    workdir.remove("train_complete.txt")
    if is_primary():
        folder = prepare_abandoned_folder(job.checkpointer, len(record.rewinds) + 1)
        copy_logs(as_path(workdir.path), folder, sorted({x.collection for x in job.writers}))
    record = record.with_rewind(rewind)
    record.write(workdir)
    record = _finish(job, workdir, record)
    _log.log(logging.WARNING if rewind.by_guard else logging.INFO, "%s", describe_rewind(rewind))
    return record


def rewind_by_hand(job: Job, step: int | None, skip_batches: int) -> None:
    """Rewinds a workdir that no trainer holds."""
    wish = Rewind(LATEST if step is None else step, skip_batches, "It was requested manually.")
    require_count("The step to rewind to", step or 0, least=0)
    require_count("skip_batches", skip_batches, least=0)
    with contextlib.ExitStack() as stack:
        stack.callback((workdir := Workdir(job.workdir)).unlock)
        workdir.lock(create=False)
        workdir.require_no_remote_trainer()
        record, status = settled_record(job, workdir), workdir.status() or {}
        ends = [status.get("step"), job.checkpointer.latest_step, job.writer.last_step()]
        reached = max(step or 0 for step in ends)
        rewind = resolve_wish(job, record, wish._replace(from_step=reached), job.init_state)
        record = rewind_workdir(job, workdir, record, rewind)
        for writer in job.writers:
            stack.callback(writer.close)
            writer.rewind(rewind.step)
        facts = {"num_train_steps": job.num_train_steps, "tags": list(job.tags)}
        workdir.write_status("interrupted", step=rewind.step, **facts)


def resolve_wish(
    job: Job, record: Record, wish: Rewind, get_state: Callable[[], TrainState]
) -> Rewind:
    """Finds the checkpoint, or refuses the wish. `get_state` has any frozen weights it has lost."""
    if not job.can_rewind:
        raise UserError("A rewind needs a workdir and a kd.ckpts.Checkpointer.")
    checkpoint = usable_step(job.checkpointer, wish.step, get_state, or_earlier=wish.by_guard)
    if wish.by_guard:
        return wish._replace(checkpoint=checkpoint)
    saved = job.checkpointer.read_progress(checkpoint)
    progress = saved_progress(Workdir(job.workdir), checkpoint, saved)
    first = Stream(job.train_ds, job.batch_spec).seek(progress.cursor).batches
    try:
        lead = first + wish.skip_batches - checkpoint
        require_enough_data(job.train_ds, job.num_train_steps or checkpoint + 1, lead=lead)
    except UserError as error:
        if wish.skip_batches:
            raise UserError(f"Cannot skip {wish.skip_batches} batches: then {error}") from None
    rewind = wish._replace(step=checkpoint, checkpoint=checkpoint, first_batch=first)
    if (
        rewind.from_step > checkpoint
        and record.rewinds[-_MOST_REPEATS:] == (rewind,) * _MOST_REPEATS
    ):
        raise UserError(
            f"The run has been rewound from step {rewind.from_step} to step {checkpoint} "
            f"{_MOST_REPEATS} times in a row, and repeats itself. Callbacks get their old state "
            "back, so read ctx.rewinds to tell what has been tried."
        )
    return rewind


def _finish(job: Job, workdir: Workdir, record: Record) -> Record:
    """Each part may be done again."""
    step = record.rewinds[-1].checkpoint
    discard_after(job.checkpointer, step, len(record.rewinds))
    workdir.record_start(step)
    record = dataclasses.replace(record, is_rewinding=False)
    record.write(workdir)
    return record
