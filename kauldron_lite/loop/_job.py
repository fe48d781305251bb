"""What the loop is given to run."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from kauldron_lite._errors import UserError
from kauldron_lite.callbacks import Callback, Guard, RunInfo
from kauldron_lite.checkpoints import BaseCheckpointer, Checkpointer
from kauldron_lite.data import Pipeline, known_length
from kauldron_lite.evals import EvaluatorBase
from kauldron_lite.loop._watchdog import Patience
from kauldron_lite.sharding import ShardingStrategy
from kauldron_lite.state import TrainState
from kauldron_lite.step import ChunkProgram
from kauldron_lite.writers import WriterBase


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job(RunInfo):
    """One launch of a run that has passed its checks. Most fields are the `Trainer`'s.

    Attributes:
        source_spec: Like `batch_spec`, but before the `batch_transforms`.
        evaluators: Those that run inside training.
        name: Of the progress bar.
        config_json: Gives the text of `config.json`.
        context_fields: What every `StepContext` tells of the experiment.
    """

    program: ChunkProgram
    init_state: Callable[[], TrainState]
    train_ds: Pipeline
    source_spec: Any
    sharding: ShardingStrategy
    num_train_steps: int | None
    stop_after_steps: int | None
    log_summaries_every: int
    steps_per_dispatch: int | str
    evaluators: Mapping[str, EvaluatorBase]
    callbacks: Mapping[str, Callback]
    guard: Guard
    checkpointer: BaseCheckpointer
    writer: WriterBase
    patience: Patience
    name: str
    tags: tuple[str, ...]
    config_json: Callable[[], str]
    context_fields: Mapping[str, Any]

    @property
    def can_rewind(self) -> bool:
        """Whether it stores checkpoints, and a record of going back to them."""
        is_ours = isinstance(self.checkpointer, Checkpointer)
        return is_ours and self.workdir is not None and self.checkpointer.path(0) is not None

    @property
    def writers(self) -> list[WriterBase]:
        """Those of training and of each evaluator."""
        return [self.writer, *(evaluator.writer for evaluator in self.evaluators.values())]


def last_step_of(ds: Pipeline, num_train_steps: int | None, *, lead: int = 0) -> int | None:
    """Step N, if it can be known before the data ends. `lead` is the `Timeline`'s."""
    if num_train_steps is not None or (batches := known_length(ds)) is None:
        return num_train_steps
    return batches - lead


def require_enough_data(ds: Pipeline, stop: int | None, *, lead: int = 0) -> None:
    """Refuses data that is known to end before step `stop`."""
    if (
        stop is not None
        and (steps := last_step_of(ds, None, lead=lead)) is not None
        and steps < stop
    ):
        raise UserError(
            f"train_ds ends after {steps} batches, but training takes {stop} steps. Raise "
            "its num_epochs, or set that to None to repeat the data."
        )
