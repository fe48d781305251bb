import json
import math

import flax.linen as nn
import jax
import numpy as np

from kauldron_lite import konfig

with konfig.imports():
    import fractions

    from flax import linen


class Heads(nn.Module):
    heads: dict
    options: dict

    def __call__(self, x):
        return self.heads["a"](x) * self.options["inner"]["scale"]


def test_the_constructor_reads_loaded_json():
    half = fractions.Fraction(1, 2)
    cfg = konfig.ConfigDict(
        sizes=(1, (2, 3)), calls=[half, half], kind=fractions.Fraction, odd={1: math.inf}
    )
    cfg.plain = {"__tuple__": [1]}
    again = konfig.ConfigDict(json.loads(cfg.to_json()))
    assert again == cfg and again.sizes == (1, (2, 3))
    assert again.calls[0] is again.calls[1]


def test_a_resolved_flax_module_with_dicts_is_a_static_argument():
    call = {
        "__qualname__": f"{__name__}:Heads",
        "heads": {"a": linen.Dense(2)},
        "options": {"inner": {"scale": 2.0, "sizes": [1]}},
    }
    model, twin = konfig.resolve(call), konfig.resolve(call)
    assert model == twin and hash(model) == hash(twin)
    assert model.options == {"inner": {"scale": 2.0, "sizes": (1,)}}
    assert type(jax.tree.map(str, model.options)["inner"]) is dict
    init = jax.jit(lambda module: module.init(jax.random.key(0), np.ones(3)), static_argnums=0)
    assert init.eval_shape(model)["params"]["heads_a"]["kernel"].shape == (3, 2)
