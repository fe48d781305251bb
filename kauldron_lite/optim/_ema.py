"""A moving average of the weights, kept in the optimizer's state and used in evaluation."""

import dataclasses
import logging
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from kauldron_lite import kontext
from kauldron_lite._errors import UserError, require_within, suggest
from kauldron_lite.optim._float32 import widened
from kauldron_lite.optim._masks import is_masked
from kauldron_lite.state import InitTransform, TrainState

_log = logging.getLogger(__name__)


class EmaParamsState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    ema_params: Any


def ema_params(
    *, decay: float, debias: bool = True, accumulator_dtype: Any = None
) -> optax.GradientTransformation:
    """Keeps an exponential moving average (EMA) of the weights, in the optimizer's state.

    It averages the weights as they are after each update, so it goes last in a chain.

    Args:
        decay: The fraction of the old average that an update keeps.
        debias: Whether update `n` caps `decay` at `(1 + n) / (10 + n)`, to forget the start sooner.
        accumulator_dtype: The average's type; by default each weight's own, but at least float32.

    Examples:
        >>> optimizer = optax.chain(optax.sgd(1.0), ema_params(decay=0.75, debias=False))
        >>> params, grads = jnp.array(8.0), jnp.array(4.0)
        >>> _, (_, state) = optimizer.update(grads, optimizer.init(params), params)
        >>> float(state.ema_params)  # 0.75 × 8 + 0.25 × 4
        7.0
    """
    require_within("ema_params' decay", decay, 0, 1)
    if accumulator_dtype is not None:
        _check_accumulator(jnp.dtype(accumulator_dtype), decay)

    def init(params: Any) -> EmaParamsState:
        # Copies, since the step donates the weights.
        average = jax.tree.map(lambda weight: jnp.array(weight, accumulator_dtype), widened(params))
        return EmaParamsState(jnp.zeros((), jnp.int32), average)

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        if params is None:
            raise UserError("ema_params needs the weights: call `update(grads, state, params)`.")
        count = optax.safe_increment(state.count)
        keep = jnp.minimum(decay, (1.0 + count) / (10.0 + count)) if debias else decay

        def blend(old: jax.Array, new: jax.Array) -> jax.Array:
            wide = jnp.result_type(old, new, jnp.float32)
            return (keep * old.astype(wide) + (1 - keep) * new.astype(wide)).astype(old.dtype)

        average = jax.tree.map(blend, state.ema_params, optax.apply_updates(params, updates))
        return updates, EmaParamsState(count, average)

    return optax.GradientTransformationExtraArgs(init, update)


def _check_accumulator(dtype: Any, decay: Any) -> None:
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise UserError(f"ema_params' accumulator_dtype must be a type of floats, not {dtype}.")
    if dtype.itemsize < 4 and isinstance(decay, numbers.Real) and 0 < float(decay) < 1:
        _log.warning(
            "ema_params: an average in %s stops moving once it is within about %.2g%% of the "
            "weights. Leave out accumulator_dtype to keep it in float32.",
            *(dtype, 50 * float(jnp.finfo(dtype).eps) / (1 - float(decay))),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class UseEmaParams(InitTransform):
    """An evaluator's `init_transform` that swaps in the average kept by `ema_params`.

    Attributes:
        ema_params_transform: Its path in the optimizer's state, needed only if there are several.
        partial_ok: Whether a weight with no average, such as a frozen one, is used as it is.

    Examples:
        >>> from kauldron_lite import kd
        >>> run = kd.evals.EveryNSteps(1000)
        >>> evals = {"ema": kd.evals.Evaluator(run=run, init_transform=UseEmaParams())}
    """

    ema_params_transform: str | None = None
    partial_ok: bool = False

    def transform(self, state: TrainState) -> TrainState:
        def choose(path: Any, average: Any, weight: Any) -> Any:
            if not is_masked(average):
                return average.astype(weight.dtype)
            if not self.partial_ok:
                raise UserError(
                    f"The weight {kontext.dotted(path)!r} has no average. If it is frozen, use "
                    "UseEmaParams(partial_ok=True)."
                )
            return weight

        averages = self._find(state.opt_state).ema_params
        params = jax.tree.map_with_path(choose, averages, state.params, is_leaf=is_masked)
        return state.replace(params=params)

    def _find(self, opt_state: Any) -> EmaParamsState:
        if opt_state is None:
            raise UserError(
                "UseEmaParams needs the optimizer's state. Make it the `init_transform` of an "
                "evaluator, not of the Trainer."
            )
        nodes = jax.tree.leaves_with_path(opt_state, is_leaf=_is_ema)
        found = {str(kontext.Path.from_jax_path(p)): node for p, node in nodes if _is_ema(node)}
        if not found:
            raise UserError("UseEmaParams needs kd.optim.ema_params at the end of the optimizer.")
        if (path := self.ema_params_transform) is None:
            if len(found) == 1:
                return found.popitem()[1]
            raise UserError(f"Set UseEmaParams.ema_params_transform to one of {list(found)}.")
        if not _is_ema(named := kontext.get_by_path(opt_state, path, default=None)):
            raise UserError(f"The optimizer has no ema_params at {path!r}. {suggest(path, found)}")
        return named


def _is_ema(node: Any) -> bool:
    return isinstance(node, EmaParamsState)
