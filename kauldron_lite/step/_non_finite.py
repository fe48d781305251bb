"""Finds where in a step the numbers stopped being finite."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kauldron_lite import kontext
from kauldron_lite._errors import UserError
from kauldron_lite.sharding import exchange_bytes
from kauldron_lite.state import TrainState
from kauldron_lite.step._precision import is_float
from kauldron_lite.step._probe import Probe
from kauldron_lite.step._recompute import recompute_context
from kauldron_lite.step._train_step import TrainStep


class NonFiniteError(UserError, FloatingPointError):
    """A loss, a gradient or the state became NaN or infinite.

    Args:
        message: What was not finite, and where it began.
        step: The first such step, kept as the attribute `step`.
    """

    def __init__(self, message: str, step: int | None = None) -> None:
        super().__init__(message)
        self.step = step


def non_finite_keys(tree: Any) -> list[str]:
    """The keys of the arrays in `tree` that hold a NaN or an infinity."""
    arrays = {key: x for key, x in kontext.flatten_with_path(tree).items() if is_float(x)}
    if all(map(_is_on_host, arrays.values())):  # NumPy reads them in place, and compiles nothing.
        return [key for key, x in arrays.items() if not np.isfinite(x).all()]
    flags = _each_finite([*arrays.values()]).tolist()
    return [key for key, is_finite in zip(arrays, flags, strict=True) if not is_finite]


def _is_on_host(array: Any) -> bool:
    if not isinstance(array, jax.Array):
        return True
    return array.is_fully_replicated and next(iter(array.devices())).platform == "cpu"


@jax.jit
def _each_finite(arrays: list[jax.Array]) -> jax.Array:
    return jnp.array([_is_finite(array) for array in arrays], bool)


def _is_finite(array: jax.Array) -> jax.Array:
    return jnp.isfinite(array).all()


class Diagnosis:
    """Replays a step that was not finite, to say where it went wrong."""

    def __init__(self, step: TrainStep) -> None:
        self._step = step
        probe = functools.partial(Probe, step, lambda _: True, reduce=_is_finite)
        self._outputs, self._gradients = probe(is_forward=True), probe(is_forward=False)

    def __call__(self, state: TrainState, batch: Any) -> str:
        """A sentence or two on the update from `state`. Every process gets the first one's."""
        inputs = non_finite_keys({"batch": batch, "params": state.params})
        found = f" `{inputs[0]}` was already not finite." if inputs else ""
        return exchange_bytes((self._first_layer(state, batch) + found).encode())[0].decode()

    def _first_layer(self, state: TrainState, batch: Any) -> str:
        # Every host runs every program, although only the first receives the layers' tensors.
        outputs = [layer for layer, ok in self._outputs(state, batch) if not ok]
        gradients = [layer for layer, ok in self._gradients(state, batch) if not ok]
        keys = ("preds", "loss_states", "grads")
        values = recompute_context(self._step, state, batch, keys, summaries=False)[0]
        preds, losses, grads = (non_finite_keys({key: values[key]}) for key in keys)
        if outputs:
            return f"The first layer with a non-finite output is {outputs[0]!r}."
        if found := preds + losses:
            has_labels = any(hasattr(x, "labels") for x in jax.tree.leaves(self._step.aux.losses))
            hint = " Is a label negative, or past the last logit?" * (has_labels and not preds)
            return f"Every layer's output is finite; `{found[0]}` is the first not to be.{hint}"
        if gradients:
            return f"Going backwards, the first non-finite gradient is at layer {gradients[-1]!r}."
        if grads:
            return f"The first non-finite gradient is `{grads[0]}`."
        return "A replay of the step, which rounds differently, stayed finite."
