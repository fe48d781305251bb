"""Brings the outputs of a model's layers, and the gradients at them, to the host.

Tensors leave through `jax.debug.callback`, the one way out of `remat`, `scan`, `jit` and `vmap`
alike. Outputs come from a pass that is not differentiated, so that `remat` does not repeat them.
"""

import collections
import functools
import itertools
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from kauldron_lite.external import LayerCall
from kauldron_lite.state import Context, TrainState
from kauldron_lite.step._gradients import scan_forward
from kauldron_lite.step._linen import watch_layers
from kauldron_lite.step._precision import is_float
from kauldron_lite.step._train_step import TrainStep


class LayerTensor(NamedTuple):
    """One tensor of one call of a layer."""

    layer: str
    value: np.ndarray


class Probe:
    """Watches the layers of a step in one direction.

    Args:
        step: The step whose model is watched.
        selects: Whether to watch the layer at a dotted path.
        is_forward: Outputs, or else the gradients of the total loss at the outputs.
        reduce: What to make of each tensor on the device, before it travels.

    Attributes:
        layers: The path of every layer, once the probe has been traced.
        yielding: Those selected layers that give a tensor.
    """

    def __init__(
        self,
        step: TrainStep,
        selects: Callable[[str], Any],
        *,
        is_forward: bool,
        reduce: Callable[[jax.Array], jax.Array] = lambda tensor: tensor,
    ) -> None:
        self._step, self._selects = step, selects
        self._is_forward, self._reduce = is_forward, reduce
        self.layers: set[str] = set()
        self.yielding: set[str] = set()
        self._sites: list[str] = []  # The layer at each place in the traced code.
        self._open: list[tuple[str, ...]] = []
        self._arrived: dict[int, list[np.ndarray]] = collections.defaultdict(list)
        self.program = jax.jit(functools.partial(step._unchecked, self._run))

    def __call__(self, state: TrainState, batch: Any) -> list[LayerTensor]:
        """The tensors of the update from `state`, in the order of the forward pass."""
        jax.block_until_ready(self.program(state, batch))
        jax.effects_barrier()
        arrived, self._arrived = self._arrived, collections.defaultdict(list)
        is_split = jax.eval_shape(self._step._microbatches, batch) is not None
        tensors = list(self._in_order(arrived, self._step.num_microbatches if is_split else 1))
        if self._is_forward or state.loss_scale is None:
            return tensors
        scale = np.float32(state.loss_scale.scale)
        return [LayerTensor(layer, x / scale if is_float(x) else x) for layer, x in tensors]

    def _run(self, state: TrainState, batch: Any) -> jax.Array:
        step = self._step
        context = Context.from_state_and_batch(state=state, batch=batch)
        with step.sharding.set_global_mesh(), watch_layers(self._tap, self), step.precision.apply():
            if not self._is_forward:
                step._gradients(context, state.loss_scale)
            elif (microbatches := step._microbatches(batch)) is not None:
                scan_forward(step._forward, context, microbatches)
            else:
                step._forward(context, None)
        return state.step

    def _tap(self, call: LayerCall) -> Any:
        path = call.path
        if call.method != "__call__" or not path or path in self._open[-1:]:
            return call.run()  # Such as the model itself, or a `super().__call__`.
        self._open.append(path)
        try:
            output = call.run()
        finally:
            self._open.pop()
        self.layers.add(layer := ".".join(path))
        if not self._selects(layer) or (self._is_forward and _is_dry_run_of_scan()):
            return output
        return jax.tree.map(functools.partial(self._watch, layer), output)

    def _watch(self, layer: str, tensor: Any) -> Any:
        if not isinstance(tensor, jax.Array):
            return tensor
        site = len(self._sites)
        self._sites.append(layer)

        @jax.custom_batching.custom_vmap
        def send(value: jax.Array) -> tuple[()]:
            self.yielding.add(layer)
            replicated = self._step.sharding.replicated
            whole = jax.lax.with_sharding_constraint(self._reduce(value), replicated)
            jax.debug.callback(functools.partial(self._receive, site), whole)
            return ()

        # By default a mapped callback runs once an example. Send the whole tensor instead.
        send.def_vmap(lambda _size, _is_mapped, value: (send(value), ()))

        def send_gradient(_: None, gradient: jax.Array) -> tuple[jax.Array]:
            send(jax.lax.stop_gradient(gradient))
            return (gradient,)

        if self._is_forward:
            send(jax.lax.stop_gradient(tensor))
            return tensor
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), send_gradient)
        return identity(tensor) if is_float(tensor) else tensor

    def _receive(self, site: int, value: Any) -> None:
        self._arrived[site].append(np.array(value))

    def _in_order(self, arrived: dict[int, list[Any]], microbatches: int) -> Iterator[LayerTensor]:
        """Callbacks are unordered, except that each site reports a loop's turns in sequence."""
        for microbatch in range(microbatches):
            # Neighbouring sites that reported equally often are the body of one loop.
            for count, group in itertools.groupby(sorted(arrived), lambda s: len(arrived[s])):
                turns = range(*(count // microbatches * (microbatch + end) for end in (0, 1)))
                for turn, site in itertools.product(turns[:: 1 if self._is_forward else -1], group):
                    yield LayerTensor(self._sites[site], arrived[site][turn])


def _is_dry_run_of_scan() -> bool:
    """Whether `nn.scan` is tracing its body only to find what is constant in it.

    Flax 0.12.12 refuses a callback in that trace, and 0.12.8 runs one on a constant once too
    often. Flax has no public way to tell, so tests/step/test_probe.py holds it to these names.
    """
    return any(
        frame.f_globals.get("__name__") == "flax.core.axes_scan" and frame.f_locals.get("init_mode")
        for frame, _ in traceback.walk_stack(None)
    )
