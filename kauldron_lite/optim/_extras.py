"""The arguments that some optimizers take beside the gradients, their state and the weights.

Optax's wrappers hide what their parts take, and some parts refuse what they do not know. So an
optimizer is called with the loss alone, and again with whatever its error asks for. That happens
while the step is traced, and most optimizers are called once.
"""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax import contrib

from kauldron_lite._errors import UserError
from kauldron_lite._types import Params, PyTree
from kauldron_lite.optim._masks import is_masked
from kauldron_lite.optim._states import states_in
from kauldron_lite.state import TrainState

# The gradients and the loss at other weights, on the step's batch and with its random keys.
Rerun = Callable[[Params], tuple[Params, jax.Array]]
Update = Callable[..., tuple[Params, PyTree]]

RERUN_NAME = "rerun_model"  # Of the `jax.jit` around the model, in an optimizer's jaxpr.
_EXTRAS = ("value", "grad", "value_fn", "grad_fn", "obj_fn")
# How Python and Optax word it.
_MISSING = re.compile(r"required [\w-]+ arguments?: .*|\w+ must be provided")
_UNKNOWN = re.compile(r"nexpected keyword argument(?: '\w+'|s .*\[.*\])")


def update_with_extras(
    update: Update, grads: Params, state: TrainState, loss: Any, rerun: Rerun | None
) -> tuple[Params, PyTree]:
    """Calls an optimizer's `update` with the extra arguments that it takes.

    Args:
        update: That of a transformation.
        grads: The gradients at `state.params`.
        state: The state before the update.
        loss: The loss at `state.params`.
        rerun: For an optimizer that tries other weights. With None, such a one is refused.
    """
    if states_in(state.opt_state, contrib.DifferentiallyPrivateAggregateState):
        raise UserError(
            "The optimizer needs a gradient for each example, as dpsgd does, but the step has one "
            "for the batch. Take them with jax.vmap in the `_step` of a kd.train.TrainStep."
        )
    loss_at = _loss_function(state, rerun)

    def value_fn(params: Params, *, grad_fn: Any = None, obj_fn: Any = None) -> jax.Array:
        return loss_at(params)  # A line search refuses the arguments that this does not take.

    offers = {"value": loss, "grad": grads, "value_fn": value_fn, "obj_fn": loss_at}
    offers["grad_fn"] = lambda params, _=None: jax.grad(loss_at)(params)
    names, tried = {"value", *(offers.keys() & _parameters(update))}, []
    while True:
        tried.append(names)
        try:
            return update(grads, state.opt_state, state.params, **{x: offers[x] for x in names})
        except (TypeError, ValueError) as error:
            missing, unknown = _named(_MISSING, error), _named(_UNKNOWN, error) & names
            if not (missing or unknown):
                if "grad" in names and states_in(state.opt_state, optax.MaskedState):
                    error.add_note("Under a mask, a line search needs kd.optim.partial_updates.")
                raise
            names = (names | missing) - unknown
            if names in tried or missing - offers.keys():
                raise UserError(_why_not(missing, unknown, tried)) from error


def dropping_unknown_extras(update: Update) -> Update:
    """`update`, which passes over those of the trainer's extra arguments that it does not take."""
    parameters = _parameters(update)
    if any(x.kind is x.VAR_KEYWORD for x in parameters.values()):
        return update

    @functools.wraps(update)
    def tolerant(*args: Any, **extra: Any) -> tuple[Params, PyTree]:
        return update(
            *args, **{k: x for k, x in extra.items() if k in parameters or k not in _EXTRAS}
        )

    return tolerant


def _parameters(update: Update) -> dict[str, inspect.Parameter]:
    """Those that can be extra arguments: a function may well call its gradients `grad`."""
    parameters = inspect.signature(update).parameters.items()
    return {k: x for i, (k, x) in enumerate(parameters) if i > 2 or x.kind >= x.KEYWORD_ONLY}


def _named(pattern: re.Pattern[str], error: Exception) -> set[str]:
    """The arguments that an error of this kind speaks of."""
    text = match[0] if (match := pattern.search(str(error))) else ""
    names = set(re.findall(r"(?<=')\w+(?=')|\w+(?= must be)", text))
    return names if "keyword-only" in text else names & set(_EXTRAS)


def _why_not(missing: set[str], unknown: set[str], tried: list[set[str]]) -> str:
    def listed(names: Any) -> str:
        return ", ".join(f"`{name}`" for name in sorted(names))

    if foreign := missing - set(_EXTRAS):
        return (
            f"The optimizer needs {listed(foreign)}, but the trainer has only {listed(_EXTRAS)}. "
            "Pass it in the `_step` of a kd.train.TrainStep."
        )
    if missing and missing <= tried[-1]:
        return (
            f"A part of the optimizer needs {listed(missing)}, which its wrapper does not pass "
            "on. lookahead and sam never do, nor does MultiSteps inside optax.chain."
        )
    return (
        f"One part of the optimizer needs {listed(missing | unknown)}, which another rejects. "
        "kd.optim.named_chain passes each part only what it accepts."
    )


def _loss_function(state: TrainState, rerun: Rerun | None) -> Callable[[Params], jax.Array]:
    """The loss as a function of the weights. Its derivative is the step's own gradient.

    So microbatches save their memory here too, and `on_backward` applies.
    """

    def rerun_model(params: Params) -> tuple[Params, jax.Array]:
        if rerun is None:
            raise UserError(
                "The optimizer runs the model at other weights, which a `_step` of your own must "
                "arrange: call `self.optimizer.update` with a `value_fn` or a `grad_fn`."
            )
        if state.loss_scale is not None:
            raise UserError(
                "The optimizer runs the model at other weights, where an overflow of float16 "
                "would go unnoticed. Use precision='bfloat16'."
            )
        return rerun(params)

    def run(params: Params) -> tuple[Params, jax.Array]:
        def complete(given: Any, own: Any) -> Any:  # A mask hides some, and 16 bits are widened.
            return own if is_masked(given) else given.astype(own.dtype)

        return jitted()(jax.tree.map(complete, params, state.params, is_leaf=is_masked))

    jitted = functools.cache(lambda: jax.jit(rerun_model))

    @jax.custom_jvp
    def value_fn(params: Params) -> jax.Array:
        return run(params)[1]

    @value_fn.defjvp
    def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        grads, loss = run(*primals)
        slopes = jax.tree.map(_slope, *tangents, grads, is_leaf=is_masked)
        return loss, sum(jax.tree.leaves(slopes), jnp.zeros_like(loss)).astype(loss.dtype)

    return value_fn


def _slope(tangent: Any, grad: Any) -> jax.Array | None:
    if is_masked(tangent) or tangent.dtype == jax.dtypes.float0:
        return None
    return jnp.sum(grad.astype(tangent.dtype) * tangent).real
