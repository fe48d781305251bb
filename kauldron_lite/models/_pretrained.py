"""A model by its name on the Hugging Face Hub, or from a folder in that layout."""

import os
from collections.abc import Mapping
from typing import Any

from flax import linen as nn

from kauldron_lite._errors import located, require_choice, require_kind
from kauldron_lite._hub import Source
from kauldron_lite.models._architecture import read_architecture
from kauldron_lite.models._decoder import AUTO, Decoder
from kauldron_lite.models._origin import Origin


def from_pretrained(
    source: Source,
    *,
    tokens: str = "batch.inputs",
    segment_ids: str | None = AUTO,
    dtype: Any = "float32",
    revision: str | None = None,
    config: Mapping[str, Any] | None = None,
    load_weights: bool = True,
    remat: bool = False,
    fused_attention: bool = True,
) -> nn.Module:
    """A Llama, Mistral, Qwen2, Qwen3, Gemma 3 or GPT-2 that brings its weights to a new run.

    Only the config is read here. The model gives `preds.logits`, and the two factors of that
    product: `preds.hidden`, and `preds.head`, which is `[vocabulary, width]`.

    Args:
        source: A folder, or the name of a model on the Hugging Face Hub.
        tokens: The key of the integers `[batch, length]` or `[batch, n, length]`.
        segment_ids: The key of the numbers that keep the texts in a row apart, or None. By
            default `batch.segment_ids`, if the batch has that field.
        dtype: The type of the weights. The trainer's `precision` is that of the products.
        revision: The branch, tag or commit on the Hub.
        config: Values to use in place of those in its `config.json`.
        load_weights: False starts from random weights, and needs no file but the config.
        remat: Keep only each block's input for the backward pass, to save memory.
        fused_attention: Use cuDNN where the GPU, the precision and the head size allow it.
    """
    dtype = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
    require_choice("from_pretrained's dtype", dtype, ("float32", "bfloat16", "float16"))
    require_kind(
        "from_pretrained's source", source, str | os.PathLike, "a folder or a name on the Hub"
    )
    require_kind("from_pretrained's config", config, Mapping | None, "a dict")
    origin = Origin.read(source, revision, config or {})
    with located(f"The config of {source}"):
        arch = read_architecture(origin.config, dtype)
    return Decoder(arch, origin, load_weights, remat, fused_attention, tokens, segment_ids)
