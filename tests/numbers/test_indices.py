"""A token that names nothing never stands in for another."""

import jax
import numpy as np
import pytest

from kauldron_lite import kd

GPT = kd.nn.Gpt2(vocab_size=5, max_length=6, hidden_size=4, num_layers=1, num_heads=1)


@pytest.fixture(scope="module")
def weights():
    return jax.jit(GPT.init)(jax.random.key(0), np.zeros((1, 1), np.int32))


def test_a_token_outside_the_vocabulary_gives_nan(weights):
    logits = jax.jit(GPT.apply)(weights, np.array([[4], [0], [-1], [-5], [5]]))["logits"]
    assert np.isnan(logits).all((1, 2)).tolist() == [False, False, True, True, True]


def test_a_position_outside_the_cache_gives_nan(weights):
    @jax.jit
    def at(start):
        tokens = np.zeros((1, 1), np.int32)
        return GPT.apply(weights, tokens, start=start, cache_size=3, mutable=True)[0]["logits"]

    assert [np.isnan(at(start)).any() for start in (-1, 0, 2, 3)] == [True, False, False, True]


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_logits_are_sampled_as_no_token(weights, temperature):
    sampler = kd.nn.Sampler(GPT, num_tokens=2, temperature=temperature)
    tokens = jax.jit(sampler.apply)(weights, np.array([[1], [-1]]))["tokens"]
    assert (tokens[0].min() >= 0, tokens[1].tolist()) == (True, [-1, -1, -1])


def test_no_token_is_shown_as_the_replacement_character(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({"a": 0, "b": 1}, unk_token="a")
    tokenizers.Tokenizer(words).save(str(tmp_path / "tokenizer.json"))
    assert kd.nn.Detokenize(tmp_path)([0, -1, -1, 1]) == "a\ufffdb"


def test_the_lowest_temperature_takes_the_likeliest_token(weights):
    def sample(temperature):
        sampler = kd.nn.Sampler(GPT, num_tokens=1, temperature=temperature)
        return jax.jit(sampler.apply)(weights, np.arange(5)[:, None])["tokens"].tolist()

    assert sample(1e-44) == sample(0)
