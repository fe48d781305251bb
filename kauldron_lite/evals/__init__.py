"""Evaluators, and when they run."""

from kauldron_lite._errors import explain_missing_names
from kauldron_lite._triggers import EveryNEpochs, EveryNSeconds, EveryNSteps, Once
from kauldron_lite.evals._base import EvaluatorBase, FunctionEvaluator
from kauldron_lite.evals._base import as_evaluator as as_evaluator
from kauldron_lite.evals._base import check_evaluators as check_evaluators
from kauldron_lite.evals._base import inline as inline
from kauldron_lite.evals._base import need_optimizer as need_optimizer
from kauldron_lite.evals._base import scalars_of as scalars_of
from kauldron_lite.evals._evaluator import Evaluator
from kauldron_lite.evals._evaluator import observing as observing
from kauldron_lite.evals._strategies import (
    RunStrategy,
    StandaloneEveryCheckpoint,
    StandaloneLastCheckpoint,
)
from kauldron_lite.evals._strategies import Standalone as Standalone
from kauldron_lite.evals._twins import set_twin as set_twin
from kauldron_lite.evals._twins import twin_of as twin_of

__all__ = [
    "Evaluator",
    "EvaluatorBase",
    "EveryNEpochs",
    "EveryNSeconds",
    "EveryNSteps",
    "FunctionEvaluator",
    "Once",
    "RunStrategy",
    "StandaloneEveryCheckpoint",
    "StandaloneLastCheckpoint",
]

__getattr__ = explain_missing_names(__name__)
