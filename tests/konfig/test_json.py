import http
import json
import math
import pathlib

import flax.linen as real_nn
import jax.numpy as real_jnp
import numpy as np
import pytest

from kauldron_lite import konfig
from kauldron_lite._errors import UserError

with konfig.imports():
    import jax.numpy as jnp
    import optax
    from flax import linen as nn

    from kauldron_lite import kd


def round_trip(cfg):
    text = cfg.to_json()
    json.loads(text, parse_constant=pytest.fail)
    restored = konfig.ConfigDict.from_json(text)
    assert restored.to_json() == text
    return restored


@pytest.mark.parametrize(
    "value",
    [
        [(), (1,), [2.0, None, True, "é"]],
        {1: "a", (2, 3): "b", None: "c", "1": "d"},
        {"__tuple__": [1]},
        [math.inf, -math.inf, math.nan],
        [real_jnp.float32, real_nn.Dense, int, np.dtype("uint8"), http.HTTPStatus.OK],
        [slice(1, None), ..., frozenset({1}), {2}],
    ],
)
def test_values_keep_their_types(value):
    restored = konfig.resolve(round_trip(konfig.ConfigDict(x=value)), freeze=False)
    assert repr(restored) == repr({"x": value})


def test_the_spelling_is_kauldrons():
    cfg = nn.Dense(np.int64(3), dtype=jnp.float32, name=pathlib.PurePath("a"))
    assert json.loads(cfg.to_json()) == {
        "__qualname__": "flax.linen:Dense",
        "0": 3,
        "dtype": {"__const__": "jax.numpy:float32"},
        "name": "a",
    }


def test_a_long_description_does_not_bury_the_advice():
    cfg = konfig.ConfigDict.from_json(json.dumps({"model": {"__description__": "Layer() " * 999}}))
    with pytest.raises(UserError, match=r"describes it: .{50,120}\. Set it again"):
        konfig.resolve(cfg)


def test_what_cannot_be_saved_fails_only_when_it_is_resolved():
    class Local(real_nn.Module):
        width: int

    cfg = konfig.ConfigDict(head=nn.Dense(2), act=lambda x: x, path=konfig.required(str), width=7)
    cfg.model = Local(cfg.ref.width)
    restored = round_trip(cfg)
    assert "0x" not in cfg.to_json()
    assert konfig.resolve(restored.head) == real_nn.Dense(2)
    with pytest.raises(UserError, match=r"cfg\.act could not be saved as JSON.*<lambda>"):
        konfig.resolve(restored)
    with pytest.raises(UserError, match="width = 7"):
        konfig.resolve(restored.model)
    restored.act = None
    with pytest.raises(UserError, match=r"cfg\.path is required"):
        konfig.resolve(restored)


@pytest.mark.parametrize("text", ['{"a": ', "[1]", '{"a": {"__tuple__": 1}}'])
def test_damaged_json_is_refused(text):
    with pytest.raises(UserError, match="config in JSON"):
        konfig.ConfigDict.from_json(text)


def test_differences():
    def make():
        cfg = konfig.ConfigDict(lr=0.1, sizes=[1, 2], nan=math.nan, act=lambda x: x, old=1)
        cfg.optimizer = optax.adam(cfg.ref.lr)
        cfg.head = nn.Dense(1)
        cfg.chain = kd.optim.named_chain(a=1, b=2)
        return cfg

    cfg = make()
    cfg.chain = kd.optim.named_chain(b=2, a=1)
    cfg.lr, cfg.sizes[1], cfg.head, cfg.new = 0.2, 3, nn.Conv(1), cfg.ref.optimizer
    del cfg.old
    assert konfig.differences(make().to_json(), make().to_json()) == []
    assert konfig.differences(make().to_json(), cfg.to_json()) == [
        ("lr", "0.1", "0.2"),
        ("sizes[1]", "2", "3"),
        ("old", "1", "<not set>"),
        ("optimizer[0]", "0.1", "0.2"),
        ("head", "flax.linen.Dense(1)", "flax.linen.Conv(1)"),
        ("chain", "kd.optim.named_chain(a=1, b=2)", "kd.optim.named_chain(b=2, a=1)"),
        ("new", "<not set>", "optax.adam(0.2)"),
    ]
