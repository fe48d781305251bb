"""Prompts of unequal length, stop tokens and top-p. test_gpt2.py has the rest of `Sampler`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from tests import toys
from tests.models import decoders, gpt2s
from tests.models.decoders import RECORDED, TOKENS, tiny, weights

LENGTHS = np.array([3, 8])
PROMPTS = np.where(np.arange(9) < LENGTHS[:, None], TOKENS[:, :9], -1)


def sample(model, variables, *args, **options):
    sampler = kd.nn.Sampler(model, **{"temperature": 0, "num_tokens": 10} | options)
    return jax.device_get(jax.jit(sampler.apply)(variables, *args))


def texts(preds):
    return [x[:n].tolist() for x, n in zip(preds["tokens"], preds["lengths"], strict=True)]


class Counter(nn.Module):
    """After a token, the next number."""

    stop_tokens = (5,)

    def __call__(self, tokens, *, start=0, cache_size=0):
        return {"logits": nn.one_hot(tokens + 1, 16)}


class Die(nn.Module):
    def __call__(self, tokens, *, start=0, cache_size=0):
        return {"logits": jnp.log(jnp.array([0.15, 0.5, 0.05, 0.3])) + 0 * tokens[..., None]}


@pytest.mark.parametrize("family", ["gemma3", "gpt2", "mistral"])
def test_prompts_of_unequal_length_continue_as_each_does_in_transformers(family):
    preds = sample(tiny(family), weights(family), PROMPTS, LENGTHS, stop_tokens=[])
    assert texts(preds) == [RECORDED[f"{family}_greedy_{row}"].tolist() for row in range(2)]


def test_prompts_of_one_length_need_no_lengths():
    preds = sample(tiny("qwen2"), weights("qwen2"), TOKENS[1:, :8])
    assert texts(preds) == [RECORDED["qwen2_greedy_1"].tolist()]


def test_the_cache_gives_the_logits_of_the_whole_text_past_the_window():
    @jax.jit
    def extend(cache, tokens, start):
        options = {"start": start, "cache_size": 20, "mutable": ["cache"]}
        return tiny("gemma3").apply(weights("gemma3") | cache, tokens, **options)

    preds, cache = extend({}, TOKENS[:, :8], 0)
    found = [preds["logits"]]
    for start in range(8, 20, 2):
        preds, cache = extend(cache, TOKENS[:, start : start + 2], np.full(2, start))
        found.append(preds["logits"])
    decoders.assert_matches(np.concatenate(found, axis=1), "gemma3_logits")
    assert np.isnan(extend(cache, TOKENS[:, :2], np.full(2, 20))[0]["logits"]).all()


def test_a_gpt2_takes_prompts_of_unequal_length():
    model, variables = gpt2s.tiny(), {"params": gpt2s.weights()}
    found = texts(sample(model, variables, PROMPTS, LENGTHS, num_tokens=6))
    likeliest = gpt2s.logits(model, gpt2s.weights(), np.array([found[0] + [0] * 5, found[1]]))
    for text, length, row in zip(found, LENGTHS, likeliest.argmax(-1), strict=True):
        assert text[length:] == row[length - 1 : length + 5].tolist()


def test_each_row_ends_with_its_own_stop_token():
    prompts, lengths = np.array([[3, 0], [9, 5], [0, 8]]), np.array([1, 2, 2])
    preds = sample(Counter(), {}, prompts, lengths, num_tokens=4, stop_tokens=[5, 6], pad_token=15)
    expected = {
        "tokens": [[3, 4, 5, 15, 15, 15], [9, 5, 6, 15, 15, 15], [0, 8, 9, 10, 11, 12]],
        "mask": [[0, 1, 1, 0, 0, 0], [0, 0, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1]],
        "lengths": [3, 3, 6],
    }
    assert jax.tree.map(np.ndarray.tolist, preds) == expected


def test_the_models_own_stop_tokens_are_the_default_and_end_the_loop():
    calls = []

    class Watched(Counter):
        def __call__(self, tokens, **options):
            jax.debug.callback(calls.append, tokens)
            return super().__call__(tokens, **options)

    assert texts(sample(Watched(), {}, np.array([[2], [3]]))) == [[2, 3, 4, 5], [3, 4, 5]]
    jax.effects_barrier()
    assert len(calls) == 3


def test_a_lora_stops_where_its_model_does():
    text = RECORDED["qwen2_greedy_1"].tolist()
    base = tiny("qwen2", config={"eos_token_id": text[8]})
    model = kd.nn.Lora.from_peft(base, decoders.TINY / "qwen2_lora")  # It changes nothing yet.
    assert texts(sample(model, decoders.load(model), TOKENS[1:, :8])) == [text[:9]]


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_p": 0.79}, [0, 0.5, 0, 0.3]),
        ({"top_p": 0.81}, [0.15, 0.5, 0, 0.3]),
        ({"top_p": 1}, [0.15, 0.5, 0.05, 0.3]),
        ({"top_p": 0.81, "top_k": 3}, [0, 0.5, 0, 0.3]),
        ({"top_p": 0.65, "temperature": 0.5}, [0, 1, 0, 0]),
    ],
)
def test_top_p_draws_from_the_fewest_tokens_that_have_that_probability(options, shares):
    options = {"temperature": 1.0, "num_tokens": 1} | options
    drawn = sample(Die(), {}, np.zeros((4000, 1), np.int32), **options)["tokens"][:, 1]
    found, shares = np.bincount(drawn, minlength=4) / 4000, np.divide(shares, sum(shares))
    np.testing.assert_allclose(found, shares, atol=0.03)
    toys.assert_same_bits(found > 0, shares > 0)


@pytest.mark.parametrize(
    ("options", "lengths", "message"),
    [
        ({"top_p": 0}, None, "top_p must be a positive number"),
        ({"top_p": 90}, None, "top_p must be a number from 0 to 1"),
        ({"stop_tokens": 2}, None, "stop_tokens must be a list"),
        ({"stop_tokens": ["</s>"]}, None, "Each of Sampler.stop_tokens must be a whole number"),
        ({"stop_tokens": [16]}, None, "stop token 16 is past the vocabulary of 16"),
        ({}, np.ones((2, 9), int), "one integer for each prompt"),
        ({}, np.array([0, 3]), "prompt_lengths must be a number from 1 to 9, not 0"),
    ],
)
def test_bad_input(options, lengths, message):
    with pytest.raises(UserError, match=message):
        kd.nn.Sampler(Counter(), **options).apply({}, TOKENS[:, :9], lengths)


def test_a_traced_length_outside_the_prompt_gives_no_token():
    preds = sample(Counter(), {}, np.array([[7], [7], [7]]), np.array([0, 1, 2]), num_tokens=1)
    assert preds["tokens"][:, 1].tolist() == [-1, 8, -1]
