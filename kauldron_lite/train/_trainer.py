"""What can be done with the description of an experiment."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any, Self

from kauldron_lite import konfig
from kauldron_lite._errors import UserError, located
from kauldron_lite.evals import check_evaluators
from kauldron_lite.loop import Job, Launcher, printing_messages, rewind_by_hand, warn_of_old_classes
from kauldron_lite.optim import with_eval_weights
from kauldron_lite.sharding import warn_of_cpu_fallback
from kauldron_lite.state import AuxiliariesState, Context, TrainState
from kauldron_lite.train import _check, _continuous_eval, _eval_only, _fields
from kauldron_lite.train._classes import check_evaluated_classes
from kauldron_lite.train._experiment import Experiment
from kauldron_lite.train._replay import replay_update


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Trainer(Experiment):
    __doc__ = Experiment.__doc__

    def __post_konfig_resolve__(self, cfg: konfig.ConfigDict) -> None:
        object.__setattr__(self, "raw_cfg", cfg)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return konfig.for_notebook(self if self.raw_cfg is None else self.raw_cfg)

    @classmethod
    def eval_only(cls, **fields: Any) -> Self:
        """A trainer with the model, batch shapes and weights of the run in `aux.workdir`.

        `train()` then runs each evaluator once, and `continuous_eval()` follows that run.
        """
        _fields.require_names(cls, fields)
        return cls(**_eval_only.eval_only_fields(fields))

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. Components follow, except where you set their own."""
        _fields.require_names(type(self), changes)
        raw_cfg = _fields.config_after(self.raw_cfg, changes)
        return dataclasses.replace(self, **{"raw_cfg": raw_cfg} | changes)

    def train(self, state: TrainState | None = None) -> tuple[TrainState, AuxiliariesState]:
        """Trains to the last step, from `state`, the latest checkpoint or the start.

        Returns the final state, and the losses and metrics of the last update. `state` stays
        usable.
        """
        with printing_messages():
            warn_of_old_classes(self.model)
            if self.setup.eval_only:
                if state is not None:
                    raise UserError("An eval-only trainer takes its state from aux.workdir.")
                return _eval_only.evaluate_once(self)

            def prepare() -> Job:
                self.setup.run(self)
                warn_of_cpu_fallback(self.sharding)
                return _check.checked_job(self, has_state=bool(state or self._launcher.kept))

            final, aux, is_complete = self._launcher.launch(prepare, state)
            if self.exporter is not None and is_complete:
                with located("exporter"):
                    self.exporter.export(
                        model=self.model,
                        state=with_eval_weights(final),
                        element_spec=self.batch_spec,
                    )
            return final, aux

    def rewind(self, step: int | None = None, skip_batches: int = 0) -> None:
        """Takes the workdir back to a checkpoint, from which the next `train()` goes on.

        Later checkpoints and a copy of the logs are set aside in `checkpoints/abandoned_<n>`.

        Args:
            step: The checkpoint's. By default the latest.
            skip_batches: How many batches to pass over there. With none, the run repeats itself.
        """
        with printing_messages():
            rewind_by_hand(_check.job_of_the_past(self), step, skip_batches)
            _continuous_eval.drop_void_results(self)

    def replay(self, step: int) -> Context:
        """The batch, predictions, layer outputs and gradients of the update that made `step`.

        It trains again from the last checkpoint before `step`, or from the start, and writes
        nothing. It warns if the losses on the way are not the logged ones.
        """
        with printing_messages():
            made = replay_update(self, step, self._launcher.record)
            level = logging.WARNING if made.is_different else logging.INFO
            logging.getLogger(__name__).log(level, "%s", made.verdict)
            return made.context

    def check(self) -> str:
        """Looks for mistakes by shapes alone, as `train` does first. Returns a report."""
        if self.setup.eval_only:
            check_evaluated_classes(self, self.evals)
            check_evaluators(self.evals, self.state_specs)
        else:
            _check.checked_job(self)
        return _check.report(self)

    def continuous_eval(
        self, names: str | Sequence[str] | None = None, *, timeout: float | None = 3600.0
    ) -> dict[str, Any]:
        """Evaluates checkpoints as they appear until training ends. Returns the last results.

        Args:
            names: The standalone evaluators to run. None takes all.
            timeout: Gives up after this many seconds without a sign of life from the trainer.
        """
        evaluators = _continuous_eval.choose_evaluators(self, names)
        source = _eval_only.source_of(self) if self.setup.eval_only else self.workdir
        with printing_messages():
            self.setup.run(self)
            warn_of_cpu_fallback(self.sharding)
            return _continuous_eval.ContinuousEvaluator(self, evaluators, source).run(timeout)

    @functools.cached_property
    def _launcher(self) -> Launcher:
        return Launcher(self.workdir)
