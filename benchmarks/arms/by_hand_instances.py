"""Hand-written loops around `nnx.jit` and `eqx.filter_jit`, with NumPy indexing and no logging."""

import itertools
import time

import equinox as eqx
import jax
import optax
from flax import nnx

from benchmarks.arms import serve
from benchmarks.arms.instances import equinox_update, instance, nnx_update
from benchmarks.workloads import RATE, shuffled_batches


def build(workload, _steps, style):
    arrays, adam = workload.arrays(), optax.adam(RATE)

    def nnx_losses(model, batches):
        optimizer = nnx.Optimizer(model, adam, wrt=nnx.Param)
        for batch in batches:
            yield nnx_update(model, optimizer, batch)

    def equinox_losses(model, batches):
        opt_state = adam.init(eqx.filter(model, eqx.is_array))
        for batch in batches:
            model, opt_state, loss = equinox_update(model, opt_state, batch, adam)
            yield loss

    def train(steps):
        batches = shuffled_batches(arrays, workload.batch_size)
        losses = (nnx_losses if style == "nnx" else equinox_losses)(
            instance(style, workload), batches
        )
        first = jax.block_until_ready(next(losses))
        start = time.perf_counter()
        *_, last = itertools.islice(losses, steps)
        jax.block_until_ready(last)
        return time.perf_counter() - start, first, last

    return train


serve(build)
