"""Writes kauldron_layers.npz. Run it with a Python that has Kauldron 1.4.4."""

import pathlib

import jax
import numpy as np
from flax import traverse_util

RECORD = pathlib.Path(__file__).with_name("kauldron_layers.npz")
_rng = np.random.default_rng(0)
X, Y, IMAGE = (_rng.normal(size=x).astype("f") for x in [(2, 3, 4), (2, 5, 6), (2, 4, 7, 3)])
MASK = np.tril(np.ones((2, 1, 3, 3), bool))


def cases(nn):
    """Each module with its inputs, given `kd.nn`."""
    attention = nn.ImprovedMultiHeadDotProductAttention(2, 6, 8, 3, softmax_axis=-2, use_bias=False)
    encoder = nn.VitEncoder.from_variant_str(
        "mu/2", hidden_size=4, mlp_size=6, block_type=nn.ParallelAttentionBlock
    )
    with_token = nn.VitEncoder.from_spec(2, 4, 1, (2, 3), prepend_cls_token=True)
    return {
        "pre": (nn.PreNormBlock.from_spec(2), (X, MASK), {}),
        "post": (nn.PostNormBlock.from_spec(2, 5, normalize_qk=False), (X, MASK), {}),
        "parallel": (nn.ParallelAttentionBlock.from_spec(1), (X,), {}),
        "attention": (attention, (X, Y), {"bias": Y[:, None, :3, :5]}),
        "embedding": (nn.LearnedEmbedding(), ((2, 3, 4, 5),), {"axis": -3}),
        "autoencoder": (nn.VitAutoEncoder(encoder), (IMAGE[:, :, :6],), {}),
        "encoder": (with_token, (IMAGE,), {}),
    }


def weight_shapes(module, args, kwargs):
    return jax.eval_shape(lambda: module.init(jax.random.key(0), *args, **kwargs))["params"]


def results(module, args, kwargs, params):
    """The output, and the attention weights that the module kept."""
    output, kept = jax.jit(
        lambda params: module.apply({"params": params}, *args, **kwargs, mutable="intermediates")
    )(params)
    kept = jax.tree.map(lambda x: x[0], kept, is_leaf=lambda x: isinstance(x, tuple))
    return traverse_util.flatten_dict({"output": output, **kept}, sep=".")


if __name__ == "__main__":
    from kauldron import kd

    values = {}
    for name, case in cases(kd.nn).items():
        params = jax.tree.map(
            lambda x: _rng.normal(0, 0.5, x.shape).astype("f"), weight_shapes(*case)
        )
        values[name] = {"params": params, "results": results(*case, params)}
    np.savez_compressed(RECORD, **traverse_util.flatten_dict(values, sep="/"))
