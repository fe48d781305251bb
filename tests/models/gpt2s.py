"""A tiny GPT-2 that `transformers` saved, and what it and distilgpt2 gave there."""

import functools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kauldron_lite import kd

FOLDER = pathlib.Path(__file__).with_name("tiny_gpt2")
DISTILGPT2 = "distilbert/distilgpt2"
with np.load(FOLDER.with_name("transformers_gpt2.npz")) as file:
    RECORDED = dict(file)
TOKENS = RECORDED["tiny_tokens"].astype(np.int32)


def tiny(**fields):
    sizes = {"vocab_size": 32, "max_length": 16, "hidden_size": 16, "num_layers": 2, "num_heads": 2}
    return kd.nn.Gpt2(**sizes | fields, tokens="batch.inputs")


def load(model, source=FOLDER, layout="huggingface", **fields):
    """The weights that the loader gives a model whose own are zeros."""
    specs = jax.eval_shape(model.init, jax.random.key(0), TOKENS)["params"]
    params = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype)), specs)
    state = kd.train.TrainState(step=jnp.int32(0), params=params, collections={}, opt_state=None)
    loader = kd.ckpts.SafetensorsLoader(source=source, layout=layout, model=model, **fields)
    return loader.transform(state).params


@functools.cache
def weights():
    return load(tiny())


def logits(model, params, tokens=TOKENS):
    return jax.jit(model.apply)({"params": params}, tokens)["logits"]


def require_hub():
    """Skips the test unless distilgpt2 is in the cache or can be downloaded."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        for name in "config.json", "tokenizer.json", "model.safetensors":
            hub.hf_hub_download(DISTILGPT2, name)
    except Exception as error:
        pytest.skip(f"{DISTILGPT2} cannot be fetched from the Hugging Face Hub: {error}")
