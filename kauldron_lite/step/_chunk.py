"""Many updates in one dispatch.

One compiled body makes every update of a run. How many to make, which to measure and when to
stop early are all arguments, so that neither a chunk's length nor who is watching changes a bit.
So are the seed and the numbers of the optimizer, the schedules and the loss weights.

An update is accepted only after its loss and gradients have been seen. If they are not finite or
exceed the bounds, the chunk halts and hands back the state before that update. The host can then
examine that very step, with no copy of the state kept for the purpose.
"""

import dataclasses
import functools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from kauldron_lite._triggers import HaltBounds
from kauldron_lite._types import Batch
from kauldron_lite.state import AuxiliariesState, TrainState
from kauldron_lite.step._batches import Batches, size_of
from kauldron_lite.step._compiler import loop_options, operations
from kauldron_lite.step._convolutions import is_slow_in_loop
from kauldron_lite.step._flops import count_flops
from kauldron_lite.step._gauges import gauges
from kauldron_lite.step._numbers import NUMBERS, Lifter
from kauldron_lite.step._program import Program
from kauldron_lite.step._train_step import TrainStep, select, skipped
from kauldron_lite.step._trees import on_mesh, specs_of

MAX_CHUNK = 1024


class ChunkArgs(NamedTuple):
    """What a chunk is to do. Steps are absolute."""

    first: int  # The step that position 0 of the batches stands for.
    start: int
    stop: int
    measure: bool  # Whether to compute the metrics of the last update.
    force: bool  # Whether to go on whatever happens, skipping an update that is not finite.
    refuse: bool = False  # Whether a guarded program then skips it in any case.


class StepMetrics(NamedTuple):
    """What is computed for a chunk's last update only."""

    aux: AuxiliariesState
    gauges: dict[str, jax.Array]  # Schedules and the loss scale, by tag.
    lr: jax.Array | None


class ChunkResult(NamedTuple):
    """What a chunk tells the host. All but the last three fields describe its last attempt."""

    step: Any
    halted: Any
    applied: Any
    is_finite: Any
    loss: Any
    grad_norm: Any
    metrics: StepMetrics
    error: Any
    losses: Any  # One entry an update, followed by padding.
    tokens: Any
    grad_norms: Any = None  # Only from a guarded program. NaN where there is none.


@dataclasses.dataclass(frozen=True)
class ChunkProgram:
    """Runs chunks of a `TrainStep`.

    Attributes:
        trainstep: The step.
        errors: The `checkify` categories to check.
        options: For the compiler.
        fused: Whether a chunk is a loop on the device. If not, a chunk is one update.
        guarded: Whether it tells every gradient norm, and can refuse a finite update.
    """

    trainstep: TrainStep
    errors: frozenset[Any]
    options: dict[str, Any]
    fused: bool
    guarded: bool = False

    @classmethod
    def plan(
        cls,
        step: TrainStep,
        state: TrainState,
        batch: Batch,
        *,
        errors: frozenset[Any],
        deterministic: bool,
        transforms: Any = (),
    ) -> Self:
        """Traces the step by shape and decides how to run it, after the traced `transforms`.

        The two ways round differently, so the model and the platform decide, never a timing.
        """
        traced = [*operations(transforms), *equations(step, state, batch)]
        largest = max(
            getattr(x.aval, "size", 0) for eqn in traced for x in (*eqn.invars, *eqn.outvars)
        )
        platform = step.sharding.platform
        options = loop_options(platform, largest, size_of(state), deterministic=deterministic)
        return cls(step, errors, options, fused=not (errors or is_slow_in_loop(traced, platform)))

    def __call__(
        self, state: TrainState, batches: Batches, args: ChunkArgs, bounds: HaltBounds
    ) -> tuple[TrainState, ChunkResult]:
        """Queues a chunk and returns at once. `state` is donated.

        A chunk that finds the state short of its start, after a halt, does nothing.
        """
        if (layout := batches.layout) not in self._ready:
            step, program = self.trainstep, self._specialise(state, batches)
            self._ready[layout] = program, step.sharding.put_replicated(step._numbers.packed())
        program, numbers = self._ready[layout]
        return program(state, batches, numbers, *self._arrays(args, bounds))

    def lower(self, state: TrainState, batches: Batches) -> jax.stages.Lowered:
        """The program, ready to compile. Calls find the result in JAX's cache."""
        return self._specialise(state, batches).lower(state, batches, *self._placeholders)

    def flops(self, state: TrainState, batches: Batches) -> int:
        """The model's FLOPs in one update on such batches."""
        specs = specs_of(state), jax.eval_shape(Batches.at, batches, 0)
        step = functools.partial(self.trainstep.step, return_losses=True)
        return count_flops(step, *specs, recomputed=False).total

    def _specialise(self, state: TrainState, batches: Batches) -> Any:
        step, key = self.trainstep, (self.errors, self.fused, self.guarded, repr(self.options))
        if key not in step._programs:
            run = functools.partial(_run, step, self.errors, self.fused, self.guarded)
            step._programs[key] = Program(
                run, step.sharding, donate_argnums=0, compiler_options=self.options
            )
        return step._programs[key].specialise(state, batches, *self._placeholders)

    @property
    def _placeholders(self) -> tuple[Any, ...]:
        numbers = NUMBERS.update(sharding=self.trainstep.sharding.replicated)
        return numbers, *self._arrays(ChunkArgs(0, 0, 0, measure=False, force=False), HaltBounds())

    def _arrays(self, args: ChunkArgs, bounds: HaltBounds) -> tuple[np.ndarray, np.ndarray]:
        return np.array(args if self.guarded else args[:-1], np.int32), np.array(bounds, np.float32)

    @functools.cached_property
    def _ready(self) -> dict[Hashable, tuple[Any, Any]]:
        return {}


def equations(step: TrainStep, state: TrainState, batch: Batch) -> Iterator[Any]:
    """Every primitive operation of one update, nested ones included."""
    return operations(traced_attempt(step, state, batch).jaxpr)


def traced_attempt(step: TrainStep, state: TrainState, batch: Batch) -> Any:
    """One update, traced by shape. JAX keeps the trace for the next caller."""
    inputs = state, batch, NUMBERS, jax.ShapeDtypeStruct((), bool)
    return step._program(_attempt).trace(*on_mesh(inputs, step.sharding))


def _attempt(
    step: TrainStep, state: TrainState, batch: Batch, numbers: jax.Array, measure: jax.Array
) -> Any:
    """Works out one update. Returns the state if it is applied, and a result."""
    with Lifter(step._numbers, numbers) as lifter:
        update = step._lifted(lifter)._propose(state, batch)
        context, read_gauges = update.context, lifter.function(gauges)

        @jax.jit  # Traced once, for its shapes and for the branch.
        def measured() -> StepMetrics:
            filled = step.aux.update_context(context.replace(summary_states={}))
            aux = filled.get_aux_state(return_losses=True, return_metrics=True)
            return StepMetrics(aux, *read_gauges(step.schedules, state, update.state))

        blank = _zeros(jax.eval_shape(measured))
        metrics = jax.lax.cond(measure, measured, lambda: blank)
    result = ChunkResult(
        step=state.step,
        halted=False,
        applied=update.is_finite,
        is_finite=update.is_finite | update.overflowed,
        loss=jnp.float32(context.loss_total),
        grad_norm=None if context.grads is None else update.grad_norm,
        metrics=metrics,
        error=None,
        losses=None,
        tokens=None if step.tokens is None else step.tokens._count(context),
    )
    return update.state, result


def _run(
    step: TrainStep,
    errors: frozenset[Any],
    fused: bool,
    guarded: bool,
    state: TrainState,
    batches: Batches,
    numbers: jax.Array,
    span: jax.Array,
    limits: jax.Array,
) -> tuple[TrainState, ChunkResult]:
    args, bounds = ChunkArgs(*span), HaltBounds(*limits)
    batch_spec = specs_of(jax.eval_shape(batches.at, 0))
    is_live = state.step == args.start

    def advance(state: TrainState) -> tuple[TrainState, ChunkResult]:
        attempt = step._program(_attempt)
        inputs = (
            state,
            batches.at(state.step - args.first),
            numbers,
            (args.measure > 0) & (state.step + 1 == args.stop),
        )
        error, (new, result) = (
            checkify.checkify(attempt, errors)(*inputs) if errors else (None, attempt(*inputs))
        )
        halted = ~is_live | ((args.force == 0) & (~result.is_finite | _exceeds(bounds, result)))
        if guarded:
            norm = jnp.nan if result.grad_norm is None else result.grad_norm
            result = result._replace(
                applied=result.applied & (args.refuse == 0),
                grad_norms=jnp.where(result.applied, jnp.float32(norm), jnp.nan),
            )
        fallback = select(halted, state, skipped(state, new))
        new = select(result.applied & ~halted, new, fallback)
        if step.sharding.device_mesh.size > 1:
            new = step._lay_out(new, batch_spec)
        return new, result._replace(step=new.step, halted=halted, error=error)

    def record(carry: tuple[TrainState, ChunkResult]) -> tuple[TrainState, ChunkResult]:
        state, so_far = carry
        position = state.step - args.start
        state, result = advance(state)
        columns = jax.tree.map(
            lambda entries, entry: jax.lax.dynamic_update_index_in_dim(entries, entry, position, 0),
            (so_far.losses, so_far.tokens, so_far.grad_norms),
            _entries(result),
        )
        return state, _with_columns(result, columns)

    if fused:
        blank = _zeros(jax.eval_shape(advance, state)[1])
        columns = jax.tree.map(lambda x: jnp.zeros(MAX_CHUNK, x.dtype), _entries(blank))
        state, result = jax.lax.while_loop(
            lambda carry: (carry[0].step < args.stop) & ~carry[1].halted,
            record,
            (state, _with_columns(blank._replace(halted=~is_live), columns)),
        )
    else:
        state, result = advance(state)
        result = _with_columns(result, jax.tree.map(jnp.atleast_1d, _entries(result)))
    result = jax.lax.with_sharding_constraint(result, step.sharding.replicated)
    return step._lay_out(state, batch_spec), result


def _entries(attempt: ChunkResult) -> tuple[Any, ...]:
    return attempt.loss, attempt.tokens, attempt.grad_norms


def _with_columns(result: ChunkResult, columns: tuple[Any, ...]) -> ChunkResult:
    return result._replace(losses=columns[0], tokens=columns[1], grad_norms=columns[2])


def _exceeds(bounds: HaltBounds, result: ChunkResult) -> jax.Array:
    """Bounds count as crossed, because they were rounded to float32. The host has the last word."""
    exceeds = (result.loss >= bounds.loss_above) | (result.loss <= bounds.loss_below)
    if (norm := result.grad_norm) is not None:
        outside = (norm >= bounds.grad_norm_above) | (norm <= bounds.grad_norm_below)
        exceeds |= outside & result.applied
    return exceeds


def _zeros(specs: Any) -> Any:
    return jax.tree.map(lambda spec: jnp.zeros(spec.shape, spec.dtype), specs)
