import functools
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from kauldron_lite.models import _block
from tests import toys
from tests.models import decoders
from tests.models.decoders import FAMILIES, RECORDED, TOKENS, logits, tiny, weights

# The second row gives a number to two texts, and has padding between them.
SEGMENTS = np.array([[1] * 7 + [2] * 13, [1] * 9 + [0] * 2 + [1] * 9], np.int32)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_are_those_of_transformers(family):
    preds = jax.jit(tiny(family).apply)(weights(family), TOKENS)
    decoders.assert_matches(preds["logits"], f"{family}_logits")
    decoders.assert_matches(
        np.asarray(preds["hidden"]) @ np.asarray(preds["head"]).T, f"{family}_logits"
    )


@pytest.fixture(scope="module")
def smollm2():
    decoders.require_smollm2()
    model = kd.nn.from_pretrained(decoders.SMOLLM2)
    return model, jax.device_put(decoders.load(model))


@pytest.mark.parametrize(("pack", "length", "rows"), [(False, 64, 2), (True, 128, 1)])
def test_smollm2s_loss_on_a_chat_file_is_that_of_transformers(
    smollm2, pack, length, rows, tmp_path
):
    (path := tmp_path / "chats.json").write_text(str(RECORDED["smollm2_chats"]))
    chats = kd.data.loaders.Chat(path, tokenizer=decoders.SMOLLM2, length=length, pack=pack)
    batch = chats()
    assert len(batch["inputs"]) == rows
    found = logits(*smollm2, batch["inputs"], batch["segment_ids"])
    loss = toys.xent(found[batch["mask"]], batch["targets"][batch["mask"]])
    decoders.assert_matches(loss, "smollm2_chat_loss")


def test_smollm2_gives_the_logits_and_the_greedy_text_of_transformers(smollm2):
    model, variables = smollm2
    found = np.asarray(logits(model, variables, RECORDED["smollm2_greedy_1"][None]))[0]
    expected = RECORDED["smollm2_every_197th_logit"]
    np.testing.assert_allclose(found[:, ::197], expected, rtol=0, atol=1e-3)
    total = np.logaddexp.reduce(found.astype(float), axis=-1)
    np.testing.assert_allclose(total, RECORDED["smollm2_logsumexp"], rtol=0, atol=1e-3)

    prompts = [RECORDED[f"smollm2_prompt_{row}"] for row in range(2)]
    lengths = np.array(list(map(len, prompts)))
    padded = np.stack([np.pad(x, (0, lengths.max() - len(x))) for x in prompts])
    sampler = kd.nn.Sampler(model, num_tokens=16, temperature=0)
    preds = jax.jit(sampler.apply)(variables, padded, lengths)
    for row, (tokens, length) in enumerate(zip(preds["tokens"], preds["lengths"], strict=True)):
        assert tokens[:length].tolist() == RECORDED[f"smollm2_greedy_{row}"].tolist()
    assert preds["mask"].sum(1).tolist() < [16, 16]  # The first answer ends by itself.


@pytest.mark.parametrize("family", ["gemma3", "gpt2"])
def test_a_packed_text_gives_what_it_gives_alone(family):
    packed = np.stack([np.r_[TOKENS[0, :7], TOKENS[1, :13]], np.r_[TOKENS[1, :11], TOKENS[0, :9]]])
    found = logits(tiny(family), weights(family), packed, SEGMENTS)
    alone = RECORDED[f"{family}_logits"]
    toys.assert_close(found[0], np.r_[alone[0, :7], alone[1, :13]], 1e-4)
    toys.assert_close(found[1, 11:], alone[0, :9], 1e-4)


def test_the_batchs_segments_are_used_unless_the_key_says_otherwise():
    apply = jax.jit(tiny("llama").apply)

    def inputs(batch, **key):
        context = types.SimpleNamespace(batch=batch)
        return apply(weights("llama"), **kd.nn.model_inputs(tiny("llama", **key), context)[1])

    batch = {"inputs": TOKENS, "segment_ids": SEGMENTS}
    apart = inputs(batch, segment_ids="batch.segment_ids")["logits"]
    assert np.abs(apart - RECORDED["llama_logits"]).max() > 0.1
    toys.assert_same_bits(inputs(batch)["logits"], apart)
    decoders.assert_matches(inputs(batch, segment_ids=None)["logits"], "llama_logits")
    decoders.assert_matches(inputs({"inputs": TOKENS})["logits"], "llama_logits")


@pytest.mark.parametrize(
    ("family", "segments", "has_mask"),
    [("llama", None, False), ("llama", SEGMENTS, True), ("gemma3", None, True)],
)
def test_the_fused_attention_is_told_of_segments_and_windows(
    family, segments, has_mask, monkeypatch
):
    """JAX's own kernel stands in for cuDNN's, which takes the same arguments."""
    plain = logits(tiny(family, fused_attention=False), weights(family), TOKENS, segments)
    calls, attend = [], jax.nn.dot_product_attention

    def stand_in(*arrays, implementation, **options):
        calls.append((implementation, "mask" in options))
        return attend(*arrays, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    monkeypatch.setattr(_block, "suits_cudnn", lambda query, device: True)
    toys.assert_close(logits(tiny(family), weights(family), TOKENS, segments), plain, 1e-4)
    assert set(calls) == {("cudnn", has_mask)}


def test_cudnn_keeps_segments_apart():
    if not _block.suits_cudnn(jax.ShapeDtypeStruct((2, 8, 2, 8), "bfloat16"), jax.devices()[0]):
        pytest.skip("It needs an NVIDIA GPU from Ampere on.")
    other = np.where(SEGMENTS == 1, (TOKENS + 1) % 32, TOKENS)
    with kd.train.Precision("bfloat16").apply():
        fused, changed = (
            logits(tiny("qwen3"), weights("qwen3"), x, SEGMENTS) for x in (TOKENS, other)
        )
        plain = logits(tiny("qwen3", fused_attention=False), weights("qwen3"), TOKENS, SEGMENTS)
    toys.assert_same_bits(fused[0, 7:], changed[0, 7:])
    toys.assert_close(np.float32(fused), np.float32(plain), 0.1)


def gradient(model):
    return jax.grad(lambda x: toys.xent(model.apply(x, TOKENS)["logits"], TOKENS))


def test_the_program_does_not_grow_with_depth():
    def size(depth):
        model = tiny("gemma3", config={"num_hidden_layers": depth})
        return jax.jit(gradient(model)).lower(decoders.specs(model)).as_text().count("\n")

    assert size(4) == size(40)


def test_remat_keeps_less_for_the_backward_pass():
    def kept(remat):
        model = tiny("llama", remat=remat, config={"num_hidden_layers": 8})
        run = functools.partial(model.apply, tokens=np.tile(TOKENS, (16, 1)))
        residuals = jax.eval_shape(lambda x: jax.vjp(run, x)[1], decoders.specs(model))
        return sum(x.size for x in jax.tree.leaves(residuals))

    assert kept(True) < kept(False) / 3


def test_fsdp_with_tensor_parallelism_and_remat_trains_as_one_device_does():
    tokens = np.concatenate([TOKENS, TOKENS[:, ::-1]])
    fsdp = kd.sharding.FSDPSharding(min_size_to_shard_mb=0.001)
    sharding = kd.sharding.ShardingStrategy(devices=4, mesh={"data": 2, "model": 2}, params=fsdp)
    trainer = decoders.trainer(tiny("llama3", remat=True), tokens, sharding=sharding)
    state = trainer.init_state()
    toys.assert_same_bits(jax.device_get(state.params), weights("llama3")["params"])
    attention = state.params["layers"]["self_attn"]
    assert attention["q_proj"]["kernel"].sharding.spec == jax.P(None, "data", "model")
    assert attention["o_proj"]["kernel"].sharding.spec == jax.P(None, "model", "data")
    assert state.params["lm_head"]["embedding"].sharding.spec == jax.P("model", "data")

    def loss(params):
        preds = tiny("llama3").apply({"params": params}, tokens[:, :-1])
        return toys.xent(preds["logits"], tokens[:, 1:])

    step = jax.jit(lambda x: jax.tree.map(lambda w, g: w - 0.1 * g, x, jax.grad(loss)(x)))
    toys.assert_close(trainer.train(state=state)[0].params, step(weights("llama3")["params"]))


def test_every_product_follows_the_precision_and_the_weights_keep_their_type():
    model = tiny("gemma3", dtype=jnp.bfloat16)
    variables = decoders.load(model)
    assert {x.dtype for x in jax.tree.leaves(variables)} == {np.dtype(jnp.bfloat16)}
    decoders.assert_matches(logits(model, variables), "gemma3_logits")  # They were bfloat16.
    with kd.train.Precision("bfloat16").apply():
        lowered = jax.jit(model.apply).lower(variables, TOKENS)
    products = [line for line in lowered.as_text().splitlines() if "dot_general" in line]
    assert len(products) == 10
    assert all(line.partition("->")[0].count("xbf16>") == 2 for line in products)


def test_the_configs_dropout_acts_in_training_only():
    def run(is_training, **rates):
        apply = jax.jit(tiny("gpt2", config=decoders.NO_DROPOUT | rates).apply)
        with kd.nn.set_train_property(is_training):
            return apply(weights("gpt2"), TOKENS, rngs={"dropout": jax.random.key(0)})["logits"]

    for key in decoders.NO_DROPOUT:
        assert np.abs(run(True, **{key: 0.5}) - RECORDED["gpt2_logits"]).max() > 0.1, key
    decoders.assert_matches(run(False, **dict.fromkeys(decoders.NO_DROPOUT, 0.5)), "gpt2_logits")


def test_random_weights_need_only_a_config_and_differ_by_layer(tmp_path):
    (tmp_path / "config.json").write_bytes((decoders.TINY / "llama/config.json").read_bytes())
    changes = {"num_hidden_layers": 2, "initializer_range": 0.05}
    model = kd.nn.from_pretrained(tmp_path, load_weights=False, config=changes)
    first, second = (
        decoders.trainer(model).init_state().params["layers"]["mlp"]["up_proj"]["kernel"]
    )
    assert np.std(first) == pytest.approx(0.05, rel=0.15)
    assert not np.allclose(first, second)


def test_a_teacher_inside_another_model_brings_its_weights():
    class Pair(nn.Module):
        teacher: nn.Module
        tokens: kd.kontext.Key = "batch.inputs"

        @nn.compact
        def __call__(self, tokens):
            return {"logits": nn.Dense(3)(self.teacher(tokens)["hidden"])}

    state = decoders.trainer(Pair(tiny("llama"))).init_state()
    toys.assert_same_bits(jax.device_get(state.params["teacher"]), weights("llama")["params"])


@pytest.mark.parametrize("token", [-1, 32])
def test_a_token_outside_the_vocabulary_is_an_error(token):
    tokens = np.where(np.arange(20) == 3, token, TOKENS)
    with pytest.raises(UserError, match=f"token {token} is not in .* vocabulary of 32"):
        tiny("llama").apply(weights("llama"), tokens)
    assert np.isnan(logits(tiny("llama"), weights("llama"), tokens)[:, 3:]).all()


def test_a_run_stops_at_a_token_past_the_vocabulary():
    tokens = np.where(np.arange(20) == 0, 32, TOKENS)
    losses = {
        "states": kd.losses.Value(values="interms.embed_tokens.__call__[0]")
    }  # Quick to compile
    with pytest.raises(UserError, match="tokens_are_in_the_vocabulary"):
        decoders.trainer(tiny("llama"), tokens, train_losses=losses).train()


def test_a_long_row_is_attended_in_parts_with_the_same_logits():
    tokens, segments = np.tile(TOKENS, 13)[:, :259], np.tile(np.arange(259) // 20, (2, 1))
    found = logits(tiny("mistral"), weights("mistral"), tokens, segments)
    for start in range(0, 240, 20):  # The parts start at 64, 129 and 194, inside segments.
        decoders.assert_matches(found[:, start : start + 20], "mistral_logits")


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ([TOKENS[0]], {}, r"takes integers \[batch, length\], not int32\[20\]"),
        ([np.float32(TOKENS)], {}, "not float32"),
        ([TOKENS, SEGMENTS[:, :5]], {}, r"segment_ids .* are \[2, 5\], and its tokens \[2, 20\]"),
        ([TOKENS, SEGMENTS], {"cache_size": 20}, "takes no segment_ids"),
        ([np.tile(TOKENS, 2)], {}, "40 tokens are more than the 32"),
    ],
)
def test_bad_inputs(args, options, message):
    with pytest.raises(UserError, match=message):
        tiny("gpt2").apply(weights("gpt2"), *args, **options)
