"""The snapshot that a launch starts from: a state in hand, the latest checkpoint, or step 0."""

import dataclasses
import logging

from kauldron_lite._errors import UserError
from kauldron_lite._types import Json
from kauldron_lite.checkpoints import DamagedCheckpointError, Forked, MissingCheckpointError, resume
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
    has_past = job.can_rewind and job.checkpointer.latest_step is not None
    return _completed(job, snapshot, record if has_past else snapshot.progress.record)


def snapshot_before(job: Job, step: int, record: Record) -> Snapshot:
    """From the last valid checkpoint before `step`, or else the start. It changes no file."""
    steps = job.checkpointer.all_steps
    void_after = record.rewinds[-1].checkpoint if record.is_rewinding else step
    for earlier in reversed([x for x in steps if x < step and x <= void_after]):
        try:
            saved = job.checkpointer.read_progress(earlier)
            state = job.checkpointer.restore(job.state_specs, step=earlier, donate=False)
            return _completed(job, _require_same_data(job, _saved(job, state, saved)), record)
        except (MissingCheckpointError, DamagedCheckpointError) as error:
            _log.warning("%s Going further back.", error)
    if (first := _first(job)).progress.step >= step:
        raise UserError(
            f"The run began at step {first.progress.step}, and has no usable checkpoint before "
            f"step {step}. Its checkpoints are: {', '.join(map(str, steps)) or 'none'}."
        )
    return _completed(job, first, record)


def _completed(job: Job, snapshot: Snapshot, record: Record) -> Snapshot:
    state, progress = snapshot.state, snapshot.progress
    progress.record = record.up_to(progress.step)
    opt_state, progress.hyperparams = follow_config(
        job.trainstep.optimizer, state.params, state.opt_state, progress.hyperparams
    )
    return snapshot._replace(state=state.replace(opt_state=opt_state))


def _first(job: Job) -> Snapshot:
    state, step = job.init_state(), job.trainstep
    origin = progress_of(state)
    if type(step) is not TrainStep or not isinstance(step.init_transform, NoopTransform):
        require_same_specs(job.state_specs, specs_of(state), culprit="init_transform")
        state = copy_of(placed_like(job.state_specs, state))  # It may share a user's arrays.
    if isinstance(origin, Forked):
        return Snapshot(state, _forked(job, int(state.step), origin), is_initial=True, is_fork=True)
    return Snapshot(state, Progress.at(int(state.step)), is_initial=True)


def _forked(job: Job, step: int, origin: Forked) -> Progress:
    """On the same data, it also passes over the batches that the other run will pass over."""
    other = Workdir(origin.workdir)
    progress = saved_progress(other, step, origin.progress)
    if not _is_same_data(job, progress):
        _log.warning("train_ds is not the forked run's, so it starts at its batch %d.", step)
    else:
        progress.record = Record.read(other).forked_at(step)
        if progress.num_examples is None:
            _log.info(
                "train_ds has no length. It is taken to be the forked run's, at its position."
            )
    progress.cursor, progress.saved_steps = _cursor_in_hand(job, progress), ()
    return progress


def _latest_checkpoint(job: Job) -> Snapshot | None:
    if not (restored := resume(job.checkpointer, job.state_specs, job.init_state)):
        return None
    return _require_same_data(job, _saved(job, *restored))


def _require_same_data(job: Job, snapshot: Snapshot) -> Snapshot:
    then, now = snapshot.progress.num_examples, job.train_ds.num_examples
    if then is not None and now is not None and then != now:
        raise UserError(
            f"train_ds has {now} examples, but had {then} up to step {snapshot.progress.step}, so "
            "the run cannot resume in the same order. Use a new workdir, and load the "
            "weights with kd.ckpts.PartialKauldronLoader."
        )
    return snapshot


def saved_progress(workdir: Workdir, step: int, saved: Json) -> Progress:
    """What a checkpoint in `workdir` has for its `progress`."""
    spec = workdir.element_spec() if is_format_1(saved) else None
    size = None if spec is None else batch_size_of(spec)
    return Progress.from_json(step, saved, format_1_batch_size=size)


def _saved(job: Job, state: TrainState, saved: Json) -> Snapshot:
    progress = saved_progress(Workdir(job.workdir), int(state.step), saved)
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
    if isinstance(carried := progress_of(given), Forked):
        return Snapshot(state, _forked(job, step, carried), is_saved=latest == step, is_fork=True)
    if carried and carried.step == step:
        progress = dataclasses.replace(carried, callbacks={})  # They know their own.
        snapshot = Snapshot(state, progress, is_saved=latest == step)
    elif latest == step:
        snapshot = _saved(job, state, job.checkpointer.read_progress())
    else:
        snapshot = Snapshot(state, Progress.at(step))
    snapshot.progress.cursor = _cursor_in_hand(job, snapshot.progress)
    return snapshot


def _is_same_data(job: Job, progress: Progress) -> bool:
    """As far as its kind and its length tell."""
    is_same_kind = progress.data_kind in (None, Stream(job.train_ds, job.batch_spec).kind)
    return is_same_kind and progress.num_examples == job.train_ds.num_examples


def _cursor_in_hand(job: Job, progress: Progress) -> Cursor:
    """A state may move on to other data, which then starts at the batch that its step numbers."""
    stream, by_step = Stream(job.train_ds, job.batch_spec), Cursor(batches=progress.step)
    if not _is_same_data(job, progress):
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
