"""What can be told of a step by shapes alone."""

import logging
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kauldron_lite import kontext
from kauldron_lite._errors import UserError
from kauldron_lite._types import Batch
from kauldron_lite.data import (
    OnPolicyPipeline,
    Pipeline,
    drawn_spec,
    require_batch_size,
    untransformed,
    without_text,
)
from kauldron_lite.external import warn_of_bare_instances
from kauldron_lite.nn import loading_nothing
from kauldron_lite.optim import is_half
from kauldron_lite.state import AuxiliariesState, Context, TrainState, by_tag
from kauldron_lite.step._chunk import equations, traced_attempt
from kauldron_lite.step._numbers import Numbers
from kauldron_lite.step._train_step import Backward, TrainStep
from kauldron_lite.step._trees import outputs_that_vary, specs_of, with_shardings

_log = logging.getLogger(__name__)


def source_spec_of(step: TrainStep, ds: Pipeline) -> Batch:
    """The shapes and types of the first batch, without text and before `batch_transforms`."""
    ds = untransformed(ds)
    if not isinstance(ds, OnPolicyPipeline) or ds.element_spec is not None:
        return specs_of(without_text(ds.element_spec))
    # The weights' shapes follow from a batch, and the batch from the weights.
    params, collections = jax.tree.map(
        lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), step._adapter.guess_variables()
    )
    state = TrainState(step=np.int32(0), params=params, collections=collections, opt_state=None)
    try:
        with step._adapter.returning_zeros():
            spec = specs_of(without_text(drawn_spec(ds, state)))
    except Exception as error:
        raise UserError(
            "The weights' shapes depend on a batch's, and OnPolicyPipeline.make_batch gave no "
            f"batch without real weights ({type(error).__name__}: {error}). Give it an "
            "element_spec, such as {'x': jax.ShapeDtypeStruct((8, 4), 'float32')}."
        ) from error
    require_batch_size(ds, spec)
    return spec


def state_specs_of(step: TrainStep, init: Callable[[], TrainState], batch: Batch) -> TrainState:
    """The shapes, types and shardings of the state that `init` makes."""
    with loading_nothing():
        state = jax.eval_shape(init)
    return with_shardings(state, step._shardings(state, batch))


def row_specs(step: TrainStep, state: TrainState, batch: Batch) -> AuxiliariesState:
    """The shapes and types of the states of the train losses and metrics."""
    return traced_attempt(step, state, batch).out_info[-1].metrics.aux


def require_losses(step: TrainStep) -> None:
    """Refuses a plain step with nothing to minimise."""
    if not (step.aux.losses or step._is_customised):
        raise UserError("train_losses is empty. Add one, such as {'l2': kd.losses.L2(...)}.")


def warn_of_lost_updates(step: TrainStep, state: TrainState) -> None:
    """Warns of a loss that reads only the data, and of weights that will not train as meant."""
    for tag, loss in by_tag("losses", step.aux.losses).items():
        keys = set(jax.tree.leaves(kontext.get_keypaths(loss))) - {"step"}
        if keys and all(re.match(r"batch\b", str(key)) for key in keys):
            _log.warning("%s reads only the batch, so it trains nothing. Give it `preds`.", tag)
    warn_of_bare_instances(step.model)
    if any(jnp.issubdtype(x.dtype, jnp.complexfloating) for x in jax.tree.leaves(state.params)):
        _log.warning(
            "The model has complex weights, whose imaginary parts go uphill unless the optimizer "
            "conjugates the gradients. Start its chain with "
            "optax.stateless_with_tree_map(lambda grad, _: grad.conj())."
        )
    if not any(map(is_half, jax.tree.leaves(state.params))):
        return
    is_trained = kontext.flatten_with_path(trained_weights(step, state), prefix="params")
    for key, spec in kontext.flatten_with_path(state.params, prefix="params").items():
        if is_half(spec) and is_trained.get(key):
            _log.warning(
                "`%s` is trained in %s, where an update below about 1/%d of a weight is rounded "
                "away. Unless it is frozen, keep it in float32: precision=%r without param_dtype "
                "does.",
                *(key, spec.dtype, 2 / float(jnp.finfo(spec.dtype).eps), str(spec.dtype)),
            )
            return


def trained_weights(step: TrainStep, state: TrainState) -> Any:
    """For each weight, whether the optimizer may move it. None if a subclass makes the update."""
    if step._is_customised:
        return None
    step = step._beside(state.params)
    if state.opt_state is None:
        state = jax.eval_shape(step._init_optimizer, state)
    return outputs_that_vary(step._optimize_without_model, state.params, state, 0.0)[0]


def require_backward(step: TrainStep, state: TrainState, batch: Batch) -> None:
    """Refuses a `_step` that takes its own gradients beside settings that `backward` applies."""
    settings = {
        "num_microbatches": step.num_microbatches > 1,
        "on_backward": bool(step.backward_hooks),
        "float16": state.loss_scale is not None,
    }
    if not step._is_customised or not any(settings.values()):
        return
    calls: list[None] = []

    def note_call(backward: Backward, context: Context) -> Any:
        calls.append(None)
        return backward(context)

    spy = step._with(backward_hooks=(note_call, *step.backward_hooks), _numbers=Numbers())
    equations(spy, state, batch)
    if not calls:
        ignored = " and ".join(name for name, is_set in settings.items() if is_set)
        raise UserError(
            f"{type(step).__name__} would ignore {ignored}. "
            "Take its gradients with `self.backward(context, loss_scale=state.loss_scale)`."
        )
