"""The workloads' MLP as an NNX or Equinox instance, and the update that each library teaches."""

import itertools

import equinox as eqx
import jax
import optax
from flax import nnx


class NnxMlp(nnx.Module):
    def __init__(self, sizes):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List(nnx.Linear(*pair, rngs=rngs) for pair in itertools.pairwise(sizes))

    def __call__(self, x):
        x = x.reshape(len(x), -1) / 255
        for layer in self.layers[:-1]:
            x = nnx.relu(layer(x))
        return {"logits": self.layers[-1](x)}


class EquinoxMlp(eqx.Module):
    mlp: eqx.nn.MLP

    def __init__(self, sizes):
        self.mlp = eqx.nn.MLP(sizes[0], sizes[-1], sizes[1], len(sizes) - 2, key=jax.random.key(0))

    def __call__(self, x):
        return {"logits": self.mlp(x.ravel() / 255)}


def instance(style, workload):
    sizes = workload.arrays()["x"][0].size, *workload.widths, 10
    return {"equinox": EquinoxMlp, "nnx": NnxMlp}[style](sizes)


def xent(call, batch):
    logits = call(batch["x"])["logits"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()


@nnx.jit
def nnx_update(model, optimizer, batch):
    loss, grads = nnx.value_and_grad(xent)(model, batch)
    optimizer.update(model, grads)
    return loss


@eqx.filter_jit(donate="all")
def equinox_update(model, opt_state, batch, optimizer):
    loss, grads = eqx.filter_value_and_grad(lambda model: xent(jax.vmap(model), batch))(model)
    updates, opt_state = optimizer.update(grads, opt_state)
    return eqx.apply_updates(model, updates), opt_state, loss
