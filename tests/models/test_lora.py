import functools

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import traverse_util

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from tests import toys
from tests.models import gpt2s

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
FROZEN = kd.optim.partial_updates(optax.adamw(0.02), mask=kd.optim.select("lora"))


class Rectified(nn.Dense):
    def __call__(self, x):
        return nn.relu(super().__call__(x))


class Turn(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.tanh(nn.Dense(4)(x)), None


class Awkward(nn.Module):
    """Reaches a dense layer in each way that Flax has."""

    model: nn.Module

    @nn.compact
    def __call__(self, x):
        twice = nn.Dense(4, name="twice")
        x = twice(inputs=twice(self.model(x)))
        x = nn.MultiHeadDotProductAttention(2, name="attention")(x)
        x = nn.jit(nn.Dense)(4, name="jitted")(nn.remat(Rectified)(4, name="remat")(x))
        turns = nn.scan(Turn, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        return nn.DenseGeneral(2, axis=(2, 1), name="general")(turns(name="scan")(x, None)[0])


def random_weights(model, x):
    rng, specs = np.random.default_rng(1), jax.eval_shape(model.init, jax.random.key(0), x)
    return jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape).astype(x.dtype), specs["params"])


def paths(tree):
    return set(traverse_util.flatten_dict(tree, sep="."))


def test_an_adapter_adds_its_scaled_product():
    model = kd.nn.Lora(nn.Sequential([nn.Dense(5)]), layers="layers_0", rank=2, alpha=6)
    params = random_weights(model, X)
    dense, lora = params["layers_0"], params["layers_0"]["lora"]
    expected = X @ dense["kernel"] + dense["bias"] + 3 * X @ lora["a"] @ lora["b"]
    toys.assert_close(jax.jit(model.apply)({"params": params}, X), expected)


def test_it_starts_as_the_model_with_the_same_weights():
    inner = kd.nn.Mlp(hidden_sizes=(3,))
    model = kd.nn.Lora(inner, layers="head")
    preds, variables = jax.jit(model.init_with_output)(jax.random.key(0), X)
    assert variables["params"]["head"].pop("lora")["a"].all()
    toys.assert_same_bits((preds, variables), jax.jit(inner.init_with_output)(jax.random.key(0), X))


def test_merged_weights_give_the_same_output_through_every_kind_of_layer():
    inner = Awkward(nn.Sequential([nn.Dense(4)]))
    model = kd.nn.Lora(inner, layers=".*", rank=2, alpha=1)
    plain, params = random_weights(inner, X), random_weights(model, X)
    kernels = [path.removesuffix("kernel") for path in paths(plain) if path.endswith("kernel")]
    assert paths(params) - paths(plain) == {f"{k}lora.{name}" for k in kernels for name in "ab"}
    merged = jax.jit(inner.apply)({"params": model.merge(params)}, X)
    toys.assert_close(jax.jit(model.apply)({"params": params}, X), merged)


def test_a_model_without_keys_still_gets_the_whole_batch():
    class Keyless(nn.Module):
        @nn.compact
        def __call__(self, batch):
            return {"logits": nn.Dense(3, name="head")(batch["x"])}

    trainer = toys.trainer(model=kd.nn.Lora(Keyless(), layers="head"))
    assert trainer.state_specs.params["head"]["lora"]["a"].shape == (4, 8)


def test_only_the_adapters_move_or_have_optimizer_state():
    trainer = toys.trainer(model=kd.nn.Lora(toys.Mlp(), layers="hidden"), optimizer=FROZEN)
    before, (after, _) = jax.device_get(trainer.init_state().params), trainer.train()
    assert sum(x.size for x in jax.tree.leaves(after.opt_state)) == 1 + 2 * (4 * 8 + 8 * 8)
    assert not before["hidden"].pop("lora")["b"].any()
    assert after.params["hidden"].pop("lora")["b"].all()
    toys.assert_same_bits(after.params, before)


def test_frozen_weights_cost_no_gradient():
    width, batch = 256, 128
    inner = kd.nn.Mlp((width,) * 3, num_classes=3, inputs="batch.x")
    data = {"x": np.ones((batch, width), np.float32), "label": np.zeros(batch, np.int32)}
    model = kd.nn.Lora(inner, layers="hidden_.", rank=1)
    trainer = toys.trainer(model=model, optimizer=FROZEN, train_ds=toys.pipeline(data, batch))
    program = jax.jit(trainer.trainstep.step).lower(trainer.state_specs, data).compile()
    # Three products forwards, and two to reach the first layer's output. Training all takes 8.
    assert 5 <= program.cost_analysis()["flops"] / (2 * batch * width * width) < 5.5


def test_adapters_compute_in_the_trainers_precision():
    model = kd.nn.Lora(kd.nn.Mlp(hidden_sizes=()), layers="head")
    variables = {"params": random_weights(model, X)}
    with kd.train.Precision("bfloat16").apply():
        lines = jax.jit(model.apply).lower(variables, X).as_text().splitlines()
    assert [line.count("xbf16>") for line in lines if "dot_general" in line] == [3, 3, 3]


def test_every_layout_loads_back_with_the_same_logits(tmp_path):
    small = gpt2s.tiny(num_layers=1)
    model = kd.nn.Lora(small, layers=r".*\.c_(attn|fc)", rank=2, alpha=1)
    params = random_weights(model, gpt2s.TOKENS)
    state = kd.train.TrainState(step=0, params=params, collections={}, opt_state=None)
    trained = kd.export.TrainedModel(toys.trainer(model=model), state)
    assert model.export_layouts == ("adapters", "merged", "huggingface", "peft")
    for layout in model.export_layouts:
        trained.export(tmp_path / layout, layout=layout)

    expected = gpt2s.logits(model, params)
    merged = gpt2s.load(small, tmp_path / "merged", None)
    toys.assert_close(gpt2s.logits(small, merged), expected)
    toys.assert_same_bits(gpt2s.load(small, tmp_path / "huggingface"), merged)

    again = kd.nn.Lora.from_peft(small, tmp_path / "peft")
    loaded = again.load_variables(jax.eval_shape(again.init, jax.random.key(0), gpt2s.TOKENS))
    assert (again.rank, again.alpha) == (2, 1)
    toys.assert_same_bits(*(model.export_params(x, "adapters") for x in (loaded["params"], params)))

    load = functools.partial(gpt2s.load, source=tmp_path / "adapters", layout="adapters")
    adapters = model.export_params(load(model), "adapters")
    assert len(adapters) == 4
    toys.assert_same_bits(adapters, model.export_params(params, "adapters"))
    with pytest.raises(UserError, match=r"need Lora\.alpha=1"):
        load(model.clone(alpha=2))
    with pytest.raises(UserError, match=r"c_proj\.lora\.a is not in"):
        load(model.clone(layers=".*"))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"layers": "c_attn"}, "matches the whole path of no Dense.*'h_1.attn.c_attn'"),
        ({"layers": "ln_f"}, "matches the whole path of no Dense"),
        ({"layers": "*attn"}, "not a valid regular expression"),
        ({"layers": ["attn"]}, "not a valid regular expression"),
        ({"layers": ".*", "rank": 0}, "Lora.rank"),
        ({"layers": ".*", "alpha": 0}, "Lora.alpha"),
    ],
)
def test_bad_settings_are_refused(fields, message):
    with pytest.raises(UserError, match=message):
        random_weights(kd.nn.Lora(gpt2s.tiny(), **fields), gpt2s.TOKENS)


def test_weights_without_adapters_are_refused():
    with pytest.raises(UserError, match=r"no adapter for h_0\.attn\.c_attn"):
        gpt2s.logits(kd.nn.Lora(gpt2s.tiny(), layers=".*"), gpt2s.weights())
