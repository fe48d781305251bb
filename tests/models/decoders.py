"""Tiny language models that `transformers` saved, and what they and SmolLM2 gave there."""

import functools
import pathlib
import shutil

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import traverse_util
from safetensors import numpy as safetensors

from kauldron_lite import kd
from kauldron_lite.nn import Preloads
from tests import toys

TINY = pathlib.Path(__file__).with_name("tiny_decoders")
FAMILIES = ["gemma3", "gpt2", "llama", "llama3", "mistral", "qwen2", "qwen3"]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
with np.load(TINY.with_name("transformers_decoders.npz")) as file:
    RECORDED = dict(file)
TOKENS = RECORDED["tokens"].astype(np.int32)


def tiny(family, **options):
    return kd.nn.from_pretrained(TINY / family, **options)


def specs(model):
    return jax.eval_shape(model.init, jax.random.key(0), TOKENS)


def load(model, inputs=TOKENS):
    """What a new run of `model` loads."""
    preloads = Preloads()
    with nn.intercept_methods(preloads.record):
        shapes = jax.eval_shape(model.clone().init, jax.random.key(0), inputs)
    return traverse_util.unflatten_dict(preloads.load(shapes))


@functools.cache
def weights(family):
    return load(tiny(family))


def logits(model, variables, tokens=TOKENS, *args):
    return jax.jit(model.apply)(variables, tokens, *args)["logits"]


def trainer(model, tokens=TOKENS, fields=(), **options):
    """Predicts each next token, on the same batch at every step."""
    batch = {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], **dict(fields)}
    keys = {"hidden": "preds.hidden", "head": "preds.head", "labels": "batch.targets"}
    defaults = {
        "model": model,
        "train_ds": toys.pipeline(batch, batch_size=len(tokens), shuffle=False),
        "train_losses": {"xent": kd.losses.ChunkedSoftmaxCrossEntropy(**keys, num_chunks=2)},
        "train_metrics": {},
        "optimizer": optax.sgd(0.1),
        "num_train_steps": 1,
    }
    return toys.trainer(**defaults | options)


def edited(name, folder, edit, file="model.safetensors"):
    """A copy of a tiny model, with the tensors that `edit` makes of its own."""
    shutil.copytree(TINY / name, folder, dirs_exist_ok=True)
    safetensors.save_file(edit(safetensors.load_file(TINY / name / file)), folder / file)
    return folder


def assert_matches(found, name):
    np.testing.assert_allclose(found, RECORDED[name], rtol=0, atol=1e-4)


def require_smollm2():
    """Skips the test unless SmolLM2 is in the cache or can be downloaded."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        for name in "config.json", "tokenizer.json", "model.safetensors":
            hub.hf_hub_download(SMOLLM2, name)
    except Exception as error:
        pytest.skip(f"{SMOLLM2} cannot be fetched from the Hugging Face Hub: {error}")
