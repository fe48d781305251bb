"""How Hugging Face stores a decoder: a tensor a layer, with a dense layer's outputs first."""

import re
from typing import Any

import numpy as np
from flax import traverse_util

from kauldron_lite._errors import UserError
from kauldron_lite.models._architecture import Architecture
from kauldron_lite.models._tensors import Tensors
from kauldron_lite.nn import is_adapter

# Constants that older versions of `transformers` saved.
_BUFFERS = re.compile(r".*\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)")
_HEAD = "lm_head.weight"


def modules(arch: Architecture, layer: str) -> list[str]:
    """The Hub's names for the layer at a dotted path: one, or one for each block."""
    if not _is_stacked(arch, layer):
        return [layer if layer == "lm_head" else _root(arch) + layer]
    stack, _, rest = layer.partition(".")
    return [f"{_root(arch)}{stack}.{index}.{rest}" for index in range(arch.num_layers)]


def to_tensors(arch: Architecture, params: Any) -> dict[str, np.ndarray]:
    """The weights under the Hub's names."""
    tensors = {}
    for path, array in traverse_util.flatten_dict(params, sep=".").items():
        stack = np.asarray(array) if _is_stacked(arch, path) else [np.asarray(array)]
        for name, tensor in zip(_names(arch, path), stack, strict=True):
            tensors[name] = tensor.T if _is_transposed(arch, path) else tensor
    return tensors


def load(arch: Architecture, tensors: Tensors, specs: Any) -> dict[str, Any]:
    """An array for each of `specs` but the adapters. Every tensor must find its place."""
    flat = traverse_util.flatten_dict(specs, sep=".")
    names = {path: _names(arch, path) for path in flat if not is_adapter(path)}
    tensors = _tidied(arch, tensors)
    tensors.require_exactly(name for group in names.values() for name in group)
    arrays = {
        path: tensors.array(
            group,
            flat[path],
            is_stacked=_is_stacked(arch, path),
            transpose=_is_transposed(arch, path),
        )
        for path, group in names.items()
    }
    return traverse_util.unflatten_dict(arrays, sep=".")


def _tidied(arch: Architecture, tensors: Tensors) -> Tensors:
    """With full names, which a model saved without its head lacks, and a tied head only once."""
    entries = {
        name if name == _HEAD else _root(arch) + name.removeprefix(_root(arch)): entry
        for name, entry in tensors.entries.items()
        if not _BUFFERS.fullmatch(name)
    }
    if arch.tied_head and _HEAD in entries:
        embedding = f"{_root(arch)}{arch.name('embed_tokens')}.weight"
        entries.setdefault(embedding, entries[_HEAD])
        read = Tensors(entries).read
        if not np.array_equal(read(_HEAD), read(embedding)):
            raise UserError(
                f"Its config ties the head to the embedding, but {_HEAD} differs from "
                f"{embedding}. To keep both, pass config={{'tie_word_embeddings': False}}."
            )
        del entries[_HEAD]
    return Tensors(entries)


def _names(arch: Architecture, path: str) -> list[str]:
    layer, _, leaf = path.rpartition(".")
    return [f"{name}.{'bias' if leaf == 'bias' else 'weight'}" for name in modules(arch, layer)]


def _root(arch: Architecture) -> str:
    return "transformer." if arch.is_gpt2 else "model."


def _is_stacked(arch: Architecture, path: str) -> bool:
    return path.startswith(f"{arch.name('layers')}.")


def _is_transposed(arch: Architecture, path: str) -> bool:
    return path.endswith(".kernel") and not arch.is_gpt2
