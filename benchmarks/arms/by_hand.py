"""A hand-written loop: `jit` with donation, NumPy indexing, and no logging."""

import functools
import time

import jax
import optax

from benchmarks.arms import serve
from benchmarks.arms.flax_models import loss_of, model_and_optimizer
from benchmarks.workloads import shuffled_batches


def build(workload, _steps):
    model, optimizer = model_and_optimizer(workload)
    arrays, size = workload.arrays(), workload.batch_size

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(params, opt_state, batch):
        loss, grads = jax.value_and_grad(functools.partial(loss_of, model))(params, batch)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    batches = functools.partial(shuffled_batches, arrays, size)
    init = jax.jit(model.init)

    def train(steps):
        params = init(jax.random.key(0), next(batches()))["params"]
        opt_state = jax.block_until_ready(optimizer.init(params))
        start, first = time.perf_counter(), None
        for _, batch in zip(range(steps), batches(), strict=False):
            params, opt_state, loss = update(params, opt_state, batch)
            first = loss if first is None else first
        jax.block_until_ready(params)
        return time.perf_counter() - start, first, loss

    return train


serve(build)
