"""The seconds to trace and compile the step of a model with 2,000 leaves."""

import time

import jax
import optax

from benchmarks import deep
from kauldron_lite.inspect._compiled import lower_step

LAYERS, WIDTH = 1000, 256


def measure(layers=LAYERS) -> dict[str, float]:
    """Each arm starts from its model's code, and so also traces the state's shapes."""
    jax.config.update("jax_enable_compilation_cache", False)
    optimizer = optax.adam(1e-3)

    def ours(layers):
        return lower_step(deep.trainer(layers, WIDTH, optimizer))

    def by_hand(layers):
        init, update = deep.by_hand(layers, WIDTH, optimizer)
        return update.lower(jax.eval_shape(init), deep.data(WIDTH)["x"])

    seconds = {}
    for name, lower in {"ours": ours, "hand-written": by_hand}.items():
        lower(1).compile()  # Imports are no part of it.
        start = time.perf_counter()
        lower(layers).compile()
        seconds[name] = time.perf_counter() - start
    return seconds
