"""How Hugging Face stores a GPT-2. Only the names differ: no tensor is transposed."""

import pathlib
import re
from typing import Any

import numpy as np
from flax import traverse_util

from kauldron_lite._errors import UserError
from kauldron_lite._hub import read_json

EPSILON = 1e-5
SIZES = {
    "vocab_size": "vocab_size",
    "max_length": "n_positions",
    "hidden_size": "n_embd",
    "num_layers": "n_layer",
    "num_heads": "n_head",
}
_FIXED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "layer_norm_epsilon": EPSILON,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}
_END_OF_TEXT = 50256


def to_config(model: Any) -> dict[str, Any]:
    end = _END_OF_TEXT if model.vocab_size > _END_OF_TEXT else None
    return {
        "architectures": ["GPT2LMHeadModel"],
        **_FIXED,
        **{key: getattr(model, field) for field, key in SIZES.items()},
        "embd_pdrop": model.dropout,
        "resid_pdrop": model.dropout,
        "attn_pdrop": 0.0,
        "bos_token_id": end,
        "eos_token_id": end,
    }


def require_same_model(model: Any, path: pathlib.Path) -> None:
    """No shape tells the number of heads or the activation, so the config has to."""
    config = read_json(path) if path.exists() else {}
    for key, ours in _FIXED.items():
        if config.get(key, ours) != ours:
            raise UserError(f"Its config.json has {key}={config[key]!r}; Gpt2 needs {ours!r}.")
    sizes = {field: config[key] for field, key in SIZES.items() if key in config}
    if wrong := [f"{field}={n!r}" for field, n in sizes.items() if n != getattr(model, field)]:
        raise UserError(f"Its config.json describes another Gpt2. Set {', '.join(wrong)}.")


def to_tensors(params: Any) -> dict[str, np.ndarray]:
    tensors = {}
    for path, array in traverse_util.flatten_dict(params, sep=".").items():
        name = re.sub(r"(embedding|scale|kernel)$", "weight", re.sub(r"^h_", "h.", path))
        tensors[f"transformer.{name}"] = np.asarray(array)
    return tensors


def from_tensors(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Drops the constant causal masks, and an output layer that repeats the embedding."""
    arrays = {}
    for name, array in tensors.items():
        path = re.sub(r"^h\.", "h_", name.removeprefix("transformer."))
        if re.fullmatch(r"h_\d+\.attn\.(masked_)?bias", path):
            continue
        path = re.sub(r"\b(wte|wpe)\.weight$", r"\1.embedding", path)
        path = re.sub(r"\b(ln_\w)\.weight$", r"\1.scale", path)
        path = re.sub(r"\b(c_\w+)\.weight$", r"\1.kernel", path)
        if path in arrays:
            raise UserError(f"Two of its tensors are {path}.")
        arrays[path] = array
    head = arrays.get("lm_head.weight")
    if head is not None and np.array_equal(head, arrays.setdefault("wte.embedding", head)):
        del arrays["lm_head.weight"]
    return arrays
