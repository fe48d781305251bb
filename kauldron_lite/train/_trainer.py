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
    """One experiment: its data, model and optimizer, and what to measure and save.

    A trainer is frozen. `train()` runs it, and `replace()` makes a changed copy. A component's
    field whose default is like `trainer.seed` is filled in from the trainer unless you set it.

    Attributes:
        seed: Seeds the initial weights, the random streams and the order of the data. Below 2**32.
        workdir: The folder for checkpoints and logs, local or `gs://`. With None, nothing is
            written.
        train_ds: The training data, such as a `kd.data.InMemoryPipeline`.
        eval_ds: The data of evaluators that have no `ds` of their own.
        model: A Linen module, or an NNX or Equinox instance. Its `kontext.Key` fields name its
            inputs. `kd.nn.ExternalModule` gives keys to a model that has none.
        rng_streams: Random streams beyond `params`, `dropout` and `default`.
        sharding: Which devices to use, and how. By default batches are split over all devices.
        num_train_steps: The number of updates, below 2**31. None trains until `train_ds` ends.
        stop_after_steps: Saves and stops at this step, with everything else as for the whole run.
        log_metrics_every: Logs the train losses and metrics every so many steps.
        log_summaries_every: Logs the train summaries every so many steps.
        train_losses: The losses by name. Their sum is minimised.
        train_metrics: The metrics by name.
        train_summaries: The images, histograms and texts to log, by name.
        writer: Where to log. By default to `metrics.jsonl` and TensorBoard.
        profiler: A `kd.inspect.Profiler`, to trace a few steps.
        checkify_error_categories: The `jax.experimental.checkify` errors to look for, such as
            `nan_checks`. Each step is then a dispatch of its own, which is slower.
        schedules: Functions of the step to log, by name, such as `learning_rate`. The optimizer
            follows one only if you pass it there too.
        optimizer: An Optax transformation.
        checkpointer: When to save and what to keep. By default it saves every five minutes.
        init_transform: Changes the state of a new run, for instance to load weights.
        exporter: Exports the final model, as `kd.export.JaxModelExporter` does.
        trainstep: The training step. Set it only to use a subclass of `kd.train.TrainStep`.
        evals: The evaluators by name. A plain function of the state runs after each epoch.
        callbacks: The callbacks by name, in the order in which they are called.
        precision: "float32", "bfloat16", "float16" or a `kd.train.Precision`.
        num_microbatches: Accumulates gradients over this many parts of each batch, to save memory.
            A step is still one update.
        steps_per_dispatch: The most updates that the device makes before it returns to Python. No
            result depends on it.
        tokens: A `kd.train.TokenCount`, which says what `tokens_seen` counts.
        aux: Values of your own, for a config to refer to as `cfg.ref.aux`.
        setup: Determinism, tags, the progress bar and the time limits for stalls.
        xm_job: A `kd.launch.Job`: the resources to ask of a cluster.
        raw_cfg: The config that this trainer was resolved from. `konfig.resolve` sets it.

    Examples:
        >>> import optax
        >>> from kauldron_lite import kd
        >>> digits = kd.data.loaders.Digits(split="train")
        >>> xent = kd.losses.SoftmaxCrossEntropyWithIntLabels(
        ...     logits="preds.logits", labels="batch.label"
        ... )
        >>> trainer = kd.train.Trainer(
        ...     train_ds=kd.data.InMemoryPipeline(loader=digits, batch_size=64),
        ...     model=kd.nn.Mlp(inputs="batch.image", hidden_sizes=[32], num_classes=10),
        ...     train_losses={"xent": xent},
        ...     optimizer=optax.adam(1e-3),
        ...     num_train_steps=200,
        ... )
        >>> trainer.replace(seed=1).train_ds.seed
        1
    """

    def __post_konfig_resolve__(self, cfg: konfig.ConfigDict) -> None:
        object.__setattr__(self, "raw_cfg", cfg)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return konfig.for_notebook(self if self.raw_cfg is None else self.raw_cfg)

    @classmethod
    def eval_only(cls, **fields: Any) -> Self:
        """A trainer that evaluates another run, whose folder is `aux["workdir"]`.

        It takes the model, seed, random streams, precision, batch shapes and weights from that run.
        `train()` then runs each evaluator once, and `continuous_eval()` follows the run.

        Args:
            **fields: Fields of a `Trainer`: `aux`, `evals`, and any to use in place of the run's.
        """
        _fields.require_names(cls, fields)
        return cls(**_eval_only.eval_only_fields(fields))

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed.

        Components that inherited a field, such as the pipeline's `seed`, follow the change. Values
        that you set on them stay.

        Args:
            **changes: New values by field name.
        """
        _fields.require_names(type(self), changes)
        raw_cfg = _fields.config_after(self.raw_cfg, changes)
        return dataclasses.replace(self, **{"raw_cfg": raw_cfg} | changes)

    def train(self, state: TrainState | None = None) -> tuple[TrainState, AuxiliariesState]:
        """Trains to the last step. It first makes the same checks as `check()`.

        Args:
            state: The state to start from, which stays usable. None resumes from the latest
                checkpoint, or starts a new run if there is none.

        Returns:
            The final state, and the losses and metrics of the last update.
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
        """Takes the workdir back to a checkpoint, from which the next `train()` resumes.

        Later checkpoints and a copy of the logs are moved to `checkpoints/abandoned_<n>`.

        Args:
            step: The checkpoint to rewind to. None takes the latest.
            skip_batches: How many batches to skip from there. With 0, the run repeats itself.
        """
        with printing_messages():
            rewind_by_hand(_check.job_of_the_past(self), step, skip_batches)
            _continuous_eval.drop_void_results(self)

    def replay(self, step: int) -> Context:
        """Recomputes a past update, with its batch, predictions, layer outputs and gradients.

        It trains again from the last checkpoint before `step`, or from the start, and writes
        nothing. It warns if the losses on the way differ from the logged ones.

        Args:
            step: The step that the update made, from 1.
        """
        with printing_messages():
            made = replay_update(self, step, self._launcher.record)
            level = logging.WARNING if made.is_different else logging.INFO
            logging.getLogger(__name__).log(level, "%s", made.verdict)
            return made.context

    def check(self) -> str:
        """Looks for mistakes without training, and returns a report with the parameter table.

        It traces the step, every evaluator and the exporter by shape. It also computes each metric
        and summary once on dummy values, to see that it can be logged.
        """
        if self.setup.eval_only:
            check_evaluated_classes(self, self.evals)
            check_evaluators(self.evals, self.state_specs)
        else:
            _check.checked_job(self)
        return _check.report(self)

    def continuous_eval(
        self, names: str | Sequence[str] | None = None, *, timeout: float | None = 3600.0
    ) -> dict[str, Any]:
        """Evaluates checkpoints as they appear, until training ends.

        Args:
            names: The standalone evaluators to run. None takes all.
            timeout: Fails after this many seconds without a heartbeat from the trainer. None
                waits forever.

        Returns:
            The last result of each evaluator that had something to do.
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
