"""Writes kauldron_vit.npz. Run it with a Python that has Kauldron 1.4.4."""

import pathlib

import jax
import numpy as np
from flax import traverse_util

if __name__ == "__main__":
    from kauldron import kd

    rng = np.random.default_rng(0)
    values = {"image": rng.normal(size=(2, 4, 6, 3)).astype(np.float32)}
    for mode in "gap", "cls_token":
        encoder = kd.nn.VitEncoder.from_variant_str(
            "mu/2", hidden_size=8, num_layers=2, mlp_size=12, prepend_cls_token=mode == "cls_token"
        )
        model = kd.nn.Vit(encoder=encoder, num_classes=5, mode=mode)
        params = jax.eval_shape(model.init, jax.random.key(0), values["image"])["params"]
        params = jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape).astype(np.float32), params)
        logits = model.apply({"params": params}, values["image"])["logits"]
        values |= traverse_util.flatten_dict({mode: {"params": params, "logits": logits}}, sep=".")
    np.savez_compressed(pathlib.Path(__file__).with_name("kauldron_vit.npz"), **values)
