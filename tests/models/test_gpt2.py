import functools
import json
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from kauldron_lite.models import _gpt2
from tests import toys
from tests.models import gpt2s
from tests.models.gpt2s import RECORDED, TOKENS, logits, tiny, weights

XENT = kd.losses.SoftmaxCrossEntropyWithIntLabels()


def gradient(precision="float32", **fields):
    """That of the first block alone, lowered but not compiled."""
    model, params = tiny(num_layers=1, **fields), {k: x for k, x in weights().items() if k != "h_1"}

    def loss(params):
        with kd.train.Precision(precision).apply():
            return XENT(logits=model.apply({"params": params}, TOKENS)["logits"], labels=TOKENS)

    return jax.jit(jax.grad(loss)).lower(params), params


@functools.cache
def gradient_values(precision="float32", **fields):
    program, params = gradient(precision, **fields)
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(program.compile()(params))])


def products(program):
    """The types of the operands of each matrix product."""
    lines = [line for line in program.as_text().splitlines() if "stablehlo.dot_general" in line]
    return [re.findall(r"x(b?f\d+)>", line)[:2] for line in lines]


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def test_distilgpt2_matches_transformers():
    gpt2s.require_hub()
    text, tokens = str(RECORDED["text"]), RECORDED["tokens"].astype(np.int32)
    assert kd.nn.Tokenize(gpt2s.DISTILGPT2)(text) == tokens[0].tolist()
    assert kd.nn.Detokenize(gpt2s.DISTILGPT2)(tokens[0]) == text
    model = kd.nn.Gpt2(num_layers=6)
    params = gpt2s.load(model, gpt2s.DISTILGPT2)
    (found,) = np.asarray(logits(model, params, tokens))
    np.testing.assert_allclose(found[:, ::97], RECORDED["every_97th_logit"], rtol=0, atol=1e-3)
    np.testing.assert_allclose(jax.nn.logsumexp(found, -1), RECORDED["logsumexp"], 0, 1e-3)


def test_a_tiny_one_matches_transformers():
    toys.assert_close(logits(tiny(), weights()), RECORDED["tiny_logits"])


def test_the_hugging_face_layout_is_what_transformers_saves():
    saved = {}
    for path in gpt2s.FOLDER.glob("*.safetensors"):
        saved |= safetensors.numpy.load_file(path)
    toys.assert_same_bits(tiny().export_params(weights(), "huggingface"), saved)
    ours = json.loads(tiny(dropout=0.1).export_files("huggingface")["config.json"])
    theirs = json.loads((gpt2s.FOLDER / "config.json").read_text())
    assert ours == {key: theirs[key] for key in ours} | {"attn_pdrop": 0}


def test_remat_recomputes_the_same_gradient():
    assert len(products(gradient(remat=True)[0])) > len(products(gradient()[0]))
    toys.assert_close(gradient_values(remat=True), gradient_values())


@pytest.mark.parametrize(
    ("precision", "dense", "attention"), [("bfloat16", "bf16", "bf16"), ("float16", "f16", "f32")]
)
def test_the_products_and_the_logits_are_in_half_precision(precision, dense, attention):
    with kd.train.Precision(precision).apply():
        program = jax.jit(tiny(remat=True).apply).lower({"params": weights()}, TOKENS)
    assert program.out_info["logits"].dtype == precision
    block = [dense, attention, attention, dense, dense, dense]
    assert products(program) == [[name, name] for name in (*block, *block, dense)]


def test_the_gradient_in_bfloat16_is_near_that_in_float32():
    assert 0 < relative_error(gradient_values("bfloat16"), gradient_values()) < 0.03


def test_dropout_acts_in_training_only():
    apply = functools.partial(tiny(dropout=0.5).apply, rngs=jax.random.key(0))
    for is_training in False, True:
        with kd.nn.set_train_property(is_training):
            program = str(jax.make_jaxpr(apply)({"params": weights()}, TOKENS))
        assert program.count("name=_bernoulli") == (1 + 2 * 2) * is_training


def gpu(capability):
    return types.SimpleNamespace(platform="gpu", compute_capability=capability)


@pytest.mark.parametrize(
    ("device", "dtype", "shape", "expected"),
    [
        (gpu("9.0"), "bfloat16", "2, 128, 4, 64", True),
        (gpu("12.0"), "float16", "2, 7, 4, 128", True),
        (gpu("7.5"), "float16", "2, 128, 4, 64", False),
        (gpu("gfx90a"), "bfloat16", "2, 128, 4, 64", False),
        (types.SimpleNamespace(platform="tpu"), "bfloat16", "2, 128, 4, 64", False),
        (gpu("9.0"), "float32", "2, 128, 4, 64", False),
        (gpu("9.0"), "bfloat16", "2, 128, 4, 20", False),
        (gpu("9.0"), "bfloat16", "2, 128, 4, 136", False),
        (gpu("9.0"), "bfloat16", "2, 1, 4, 64", False),
        (gpu("9.0"), "bfloat16", "b, 128, 4, 64", False),
    ],
)
def test_where_cudnn_applies(device, dtype, shape, expected):
    query = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), dtype)
    assert _gpt2.suits_cudnn(query, device) == expected


def test_cudnn_is_asked_for_the_same_attention(monkeypatch):
    calls, suits = [], _gpt2.suits_cudnn

    def record(*arrays, implementation, **options):
        calls.append((implementation, [jax.typeof(x) for x in arrays], options))
        return arrays[0]

    monkeypatch.setattr(jax.nn, "dot_product_attention", record)
    monkeypatch.setattr(_gpt2, "suits_cudnn", lambda query, _: suits(query, gpu("9.0")))
    for fused in True, False:
        model = tiny(num_layers=1, fused_attention=fused)
        with kd.train.Precision("bfloat16").apply():
            jax.eval_shape(model.init, jax.random.key(0), TOKENS)
    assert [call[0] for call in calls] == ["cudnn", "xla"]
    assert calls[0][1:] == calls[1][1:]


def test_cudnn_agrees_with_the_plain_attention():
    if not _gpt2.suits_cudnn(jax.ShapeDtypeStruct((2, 8, 2, 8), "bfloat16"), jax.devices()[0]):
        pytest.skip("cuDNN attention needs an NVIDIA GPU.")
    assert "__cudnn$fmha" in gradient("bfloat16")[0].as_text()
    plain = gradient_values("bfloat16", fused_attention=False)
    assert relative_error(gradient_values("bfloat16"), plain) < 0.03


def sample(prompt, model=None, rngs=None, **fields):
    sampler = kd.nn.Sampler(model or tiny(), **fields)
    return np.asarray(jax.jit(sampler.apply)({"params": weights()}, prompt, rngs=rngs)["tokens"])


def test_greedy_sampling_with_the_cache_follows_the_whole_forward_pass():
    tokens = sample(TOKENS[:, :3], tiny(remat=True, dropout=0.5), num_tokens=14, temperature=0)
    np.testing.assert_array_equal(tokens[:, :3], TOKENS[:, :3])
    likeliest = logits(tiny(), weights(), tokens[:, :-1]).argmax(-1)
    np.testing.assert_array_equal(tokens[:, 3:], likeliest[:, 2:])


@pytest.mark.parametrize("top_k", [None, 3])
def test_tokens_are_drawn_with_their_probabilities(top_k):
    prompts, rngs = np.repeat(TOKENS[:1, :2], 4000, axis=0), {"sample": jax.random.key(1)}
    tokens = sample(prompts, rngs=rngs, num_tokens=1, temperature=0.5, top_k=top_k)
    odds = np.exp(RECORDED["tiny_logits"][0, 1] / 0.5)
    odds *= odds >= np.sort(odds)[-(top_k or 32)]
    shares = np.bincount(tokens[:, -1], minlength=32) / 4000
    np.testing.assert_allclose(shares, odds / odds.sum(), atol=0.025)
    assert not shares[odds == 0].any()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: tiny(num_heads=3), "3 heads do not divide"),
        (lambda: tiny(num_layers=0), "Gpt2.num_layers"),
        (lambda: logits(tiny(), weights(), jnp.zeros((1, 17), int)), "17 tokens are more"),
        (lambda: logits(tiny(), weights(), jnp.zeros((1, 4))), r"not float32\[1, 4\]"),
        (lambda: sample(TOKENS, num_tokens=10), "max_length, 16"),
        (lambda: sample(TOKENS[:, :0]), "A prompt must be"),
        (lambda: sample(TOKENS, temperature=-1), "temperature"),
        (lambda: sample(TOKENS, top_k=0), "top_k"),
        (lambda: kd.nn.Tokenize(gpt2s.FOLDER)("text"), "Cannot read .*tokenizer.json"),
    ],
)
def test_mistakes_are_refused(mistake, message):
    with pytest.raises(UserError, match=message):
        mistake()
