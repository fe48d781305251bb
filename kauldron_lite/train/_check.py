"""Everything that can be found wrong with a trainer by shapes alone, before step 1."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import jax

from kauldron_lite import kontext
from kauldron_lite._errors import UserError, located
from kauldron_lite._tables import format_table
from kauldron_lite._timeline import Timeline
from kauldron_lite.callbacks import guard_of, prepare_callback
from kauldron_lite.checkpoints import require_ranking_metric
from kauldron_lite.data import Stream, chain_of, require_a_batch
from kauldron_lite.evals import check_evaluators, inline
from kauldron_lite.loop import Job, Patience, last_step_of, require_enough_data
from kauldron_lite.optim import has_eval_weights, with_eval_weights
from kauldron_lite.step import (
    ChunkProgram,
    describe,
    equations,
    require_backward,
    require_losses,
    row_specs,
    warn_of_lost_updates,
    with_earlier_traces,
)
from kauldron_lite.train._classes import check_evaluated_classes, check_resumed_classes
from kauldron_lite.train._experiment import Experiment
from kauldron_lite.writers import require_writable

_PASSED_ON = (
    "trainstep",
    "state_specs",
    "batch_spec",
    "init_state",
    "train_ds",
    "sharding",
    "num_train_steps",
    "stop_after_steps",
    "log_metrics_every",
    "log_summaries_every",
    "steps_per_dispatch",
    "workdir",
    "checkpointer",
    "writer",
)


def checked_job(trainer: Experiment, *, has_state: bool = False) -> Job:
    """Traces the train step and every evaluator, and lets each callback see the result."""
    if trainer.optimizer is None:
        raise UserError("Training needs an optimizer, such as optax.adam(1e-3).")
    require_losses(step := trainer.trainstep)
    _check_length(trainer, has_state=has_state)
    _check_batch(trainer)
    check_resumed_classes(trainer, has_state=has_state)
    check_evaluated_classes(trainer, trainer.evals)
    state, batch = trainer.state_specs, trainer.batch_spec
    with _explaining_text_fields(trainer):
        step = with_earlier_traces(step, state, batch)
        errors, deterministic = trainer.checkify_error_categories, trainer.setup.deterministic
        transforms = chain_of(trainer.train_ds).traced(trainer._source_spec)
        program = ChunkProgram.plan(
            step, state, batch, errors=errors, deterministic=deterministic, transforms=transforms
        )
    require_backward(step, state, batch)
    warn_of_lost_updates(step, state)
    if has_eval_weights(state.opt_state):
        jax.eval_shape(with_eval_weights, state)
    summaries = trainer.context_specs.summary_states if trainer.train_summaries else {}
    require_writable(
        row_specs(step, state, batch).replace(summary_states=summaries), trainer.writer
    )
    if hasattr(trainer.exporter, "check_trainer"):
        with located("exporter"):
            trainer.exporter.check_trainer(trainer)
    tags, evaluators = check_evaluators(trainer.evals, state), inline(trainer.evals)
    names = [f"train/{tag}" for tag in step.aux.tags()]
    names += [f"{name}/{tag}" for name in evaluators for tag in tags[name]]
    if not any(name.endswith(("/", "/metrics")) for name in names):  # Else only running tells.
        require_ranking_metric(trainer.checkpointer, names)
    guard = guard_of(trainer.callbacks)
    job = Job(
        **{name: getattr(trainer, name) for name in _PASSED_ON},
        program=dataclasses.replace(program, guarded=guard.is_active),
        guard=guard,
        source_spec=trainer._source_spec,
        metric_names=names,
        timeline=Timeline(trainer.steps_per_epoch),
        evaluators=evaluators,
        callbacks=trainer._all_callbacks,
        name=trainer.setup.tqdm_info.desc,
        tags=tuple(trainer.setup.tags),
        patience=Patience(trainer.setup.stall_warning_secs, trainer.setup.stall_limit_secs),
        config_json=trainer._config_json,
        context_fields={
            "workdir": trainer.workdir,
            "config": trainer,
            "model": trainer.model,
            "optimizer": trainer.optimizer,
        },
    )
    for name, callback in job.callbacks.items():
        with located(f"callbacks.{name}"):
            prepare_callback(callback, job, lambda: trainer.context_specs)
    if guard.is_active and job.can_rewind:
        with located("SpikeGuard could not rewind"):
            Stream(trainer.train_ds, batch).require_rereading()
    return job


def job_of_the_past(trainer: Experiment) -> Job:
    """The job of a run that is to be rewound or replayed."""
    if trainer.setup.eval_only:
        raise UserError("An eval-only trainer has no updates. Use the trainer of aux.workdir.")
    trainer.setup.run(trainer)
    return checked_job(trainer, has_state=True)


@contextlib.contextmanager
def _explaining_text_fields(trainer: Experiment) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        given, kept = (
            kontext.flatten_with_path(spec, prefix="batch")
            for spec in (trainer.train_ds.element_spec, trainer.batch_spec)
        )
        for key in given.keys() - kept.keys():
            if repr(key) in str(error):
                error.add_note(
                    f"`{key}` is text, which the step does not receive. Turn it into numbers; "
                    "in a Table, put its column in `classes`."
                )
        raise


def _check_length(trainer: Experiment, *, has_state: bool) -> None:
    require_a_batch(ds := trainer.train_ds)
    if (stop := _stop_step(trainer)) is None and ds.endless:
        raise UserError(
            "Training would never end. Set num_train_steps, or give train_ds a num_epochs."
        )
    if not has_state and trainer.checkpointer.latest_step is None:  # Else its cursor decides.
        require_enough_data(ds, stop)


def _stop_step(trainer: Experiment) -> int | None:
    steps = last_step_of(trainer.train_ds, trainer.num_train_steps), trainer.stop_after_steps
    return min((step for step in steps if step is not None), default=None)


def _check_batch(trainer: Experiment) -> None:
    shards, parts = trainer.sharding.num_batch_shards, trainer.trainstep.num_microbatches
    leaves = kontext.flatten_with_path(trainer.batch_spec, prefix="batch")
    if not leaves:
        raise UserError("The batches of train_ds hold no arrays.")
    for key, spec in leaves.items():
        if parts > 1 and not spec.shape:
            raise UserError(f"`{key}` has no batch axis, so it cannot be split into microbatches.")
        if spec.shape and (size := spec.shape[0]) % (unit := shards * parts):
            ways = [f"{shards} devices"] * (shards > 1) + [f"{parts} microbatches"] * (parts > 1)
            near = sorted({max(size // unit, 1) * unit, (size // unit + 1) * unit})
            raise UserError(
                f"train_ds gives batches of {size} (`{key}`), which cannot be split over "
                f"{' and '.join(ways)}. Use a batch_size of {' or '.join(map(str, near))}."
            )


def report(trainer: Experiment) -> str:
    """The parameter table, and what a run would do."""
    params = kontext.flatten_with_path(trainer.state_specs.params)
    rows = []
    for key, spec in params.items():
        layout = "replicated" if spec.sharding.is_fully_replicated else str(spec.sharding.spec)
        rows.append((key, describe(spec), f"{spec.size:,}", layout))
    size = sum(spec.size * spec.dtype.itemsize for spec in params.values())
    rows.append(
        ("Total", f"{size / 2**20:.2f} MiB", f"{sum(x.size for x in params.values()):,}", "")
    )
    table = format_table(("Parameter", "Shape", "Count", "Sharding"), rows, right=[2])
    return "\n".join([table, "", *_facts(trainer), "", "No problem was found."])


def _facts(trainer: Experiment) -> Iterator[str]:
    batch = kontext.flatten_with_path(trainer.batch_spec)
    yield "Batch: " + ", ".join(f"{key} {describe(spec)}".strip() for key, spec in batch.items())
    yield f"Devices: {trainer.sharding.device_mesh.size} ({trainer.sharding.platform})"
    yield f"Evaluators: {', '.join(trainer.evals) or 'none'}"
    if trainer.setup.eval_only:
        return
    steps, per_epoch = _stop_step(trainer), trainer.steps_per_epoch
    epochs = f" ({steps / per_epoch:.4g} epochs)" if steps and per_epoch else ""
    yield f"Steps: {'until the data ends' if steps is None else steps}{epochs}"
    dtype = trainer.precision.compute_dtype
    products = [
        all(operand.aval.dtype == dtype for operand in equation.invars)
        for equation in equations(trainer.trainstep, trainer.state_specs, trainer.batch_spec)
        if equation.primitive.name in ("dot_general", "conv_general_dilated")
        and math.prod(equation.outvars[0].aval.shape) > 1  # The gradient norm is no layer.
    ]
    if products:
        share = f"{sum(products)} of {len(products)} ({sum(products) / len(products):.0%})"
        yield f"Matrix products in {dtype}: {share}"
