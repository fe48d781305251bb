"""The evaluator that runs the model over a data set."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import checkify

from kauldron_lite import kontext
from kauldron_lite._errors import UserError, located, require_count
from kauldron_lite._inherit import inherit, is_filled
from kauldron_lite._types import Batch
from kauldron_lite.data import (
    IterableDataset,
    Pipeline,
    chain_of,
    keyed_chain_of,
    known_length,
    untransformed,
    without_text,
)
from kauldron_lite.evals._base import EvaluatorBase
from kauldron_lite.evals._fused import FusedSteps, Result, alone, looped, transformed
from kauldron_lite.external import require_method
from kauldron_lite.losses import Loss
from kauldron_lite.metrics import Metric, SkipIfMissing
from kauldron_lite.optim import UseEmaParams
from kauldron_lite.sharding import ShardingStrategy
from kauldron_lite.state import (
    AuxiliariesState,
    Context,
    InitTransform,
    NoopTransform,
    RngStreams,
    TrainState,
    by_tag,
)
from kauldron_lite.step import (
    Auxiliaries,
    Precision,
    Program,
    determinism_options,
    forward,
    inputs_read,
    on_mesh,
    specs_of,
)
from kauldron_lite.writers import require_writable

_MAX_UNKNOWN_BATCHES = 10_000  # Data of unknown length that goes past this is taken for endless.
_READING_SECONDS = 2  # For a look, before training, at data that does not tell its size.
_DISPATCHES_IN_FLIGHT = 4
_EMPTY = "The data to evaluate is empty. Is it an exhausted iterator?"

# Told of each batch: its number, the batch, its scalars, and a function from keys to their values.
Observer = Callable[[int, Any, dict[str, float], Callable[[Sequence[str]], dict[str, Any]]], None]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Evaluator(EvaluatorBase):
    """Computes losses, metrics and summaries over a data set, counting every example once.

    Attributes:
        num_batches: Stops after this many batches. None takes one whole pass.
        cache: Keeps the batches of the first pass in the host's memory.
        ds: The data.
        losses: The losses by name. `{}` leaves them out.
        metrics: The metrics by name. `{}` leaves them out.
        summaries: The images, histograms and texts by name. `{}` leaves them out.
        model: The model, which is called in evaluation mode.
        model_method: The method of the model to call in place of `__call__`.
        init_transform: Changes a copy of the state first, as `kd.optim.UseEmaParams()` does.
        checkify_error_categories: The `jax.experimental.checkify` errors to look for.
        rng_streams: The random streams. The model gets those with `eval=True`.
        sharding: The devices, and how a batch is split over them.
        precision: The types that the model computes in.

    Examples:
        >>> from kauldron_lite import kd
        >>> accuracy = kd.metrics.Accuracy(logits="preds.logits", labels="batch.label")
        >>> test = Evaluator(run=kd.evals.EveryNSteps(500), metrics={"accuracy": accuracy})
        >>> test.ds
        <from trainer.eval_ds>
    """

    num_batches: int | None = None
    cache: bool = False
    ds: Pipeline = inherit("eval_ds")
    losses: Mapping[str, Loss] = inherit("train_losses")
    metrics: Mapping[str, Metric] = inherit("train_metrics")
    summaries: Mapping[str, Metric] = inherit("train_summaries")
    model: Any = inherit("model")
    model_method: str | None = None
    init_transform: InitTransform = dataclasses.field(default_factory=NoopTransform)
    checkify_error_categories: frozenset[Any] = inherit("checkify_error_categories")
    rng_streams: RngStreams = inherit("rng_streams")
    sharding: ShardingStrategy = inherit("sharding")
    precision: Precision = inherit("precision")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ds is None:
            raise UserError("There is no data to evaluate. Set Trainer.eval_ds, or Evaluator.ds.")
        if is_filled(self.ds) and not isinstance(self.ds, Pipeline):
            raise UserError(f"`ds` must be a kd.data.Pipeline, not a {type(self.ds).__name__}.")
        if not isinstance(self.init_transform, InitTransform):
            raise UserError("`init_transform` must be like kd.optim.UseEmaParams().")
        if self.num_batches is not None:
            require_count("Evaluator.num_batches", self.num_batches)

    @functools.cached_property
    def aux(self) -> Auxiliaries:
        """The losses, metrics and summaries together."""
        return Auxiliaries(losses=self.losses, metrics=self.metrics, summaries=self.summaries)

    @property
    def ds_iter(self) -> Iterator[Any]:
        """The batches of one evaluation, on the devices."""
        batches = enumerate(self.sharding.global_batches(self._host_batches()))
        return itertools.starmap(functools.partial(transformed, keyed_chain_of(self.ds)), batches)

    def evaluate(self, state: TrainState, step: int) -> AuxiliariesState:
        """Evaluates a state over the data, and logs the results.

        Args:
            state: The state to evaluate.
            step: The step to log under.

        Returns:
            The merged states of the losses, metrics and summaries. `.scalars()` gives the numbers.
        """
        self._require_filled("model", "writer")
        state = self.init_transform.transform(self._trimmed(state))
        merged = None
        for number, get_batch, aux in self._results(state):
            if aux.error is not None and (problem := aux.error.get()):
                raise UserError(f"A check failed on batch {number} at step {step}: {problem}")
            merged = merged | aux
            for observe in self._observers:
                batch = get_batch()
                look = functools.partial(self._look_up, (np.int32(number), state, batch))
                observe(number, batch, aux.scalars(), look)
        if merged is None:
            raise UserError(_EMPTY)
        self.writer.write_step_metrics(step=step, aux=merged, schedules={}, log_summaries=True)
        return merged

    def step(self, *, step_nr: Any, state: TrainState, batch: Batch) -> AuxiliariesState:
        """The states of the losses, metrics and summaries for one batch. It compiles `_step`.

        Args:
            step_nr: The batch's number in this evaluation, which seeds the random streams.
            state: The state to evaluate.
            batch: The batch, on the devices.
        """
        return self._program(step_nr, state, without_text(batch))

    def _step(self, step_nr: Any, state: TrainState, batch: Batch) -> AuxiliariesState:
        """Override this to change what happens to a batch. It is traced, so it must be pure.

        Args:
            step_nr: The batch's number in this evaluation.
            state: The state to evaluate.
            batch: The batch, without its text fields.
        """
        context = self._context(step_nr, state, batch)
        return context.get_aux_state(return_losses=True, return_metrics=True, return_summaries=True)

    def _context(self, step_nr: Any, state: TrainState, batch: Batch) -> Context:
        context = forward(
            Context.from_state_and_batch(state=state, batch=batch),
            model=self.model,
            rngs=self.rng_streams.eval_rngs(step_nr),
            is_training=False,
            method=self.model_method,
        )
        _require_no_keys_of_training(self.aux, context)
        return self.aux.update_context(context)

    def _checked_step(self, *inputs: Any) -> AuxiliariesState:
        with self.sharding.set_global_mesh(), self.precision.apply():
            if errors := frozenset(self.checkify_error_categories):
                error, aux = checkify.checkify(self._step, errors)(*inputs)
                return aux.replace(error=error)
            return self._step(*inputs)

    @functools.cached_property
    def _program(self) -> Program:
        return Program(self._checked_step, self.sharding, **self._jit_options)

    @functools.cached_property
    def _loop(self) -> Program:
        return looped(self._program, self.sharding, self._jit_options)

    @functools.cached_property
    def _jit_options(self) -> dict[str, Any]:
        deterministic = is_filled(self.base_cfg) and self.base_cfg.setup.deterministic
        return {
            "out_shardings": self.sharding.replicated,
            "compiler_options": determinism_options(deterministic),
        }

    @functools.cached_property
    def _look_up(self) -> Any:
        """The values at some keys, from a program of its own. What evaluation lacks is None."""

        def run(inputs: tuple[Any, TrainState, Any], keys: tuple[str, ...]) -> Any:
            with self.sharding.set_global_mesh(), self.precision.apply():
                if self.checkify_error_categories:  # `jax.jit` refuses a model's bare checks.
                    _, context = checkify.checkify(self._context, frozenset())(*inputs)
                else:
                    context = self._context(*inputs)
            return {key: kontext.get_by_path(context, key, default=None) for key in keys}

        return jax.jit(run, static_argnums=1, **self._jit_options)

    @functools.cached_property
    def _observers(self) -> list[Observer]:
        return []

    def _results(self, state: TrainState) -> Iterator[Result]:
        """What each batch gave, while the device works a few dispatches ahead."""
        queued: collections.deque[Iterable[Result]] = collections.deque()
        for dispatch in self._dispatches(state):
            queued.append(dispatch)
            if len(queued) >= _DISPATCHES_IN_FLIGHT:
                yield from queued.popleft()
        yield from itertools.chain(*queued)

    def _dispatches(self, state: TrainState) -> Iterator[Iterable[Result]]:
        is_plain = not (self._overrides("step", "ds_iter") or self.checkify_error_categories)
        if is_plain and jax.process_count() == 1:
            yield from self._fused.dispatches(state, self._host_batches())
            return
        for number, batch in enumerate(self.ds_iter):
            yield alone(
                number, batch, self.step(step_nr=np.int32(number), state=state, batch=batch)
            )

    @functools.cached_property
    def _fused(self) -> FusedSteps:
        return FusedSteps(self._program, self._loop, keyed_chain_of(self.ds), self.sharding)

    def _overrides(self, *names: str) -> bool:
        return any(getattr(type(self), name) is not getattr(Evaluator, name) for name in names)

    def _trimmed(self, state: TrainState) -> TrainState:
        return state.replace(opt_state=None) if self.discard_opt else state

    @functools.cached_property
    def _dataset(self) -> IterableDataset:
        ds = untransformed(self.ds)  # The devices apply its `batch_transforms`.
        try:
            batches = ds.one_pass()
        except UserError:
            if not (ds.endless and self.num_batches):
                raise
            batches = ds
        if self.num_batches is not None:
            batches = batches.take(self.num_batches)
        return batches.cache() if self.cache else batches

    def _host_batches(self) -> Iterator[Any]:
        sizes = self.num_batches, self.ds.num_examples, known_length(self._dataset)
        may_be_endless = all(size is None for size in sizes)
        for number, batch in enumerate(self._dataset):
            if number == _MAX_UNKNOWN_BATCHES and may_be_endless:
                raise UserError(
                    f"The data has not ended after {number:,} batches, and may never. "
                    "Give the evaluator num_batches."
                )
            yield without_text(batch)

    def _check(self, state_specs: TrainState) -> list[str]:
        if self._overrides("evaluate"):
            return [""]
        if not (self.losses or self.metrics or self.summaries):
            raise UserError("There is nothing to compute. Give it losses, metrics or summaries.")
        require_method(self.model, self.model_method)
        state = self._transformed_specs(self._trimmed(state_specs))

        def trace(batch: Batch) -> AuxiliariesState:
            inputs = on_mesh({"state": state, "batch": batch}, self.sharding)
            return jax.eval_shape(self.step, step_nr=np.int32(0), **inputs)

        require_writable(trace(self._batch_spec), self.writer)
        if (last := self._last_batch_spec()) not in (None, self._batch_spec):
            with located("On the last batch"):
                trace(last)
        return self.aux.tags()

    def _transformed_specs(self, state: TrainState) -> TrainState:
        if isinstance(self.init_transform, UseEmaParams) and state.opt_state is None:
            raise UserError(
                "UseEmaParams needs the optimizer's state. Leave out discard_opt, or give an "
                "eval-only trainer the other run's `optimizer`."
            )
        if type(self.init_transform) is NoopTransform:
            return state
        try:
            return jax.eval_shape(self.init_transform.transform, state)
        except UserError:
            raise
        except Exception:  # It needs real values. Take it to keep the shapes.
            return state

    @functools.cached_property
    def _batch_spec(self) -> Any:
        return chain_of(self.ds).spec(specs_of(without_text(untransformed(self.ds).element_spec)))

    def _last_batch_spec(self) -> Any:
        """The shapes of the last batch, or of the last that a short read of the data reaches."""
        if (count := self.ds.num_examples) and (size := self.ds.batch_size):
            is_reached = self.num_batches is None or self.num_batches * size > count
            rows = count % size if is_reached and count % size else min(size, count)
            return jax.tree.map(
                lambda x: x.update(shape=(rows, *x.shape[1:])) if x.shape else x, self._batch_spec
            )
        batch, deadline = None, time.monotonic() + _READING_SECONDS
        for batch in self._host_batches():  # noqa: B007
            if time.monotonic() > deadline:
                break
        if jax.process_count() > 1:  # A share is not a batch, and may be empty.
            return None
        if next(self._host_batches(), None) is None:
            raise UserError(_EMPTY)
        return chain_of(self.ds).spec(specs_of(batch))

    def _needs_optimizer(self, state_specs: TrainState) -> bool:
        is_plain = not self._overrides("evaluate", "step")
        if self.discard_opt or not (is_plain and isinstance(self.init_transform, NoopTransform)):
            return not self.discard_opt
        _, is_read, _ = inputs_read(self._checked_step, 0, state_specs, self._batch_spec)
        return any(jax.tree.leaves(is_read.opt_state))


@contextlib.contextmanager
def observing(evaluator: EvaluatorBase, observer: Observer | None) -> Iterator[None]:
    """Tells `observer` of each batch that is evaluated in the block, if `evaluator` has batches."""
    with contextlib.ExitStack() as afterwards:
        if observer and isinstance(evaluator, Evaluator):
            evaluator._observers.append(observer)
            afterwards.callback(evaluator._observers.remove, observer)
        yield


def _require_no_keys_of_training(aux: Auxiliaries, context: Context) -> None:
    lacking = [root for root in ("grads", "updates", "opt_state") if getattr(context, root) is None]
    for group in "losses", "metrics", "summaries":
        for tag, member in by_tag(group, getattr(aux, group)).items():
            for key in jax.tree.leaves(kontext.get_keypaths(member)):
                root = re.split(r"[.\[]", str(key))[0]
                if root in lacking and not isinstance(member, SkipIfMissing):
                    raise UserError(
                        f"{tag} reads {key!r}, but this evaluation has no `{root}`. Give the "
                        f"evaluator {group} of its own, since by default it takes those of "
                        "training, or wrap this one in kd.metrics.SkipIfMissing."
                    )
