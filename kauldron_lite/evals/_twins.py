"""Lets an evaluator use the programs of an earlier one like it."""

from kauldron_lite._copies import copy_with
from kauldron_lite.evals._base import EvaluatorBase
from kauldron_lite.evals._evaluator import Evaluator
from kauldron_lite.state import RngStreams


def twin_of(evaluator: EvaluatorBase) -> Evaluator | None:
    """A copy with only what its programs read. None if that may be the seed, or anything else."""
    if type(evaluator) is not Evaluator or type(streams := evaluator.rng_streams) is not RngStreams:
        return None
    if any(stream.eval for stream in streams.streams.values()):
        return None
    unset = dict.fromkeys(["run", "writer", "base_cfg", "ds", "init_transform", "_inherited"])
    options = evaluator._jit_options
    return copy_with(evaluator, **unset, rng_streams=RngStreams(seed=0), _jit_options=options)


def set_twin(evaluator: EvaluatorBase, twin: Evaluator) -> None:
    """Has it use the programs of what `twin_of` gave, for itself or for its equal."""
    vars(evaluator).update(_program=twin._program, _loop=twin._loop)
