"""A trainer that only evaluates, with the model and weights of another run."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import jax
from etils import epath

from kauldron_lite import konfig, kontext
from kauldron_lite._errors import UserError, located
from kauldron_lite._paths import as_workdir, is_remote
from kauldron_lite.checkpoints import PartialKauldronLoader, saved_names
from kauldron_lite.data import Classes, Pipeline
from kauldron_lite.evals import check_evaluators, need_optimizer, scalars_of
from kauldron_lite.loop import DESCRIPTION_MARK, Workdir, report_evaluation
from kauldron_lite.optim import has_eval_weights, may_have_eval_weights
from kauldron_lite.sharding import warn_of_cpu_fallback
from kauldron_lite.state import AuxiliariesState, TrainState
from kauldron_lite.train._classes import check_evaluated_classes
from kauldron_lite.train._experiment import Experiment
from kauldron_lite.train._setup import Setup


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class _SpecOnly(Pipeline):
    """Stands in for the training data of the run in `source`. Only its shapes are needed."""

    source: epath.Path
    element_spec: Any = None
    steps_per_epoch: int = 1  # Any number will do: here `run` is not asked.

    def __iter__(self) -> Iterator[Any]:
        raise UserError("An eval-only trainer has no training data.")

    def classes_by_field(self) -> Classes:
        return Workdir(self.source).classes()


def eval_only_fields(given: dict[str, Any]) -> dict[str, Any]:
    """The fields of the trainer: those given, and the rest from the other run."""
    run = Workdir(source := _source(given.get("aux")))
    text = run.config() or ""
    if '"__qualname__": "kauldron.kd:' in text and not run.read("status.json"):
        raise UserError(f"Kauldron wrote {source}. Load it with kd.ckpts.PartialKauldronLoader.")
    if not text or (spec := run.element_spec()) is None:
        raise UserError(f"aux.workdir is {source}, which is not the workdir of a run.")
    if given.get("callbacks"):
        raise UserError("An eval-only trainer calls no callbacks.")
    config = konfig.ConfigDict.from_json(text)
    rebuild = _from_description if DESCRIPTION_MARK in config else konfig.resolve
    fields = {
        "optimizer": None,
        "train_ds": _SpecOnly(source=source, element_spec=spec),
        "init_transform": _loader(source, "step", "params", "collections"),
    }
    for name in "model", "seed", "rng_streams", "precision", "optimizer":
        if name in config and name not in given:
            try:
                fields |= rebuild({name: config[name]})
            except UserError as error:
                if name != "optimizer":  # Few evaluators need it, and those say so.
                    raise UserError(
                        f"Cannot rebuild the {name} of the run in {source}. {error}\n"
                        f"Pass {name}=, or in an eval-only config set cfg.{name}."
                    ) from None
    setup = dataclasses.replace(given.get("setup", Setup()), eval_only=True)
    return fields | given | {"setup": setup}


def _from_description(field: dict[str, Any]) -> dict[str, Any]:
    """The field, if the description holds its value and not just text about it."""
    match field:
        case {"seed": int()} | {"precision": "float32" | "bfloat16" | "float16"}:
            return field
        case {"rng_streams": None}:
            return {}
    raise UserError("That run was built in Python, so its config.json is only a description.")


def _loader(source: epath.Path, *parts: str, step: int = -1) -> PartialKauldronLoader:
    return PartialKauldronLoader(workdir=source, new_to_old={x: x for x in parts}, step=step)


def _source(aux: Any) -> epath.Path:
    if not (source := kontext.get_by_path(aux, "workdir", default=None)):
        raise UserError("Set aux.workdir to the workdir of the run to evaluate.")
    return as_workdir(source)


def source_of(trainer: Experiment) -> epath.Path:
    """The workdir of the run to evaluate. This job's own workdir is tied to it from now on."""
    source, own = _source(trainer.aux), Workdir(trainer.workdir)
    if isinstance(trainer.train_ds, _SpecOnly) and trainer.train_ds.source != source:
        raise UserError("To evaluate another run, call Trainer.eval_only() again.")
    if own.element_spec() is not None:
        raise UserError(f"{own.path} holds a training run. An eval-only job needs its own workdir.")
    place = str(source if is_remote(source) else source.resolve())
    if (earlier := own.read("source.txt")) not in (None, place):
        raise UserError(f"{own.path} holds the results of {earlier}. Choose another workdir.")
    if own.path is not None:
        own.path.mkdir(parents=True, exist_ok=True)
        own.write("source.txt", place)
    return source


def warn_of_training_weights(source: epath.Path, specs: TrainState) -> None:
    """Warns if the run's optimizer had weights of its own to evaluate, and this one has none."""
    if not has_eval_weights(specs.opt_state) and may_have_eval_weights(saved_names(source)):
        logging.getLogger(__name__).warning(
            "The optimizer of the run in %s may hold the weights to evaluate. Without it, these "
            "are the weights of training. Pass it as optimizer=, or as cfg.optimizer.",
            source,
        )


def evaluate_once(trainer: Experiment) -> tuple[TrainState, AuxiliariesState]:
    """Runs every evaluator on the other run's latest checkpoint."""
    if not trainer.evals:
        raise UserError("An eval-only trainer needs evals.")
    trainer.setup.run(trainer)
    warn_of_cpu_fallback(trainer.sharding)
    check_evaluated_classes(trainer, trainer.evals)
    check_evaluators(trainer.evals, trainer.state_specs)
    source, workdir, specs = source_of(trainer), Workdir(trainer.workdir), trainer.state_specs
    warn_of_training_weights(source, specs)
    state = trainer.init_state(skip_optimizer=True)
    step = int(state.step)
    if need_optimizer(trainer.evals, specs) and jax.tree.leaves(specs.opt_state):
        state = state.replace(opt_state=specs.opt_state)
        state = _loader(source, "opt_state", step=step).transform_after_optimizer(state)
    workdir.lock()
    try:
        workdir.write("config.json", trainer._config_json())
        for name, evaluator in trainer.evals.items():
            with located(f"evals.{name}"), contextlib.closing(evaluator.writer):
                evaluator.writer.rewind(step - 1)
                report_evaluation(name, step, scalars_of(evaluator.evaluate(state, step)))
    finally:
        workdir.unlock()
    return state, AuxiliariesState()
