"""A model of any depth and width, under our trainer and in a hand-written step."""

import functools

import flax.linen as nn
import jax
import numpy as np
import optax

from kauldron_lite import kd


class Deep(nn.Module):
    """Residual dense layers, with two leaves each."""

    layers: int
    x: kd.kontext.Key = "batch.x"

    @nn.compact
    def __call__(self, x):
        for _ in range(self.layers):
            x += nn.relu(nn.Dense(x.shape[-1])(x)) / self.layers
        return x


def data(width):
    return {"x": np.random.default_rng(0).standard_normal((8, width), np.float32)}


def trainer(layers, width, optimizer, **fields):
    return kd.train.Trainer(
        train_ds=kd.data.InMemoryPipeline(loader=functools.partial(data, width), batch_size=8),
        model=Deep(layers),
        optimizer=optimizer,
        train_losses={"l2": kd.losses.L2(preds="preds", targets="batch.x")},
        sharding=kd.sharding.ShardingStrategy(devices=1),
        **fields,
    )


def by_hand(layers, width, optimizer):
    """The functions that make a state and update it."""
    model, x = Deep(layers), data(width)["x"]

    @jax.jit
    def init():
        params = model.init(jax.random.key(0), x)
        return params, optimizer.init(params)

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state, x):
        params, opt_state = state
        loss, grads = jax.value_and_grad(lambda p: ((model.apply(p, x) - x) ** 2).mean())(params)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), loss

    return init, update
