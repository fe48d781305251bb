"""Lets a step use the traces of an earlier one, from which it differs only in numbers."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp

from kauldron_lite._copies import copy_with
from kauldron_lite._types import Batch
from kauldron_lite.state import NoopTransform, RngStreams, TrainState, by_tag
from kauldron_lite.step._chunk import traced_attempt
from kauldron_lite.step._gauges import gauges
from kauldron_lite.step._numbers import NUMBERS, Lifter, Numbers
from kauldron_lite.step._structure import structure_of
from kauldron_lite.step._train_step import TrainStep
from kauldron_lite.step._trees import specs_of


def twin_of(step: TrainStep) -> TrainStep | None:
    """`step` without its seed, optimizer and schedules. None if they may reach its other parts."""
    if type(step) is not TrainStep or step._seed is None or step.backward_hooks:
        return None
    streams = RngStreams(step.rng_streams.stream_overwrites, seed=0)
    bare = step._with(init_transform=NoopTransform(), _inherited={}, _twin=None)
    return bare._with(rng_streams=streams, optimizer=None, schedules={})


def set_twin(step: TrainStep, twin: TrainStep) -> None:
    """Has it use the programs of what `twin_of` gave, for itself or for its equal."""
    vars(step)["_twin"] = twin


def with_earlier_traces(step: TrainStep, state: TrainState, batch: Batch) -> TrainStep:
    """For a `ChunkProgram`: a copy with its own numbers, and the programs of the last step like it.

    Only the functions whose numbers are arguments are traced. If they do what that step's did, with
    the numbers in the same places, then so would the whole.
    """
    if step._twin is None:
        return step
    own = step._with(_numbers=Numbers(), init_transform=NoopTransform(), _inherited={})
    if (key := _trace_numbers(own, state)) is None:
        return step
    last_key, programs = step._twin._programs.get(with_earlier_traces, (None, None))
    if key == last_key:
        return copy_with(own, _programs=programs)
    count = len(own._numbers)
    traced_attempt(own, state, batch)
    if len(own._numbers) == count:  # Or else the next step would lack some.
        step._twin._programs[with_earlier_traces] = key, own._programs
    return own


def _trace_numbers(step: TrainStep, state: TrainState) -> Hashable | None:
    """Fills in the step's numbers in the order of an update, and tells what is done with them."""

    def run(state: TrainState, numbers: jax.Array) -> object:
        with Lifter(step._numbers, numbers) as lifter:
            own = step._lifted(lifter)._beside(state.params)
            with step.sharding.set_global_mesh(), step.precision.apply():
                rngs = own.rng_streams.train_rngs(state.step)
                weights = [
                    lifter.function(loss.get_weight, tag)(step=state.step)
                    for tag, loss in by_tag("losses", step.aux.losses).items()
                ]
                updates, opt_state = own._optimize(state.params, state, jnp.zeros((), "float32"))
            new = state.replace(opt_state=opt_state)
            return rngs, weights, updates, new, lifter.function(gauges)(step.schedules, state, new)

    try:
        traced, outputs = jax.make_jaxpr(run, return_shape=True)(specs_of(state), NUMBERS)
    except Exception:  # The optimizer runs the model, or the whole trace will tell what is wrong.
        return None
    structure = structure_of(traced)
    return structure and (structure, jax.tree.structure(outputs))
