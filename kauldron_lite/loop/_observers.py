"""What looks at a run while the device is idle: step callbacks, summaries and evaluators."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from kauldron_lite._errors import located
from kauldron_lite._types import Batch, Json
from kauldron_lite.evals import observing, scalars_of
from kauldron_lite.loop._clock import Clock
from kauldron_lite.loop._events import Events
from kauldron_lite.loop._executor import Chunk, Executor
from kauldron_lite.loop._job import Job
from kauldron_lite.loop._report import Reporter, named
from kauldron_lite.loop._schedule import Plan
from kauldron_lite.loop._source import Block
from kauldron_lite.state import AuxiliariesState
from kauldron_lite.step import recompute_context


class _Observed(NamedTuple):
    """The callbacks that are due at an update, and what was recomputed of it beforehand."""

    callbacks: frozenset[str]
    batch: Callable[[], Batch]
    values: dict[str, Any]
    summaries: AuxiliariesState | None


class Observers:
    """Gives each of them what it needs, from programs other than the step.

    Attributes:
        before_step: The `state_dict`s of the callbacks that were told of the coming step.
    """

    def __init__(
        self, job: Job, executor: Executor, events: Events, reporter: Reporter, clock: Clock
    ) -> None:
        self._job, self._executor, self._events = job, executor, events
        self._reporter, self._clock = reporter, clock
        self.before_step: dict[str, Json] = {}

    def begin_step(self, plan: Plan, block_from: Callable[[int], Block | None]) -> _Observed | None:
        """Lets callbacks and summaries look into the next update, from the state before it."""
        earlier = plan.retry.callbacks if plan.retry else frozenset()
        if not plan.retry:
            told = plan.callbacks.intersection(self._events.callbacks.listeners["on_step_begin"])
            self.before_step = self._events.callbacks.state_dicts(told)
        if not ((callbacks := plan.callbacks | earlier) or plan.summaries):
            return None
        start, block = self._executor.step, block_from(self._executor.step)
        assert block
        batch = functools.cache(functools.partial(block.batch, start))
        fire = functools.partial(self._events.fire, step=start + 1, batch=batch)
        fire("on_step_begin", among=plan.callbacks - earlier)
        loss, grad_norm, *_ = plan.retry or (None, None)
        fire("_before_update", among=plan.callbacks, loss=loss, grad_norm=grad_norm)
        if not ((keys := self._events.callbacks.needs(callbacks)) or plan.summaries):
            return _Observed(callbacks, batch, {}, None)
        with self._clock.on("callbacks" if keys else "summaries"):
            values, summaries = recompute_context(
                self._job.trainstep, self._executor.state, batch(), keys, summaries=plan.summaries
            )
        return _Observed(callbacks, batch, values, summaries if plan.summaries else None)

    def end_step(self, chunk: Chunk, observed: _Observed | None) -> None:
        """Tells them of the update that `begin_step` has looked into."""
        if observed is None:
            return
        self._events.fire(
            "on_step_end",
            among=observed.callbacks,
            loss=chunk.loss,
            grad_norm=chunk.grad_norm,
            lr=chunk.lr,
            metrics=named("train", chunk.row),
            batch=observed.batch,
            values=observed.values,
        )
        if observed.summaries:
            self._reporter.write_summaries(chunk.stop, observed.summaries)

    def evaluate(self, names: Iterable[str]) -> None:
        """Runs these evaluators. None runs twice at a step, however often asked."""
        step, events, metrics = self._executor.step, self._events, None
        for name in names:
            if name in events.progress.evaluated:
                continue
            events.progress.evaluated += (name,)
            evaluator, observer = self._job.evaluators[name], self._eval_observer(name)
            with (
                self._clock.on("evaluation"),
                located(f"evals.{name}"),
                observing(evaluator, observer),
            ):
                self._clock.move(f"evals.{name}")  # Each has a pace of its own.
                scalars = scalars_of(evaluator.evaluate(self._executor.state, step))
            self._reporter.add_evaluation(name, step, scalars)
            metrics = (metrics or {}) | named(name, scalars)
        if metrics is not None:
            events.fire("on_eval_end", metrics=metrics, is_training=False, batch_number=None)

    def _eval_observer(self, name: str) -> Any:
        callbacks = self._events.callbacks
        keys = callbacks.needs(listeners := callbacks.listeners["on_eval_batch"])

        def observe(number: int, batch: Batch, scalars: dict[str, float], look_up: Any) -> None:
            self._events.fire(
                "on_eval_batch",
                batch_number=number,
                is_training=False,
                loss=scalars.get("losses/total"),
                metrics=named(name, scalars),
                batch=lambda: batch,
                values=look_up(keys) if keys else None,
            )

        return observe if listeners else None
