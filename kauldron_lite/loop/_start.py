"""The snapshot that a launch starts from: a state in hand, the latest checkpoint, or step 0."""

import dataclasses
import logging

from kauldron_lite._errors import UserError
from kauldron_lite._types import Json
from kauldron_lite.checkpoints import resume
from kauldron_lite.data import Cursor, Stream, batch_size_of
from kauldron_lite.loop._executor import copy_of, placed_like
from kauldron_lite.loop._job import Job
from kauldron_lite.loop._record import Record
from kauldron_lite.loop._snapshot import Progress, Snapshot, is_format_1
from kauldron_lite.loop._workdir import Workdir
from kauldron_lite.optim import follow_config
from kauldron_lite.state import NoopTransform, TrainState, progress_of
from kauldron_lite.step import TrainStep, require_same_specs, specs_of

_log = logging.getLogger(__name__)


def find_snapshot(job: Job, given: TrainState | None, record: Record) -> Snapshot:
    """Changes no file but those that a killed save has left, and damaged ones.

    `record` is the workdir's. It holds for a run that has checkpoints there.
    """
    snapshot = (_latest_checkpoint(job) or _first(job)) if given is None else _in_hand(job, given)
    state, progress = snapshot.state, snapshot.progress
    has_past = job.can_rewind and job.checkpointer.latest_step is not None
    progress.record = (record if has_past else progress.record).up_to(progress.step)
    opt_state, progress.hyperparams = follow_config(
        job.trainstep.optimizer, state.params, state.opt_state, progress.hyperparams
    )
    return snapshot._replace(state=state.replace(opt_state=opt_state))


def _first(job: Job) -> Snapshot:
    state, step = job.init_state(), job.trainstep
    if type(step) is not TrainStep or not isinstance(step.init_transform, NoopTransform):
        require_same_specs(job.state_specs, specs_of(state), culprit="init_transform")
        state = copy_of(placed_like(job.state_specs, state))  # It may share a user's arrays.
    return Snapshot(state, Progress.at(int(state.step)))


def _latest_checkpoint(job: Job) -> Snapshot | None:
    if not (restored := resume(job.checkpointer, job.state_specs, job.init_state)):
        return None
    snapshot = _saved(job, *restored)
    then, now = snapshot.progress.num_examples, job.train_ds.num_examples
    if then is not None and now is not None and then != now:
        raise UserError(
            f"train_ds has {now} examples, but had {then} up to step {snapshot.progress.step}, so "
            "the run cannot go on in the same order. Use a new workdir, and take the weights "
            "along with kd.ckpts.PartialKauldronLoader."
        )
    return snapshot


def saved_progress(job: Job, step: int, saved: Json) -> Progress:
    """What a checkpoint of this run has for its `progress`."""
    spec = Workdir(job.workdir).element_spec() if is_format_1(saved) else None
    size = None if spec is None else batch_size_of(spec)
    return Progress.from_json(step, saved, format_1_batch_size=size)


def _saved(job: Job, state: TrainState, saved: Json) -> Snapshot:
    progress = saved_progress(job, int(state.step), saved)
    return Snapshot(state, progress, is_saved=True, is_format_1=is_format_1(saved))


def _in_hand(job: Job, given: TrainState) -> Snapshot:
    if not isinstance(given, TrainState):
        raise UserError(f"train(state=...) takes a TrainState, not a {type(given).__name__}.")
    require_same_specs(job.state_specs, given, culprit="train(state=...)")
    state = copy_of(placed_like(job.state_specs, given))
    step, latest = int(state.step), job.checkpointer.latest_step
    if latest is not None and latest > step:
        raise UserError(
            f"The state is of step {step}, but {job.workdir} has reached step {latest}. "
            "To branch off, use trainer.replace(workdir=...)."
        )
    if (carried := progress_of(given)) and carried.step == step:
        progress = dataclasses.replace(carried, callbacks={})  # They know their own.
        snapshot = Snapshot(state, progress, is_saved=latest == step)
    elif latest == step:
        snapshot = _saved(job, state, job.checkpointer.read_progress())
    else:
        snapshot = Snapshot(state, Progress.at(step))
    snapshot.progress.cursor = _cursor_in_hand(job, snapshot.progress)
    return snapshot


def _cursor_in_hand(job: Job, progress: Progress) -> Cursor:
    """A state may move on to other data, which then starts at the batch that its step numbers."""
    stream, by_step = Stream(job.train_ds, job.batch_spec), Cursor(batches=progress.step)
    is_same_kind = progress.data_kind in (None, stream.kind)
    if not is_same_kind or progress.num_examples != job.train_ds.num_examples:
        return by_step
    try:
        return stream.seek(progress.cursor)
    except UserError:
        _log.warning(
            "This state was trained on batches of %d. train_ds has batches of %d and can only "
            "skip whole ones, so it starts at batch %d, not at the next unseen example.",
            *(progress.cursor.batch_size, stream.batch_size, progress.step),
        )
        return by_step
