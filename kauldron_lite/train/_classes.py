"""Checks that a number means one class in training, in each evaluator and in the run so far."""

from collections.abc import Mapping

from kauldron_lite.data import check_classes, classes_of, keys_of
from kauldron_lite.evals import Evaluator, EvaluatorBase
from kauldron_lite.loop import Workdir
from kauldron_lite.train._experiment import Experiment


def check_resumed_classes(trainer: Experiment, *, has_state: bool) -> None:
    """A state in hand may move on to other data, so then it is only a warning."""
    is_resumed = trainer.checkpointer.latest_step is not None
    if is_resumed and (known := Workdir(trainer.workdir).classes()):
        keys = () if has_state else keys_of([trainer.model, *trainer.train_losses.values()])
        remedy = "Give its loader the classes in batch_classes.json, or use a new workdir."
        check_classes(known, trainer.train_ds, "train_ds", "the run so far", keys, remedy)


def check_evaluated_classes(trainer: Experiment, evaluators: Mapping[str, EvaluatorBase]) -> None:
    """An evaluator that scores other predictions than training does may have other classes too."""
    if not (known := classes_of(trainer.train_ds)):
        return
    trained = keys_of([*trainer.train_losses.values(), *trainer.train_metrics.values()])
    for name, x in evaluators.items():
        keys: set[str] = set()
        if type(x) is Evaluator and not x.model_method:
            scores = [keys_of([score]) for score in (*x.losses.values(), *x.metrics.values())]
            keys = keys_of([x.model]).union(*(k for k in scores if k <= trained or not trained))
        remedy = "Give its loader classes=, with the training data's loader or its classes."
        check_classes(
            known, getattr(x, "ds", None), f"evals.{name}", "the training data", keys, remedy
        )
