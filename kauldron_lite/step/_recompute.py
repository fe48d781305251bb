"""A second program that looks into a step and throws its update away."""

from collections.abc import Sequence
from typing import Any

import jax

from kauldron_lite import kontext
from kauldron_lite._types import Batch
from kauldron_lite.state import AuxiliariesState, Context, TrainState
from kauldron_lite.step._forward import forward
from kauldron_lite.step._train_step import TrainStep


def recompute_context(
    step: TrainStep, state: TrainState, batch: Batch, keys: Sequence[str], *, summaries: bool
) -> tuple[dict[str, Any], AuxiliariesState]:
    """The values at `keys` in the update from `state`, and if asked its summaries."""
    return step._program(_recompute, static_argnums=(2, 3))(state, batch, tuple(keys), summaries)


def full_context(step: TrainStep, state: TrainState, batch: Batch) -> Context:
    """The context of the update from `state`, with every field filled."""
    return step.aux.update_context(step._propose(state, batch).context)


def forward_context(step: TrainStep, state: TrainState, batch: Batch) -> Context:
    """The context after the forward pass alone, which needs no optimizer and no losses."""
    context = Context.from_state_and_batch(state=state, batch=batch)
    rngs = step.rng_streams.train_rngs(state.step)
    with step.sharding.set_global_mesh(), step.precision.apply():
        return step._unchecked(
            lambda: forward(context, model=step.model, rngs=rngs, is_training=True)
        )


def _recompute(
    step: TrainStep, state: TrainState, batch: Batch, keys: tuple[str, ...], summaries: bool
) -> tuple[dict[str, Any], AuxiliariesState]:
    context = step._unchecked(lambda: full_context(step, state, batch))
    aux = context.get_aux_state(return_summaries=summaries)
    values = {key: kontext.get_by_path(context, key) for key in keys}
    if jax.process_count() > 1:  # Every host must be able to read them.
        values = jax.lax.with_sharding_constraint(values, step.sharding.replicated)
    return values, jax.lax.with_sharding_constraint(aux, step.sharding.replicated)
