"""One network, with the same starting weights, in each of the four styles.

hidden -> tanh -> dropout -> first -> second (tied to first) -> a bare `@ mix` -> head. With
`stateful`, it keeps a running mean of the hidden units, which evaluation subtracts.
"""

from collections.abc import Callable

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from kauldron_lite import kd
from tests import toys

STYLES = ("equinox", "functional", "linen", "nnx")
WITH_LAYERS = ("equinox", "linen", "nnx")

_rng = np.random.default_rng(0)
_SIZES = {"hidden": (4, 8), "first": (8, 8), "head": (8, 3)}
WEIGHTS = {
    name: {"kernel": _rng.normal(0, 0.4, size), "bias": _rng.normal(0, 0.1, size[1])}
    for name, size in _SIZES.items()
} | {"mix": _rng.normal(0, 0.4, (8, 8))}
WEIGHTS = jax.tree.map(np.float32, WEIGHTS)


def dense(layer, x):
    return x @ layer["kernel"] + layer["bias"]


def encode(params, x):
    return jnp.tanh(dense(params["hidden"], x))


def decode(params, h):
    h = dense(params["first"], dense(params["first"], h))
    return {"logits": dense(params["head"], h @ params["mix"])}


class Functions(kd.nn.Functional):
    def encode(self, params, x, **_):
        return encode(params, x)


def functional(rate, stateful):
    def apply(params, x, *, train, key, mean=None):
        h = encode(params, x)
        if train:
            mean = None if mean is None else 0.5 * mean + 0.5 * h.mean(0)
            h = h * jax.random.bernoulli(key, 1 - rate, h.shape) / (1 - rate)
        elif mean is not None:
            h -= mean
        return decode(params, h) if mean is None else (decode(params, h), {"mean": mean})

    def with_state(params, state, x, *, train, key):
        return apply(params, x, train=train, key=key, mean=state["mean"])

    if stateful:
        model = Functions(lambda key, x: (WEIGHTS, {"mean": jnp.zeros(8)}), with_state, True)
    else:
        model = Functions(lambda key, x: WEIGHTS, apply)
    return kd.nn.ExternalModule(model=model, keys="batch.x", train_kwarg_name="train")


class Linen(nn.Module):
    rate: float
    stateful: bool
    activation: Callable = jnp.tanh

    def setup(self):
        for name, layer in WEIGHTS.items():
            if name != "mix":
                inits = {f"{k}_init": lambda *_, x=x: jnp.asarray(x) for k, x in layer.items()}
                setattr(self, name, nn.Dense(len(layer["bias"]), **inits))
        self.mix = self.param("mix", lambda _: jnp.asarray(WEIGHTS["mix"]))
        self.dropout = nn.Dropout(self.rate)
        if self.stateful:
            self.mean = self.variable("batch_stats", "mean", jnp.zeros, 8)

    def encode(self, x, train=False):
        return self.activation(self.hidden(x))

    def __call__(self, x, train):
        h = self.encode(x)
        if self.stateful and not train:
            h -= self.mean.value
        elif self.stateful and not self.is_initializing():
            self.mean.value = 0.5 * self.mean.value + 0.5 * h.mean(0)
        h = self.first(self.first(self.dropout(h, deterministic=not train)))
        return {"logits": self.head(h @ self.mix)}


def linen(rate, stateful):
    model = Linen(rate, stateful)
    return kd.nn.ExternalModule(model=model, keys="batch.x", train_kwarg_name="train")


class Nnx(nnx.Module):
    def __init__(self, rate, stateful):
        for name, size in _SIZES.items():
            inits = {f"{k}_init": nnx.initializers.zeros for k in ("kernel", "bias")}
            setattr(self, name, layer := nnx.Linear(*size, **inits, rngs=nnx.Rngs(0)))
            for part, value in WEIGHTS[name].items():
                setattr(layer, part, nnx.Param(jnp.asarray(value)))
        self.second, self.activation = self.first, jnp.tanh
        self.mix = nnx.Param(jnp.asarray(WEIGHTS["mix"]))
        self.dropout = nnx.Dropout(rate, rngs=nnx.Rngs(0))
        self.mean = nnx.BatchStat(jnp.zeros(8)) if stateful else None

    def encode(self, x):
        return self.activation(self.hidden(x))

    def __call__(self, x):
        h = self.encode(x)
        if self.mean is not None and self.dropout.deterministic:
            h -= self.mean[...]
        elif self.mean is not None:
            self.mean[...] = 0.5 * self.mean[...] + 0.5 * h.mean(0)
        return {"logits": self.head(self.second(self.first(self.dropout(h))) @ self.mix[...])}


def linear(name):
    layer = eqx.nn.Linear(*_SIZES[name], key=jax.random.key(0))
    values = jnp.asarray(WEIGHTS[name]["kernel"].T), jnp.asarray(WEIGHTS[name]["bias"])
    return eqx.tree_at(lambda x: (x.weight, x.bias), layer, values)


class Equinox(eqx.Module):
    hidden: eqx.nn.Linear
    tied: eqx.nn.Shared
    head: eqx.nn.Linear
    mix: jax.Array
    dropout: eqx.nn.Dropout
    activation: Callable
    mean: eqx.nn.StateIndex | None

    def __init__(self, rate, stateful):
        self.hidden, self.head, self.mix = (
            linear("hidden"),
            linear("head"),
            jnp.asarray(WEIGHTS["mix"]),
        )
        layers = {"first": linear("first"), "second": linear("first")}
        self.tied = eqx.nn.Shared(layers, lambda x: x["second"], lambda x: x["first"])
        self.dropout, self.activation = eqx.nn.Dropout(rate), jnp.tanh
        self.mean = eqx.nn.StateIndex(jnp.zeros(8)) if stateful else None

    def encode(self, x):
        return self.activation(self.hidden(x))

    def __call__(self, x, state=None, *, key=None):
        h, tied = self.encode(x), self.tied()
        if state is not None and self.dropout.inference:
            h -= state.get(self.mean)
        elif state is not None:
            mean = 0.5 * state.get(self.mean) + 0.5 * jax.lax.pmean(h, "batch")
            state = state.set(self.mean, mean)
        h = tied["second"](tied["first"](self.dropout(h, key=key)))
        output = {"logits": self.head(h @ self.mix)}
        return output if state is None else (output, state)


def equinox(rate, stateful):
    model, state = eqx.nn.make_with_state(Equinox)(rate, stateful)
    return kd.nn.ExternalModule(
        model, "batch.x", per_example=True, state=state if stateful else None
    )


def make(style, *, rate=0.0, stateful=False):
    if style == "nnx":
        return kd.nn.ExternalModule(model=Nnx(rate, stateful), keys="batch.x")
    return {"equinox": equinox, "functional": functional, "linen": linen}[style](rate, stateful)


def trainer(style, *, rate=0.0, stateful=False, **fields):
    """On the blobs in their order."""
    defaults = {"model": make(style, rate=rate, stateful=stateful), "train_ds": toys.pipeline()}
    return toys.trainer(**defaults | {"num_train_steps": 3} | fields)


def plain(params):
    """The weights of any style, laid out as `WEIGHTS` is."""
    params = dict(params)
    params |= params.pop("tied", {"pytree": {}})["pytree"]
    for name in _SIZES:
        if "weight" in params[name]:
            params[name] = {"kernel": params[name]["weight"].T, "bias": params[name]["bias"]}
    return params
