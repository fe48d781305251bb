"""What a compiled step holds at its peak, in MB, beside a hand-written step."""

import jax
import optax

from benchmarks import deep
from kauldron_lite import kd
from kauldron_lite.inspect._compiled import compile_step

LAYERS, WIDTH = 8, 1024


def megabytes(compiled):
    x = compiled.memory_analysis()
    held = x.argument_size_in_bytes + x.output_size_in_bytes - x.alias_size_in_bytes
    return (held + x.temp_size_in_bytes) / 1e6


def beside_hand_written(optimizer) -> dict[str, float]:
    init, update = deep.by_hand(LAYERS, WIDTH, optimizer)
    theirs = update.lower(jax.eval_shape(init), deep.data(WIDTH)["x"])
    ours = compile_step(deep.trainer(LAYERS, WIDTH, optimizer))
    return {"ours": ours.total / 1e6, "hand-written": megabytes(theirs.compile())}


def measure() -> dict[str, float]:
    return beside_hand_written(optax.adam(1e-3))


def with_ema() -> dict[str, float]:
    return beside_hand_written(optax.chain(optax.adam(1e-3), kd.optim.ema_params(decay=0.99)))


def with_clipping() -> dict[str, float]:
    return beside_hand_written(optax.chain(optax.clip_by_global_norm(1), optax.adam(1e-3)))
