"""Training point after point in one process."""

import contextlib
import dataclasses
import gc
import logging
from collections.abc import Callable, Iterator

from kauldron_lite._run_files import PRUNED_FILE
from kauldron_lite.callbacks import Callback, StepContext
from kauldron_lite.data import KeptData
from kauldron_lite.launch._points import Pruner
from kauldron_lite.launch._sweep import Point
from kauldron_lite.launch._traces import KeptTraces
from kauldron_lite.loop import Workdir
from kauldron_lite.train import Trainer

TrainHere = Callable[[Callable[[], Trainer], Point, Pruner | None], None]
"""Trains the trainer that a function makes for a point."""


@contextlib.contextmanager
def training_in_turn(*, quiet: bool) -> Iterator[TrainHere]:
    """The points share their loaded data, their traces and compiled programs, and nothing else."""
    kept, traces, logger = KeptData(), KeptTraces(), logging.getLogger("kauldron_lite")
    level, num_trained = logger.level, 0

    def train(make: Callable[[], Trainer], point: Point, pruner: Pruner | None) -> None:
        nonlocal num_trained
        gc.collect()  # The last point's state must leave the device before this one's comes.
        if num_trained < 2:  # Modules and compiled programs are here to stay, so spare them that.
            gc.freeze()
        num_trained += 1
        with kept.next_run():
            trainer = make()
            if pruner:  # It changes no number, so the config need not show it.
                callbacks = {**trainer.callbacks, "search-pruning": _Pruning(pruner)}
                trainer = dataclasses.replace(trainer, callbacks=callbacks)
            with traces.shared_with(trainer, point):
                trainer.train()

    logger.setLevel(max(level, logging.WARNING) if quiet else level)
    try:
        yield train
    finally:
        logger.setLevel(level)
        gc.unfreeze()


def describe(error: BaseException) -> str:
    """As `status.json` does."""
    return f"{type(error).__name__}: {error}"


@dataclasses.dataclass
class _Pruning(Callback):
    pruner: Pruner

    def on_eval_end(self, ctx: StepContext) -> None:
        metric = self.pruner.metric
        value = ctx.metrics.get(metric) if ctx.metrics else None
        is_midway = ctx.step not in (0, ctx.config.num_train_steps, ctx.config.stop_after_steps)
        if value is not None and is_midway and self.pruner.prunes(ctx.step, value):
            reason = f"{metric} is {value:.4g} at step {ctx.step}, worse than the median"
            Workdir(ctx.workdir).write(PRUNED_FILE, f"{reason}\n")
            ctx.request_stop(reason)
