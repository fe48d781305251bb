"""A model by its name on the Hugging Face Hub, or from a folder in that layout."""

import os
from collections.abc import Mapping
from typing import Any

from flax import linen as nn

from kauldron_lite._errors import UserError, located, require_choice, require_count, require_kind
from kauldron_lite._hub import Source
from kauldron_lite.models._architecture import read_architecture
from kauldron_lite.models._decoder import AUTO, Decoder
from kauldron_lite.models._hub_config import IMAGE_FAMILIES, with_defaults
from kauldron_lite.models._image_model import class_names_in, classes_in
from kauldron_lite.models._origin import Origin
from kauldron_lite.models._resnet import ResNet, ResNetOptions
from kauldron_lite.models._vision_transformer import VisionTransformer, VitOptions

_TOKENS = "batch.inputs"
_IMAGE = "batch.image"


def from_pretrained(
    source: Source,
    *,
    tokens: str = _TOKENS,
    segment_ids: str | None = AUTO,
    image: str = _IMAGE,
    num_classes: int | None = None,
    freeze_batch_stats: bool = False,
    dtype: Any = "float32",
    revision: str | None = None,
    config: Mapping[str, Any] | None = None,
    load_weights: bool = True,
    remat: bool = False,
    fused_attention: bool = True,
) -> nn.Module:
    """A language or image model that brings its weights to a new run. Only its config is read here.

    A Llama, Mistral, Qwen2, Qwen3, Gemma 3 or GPT-2 gives `preds.logits`, and the two factors of
    that product: `preds.hidden`, and `preds.head`, which is `[vocabulary, width]`.

    A ViT, DINOv2 or ResNet gives `preds.hidden`, its last tokens or feature map; `preds.features`,
    one vector an image; and, if it has a head, `preds.logits`. Its `image_size`, `image_mean` and
    `image_std` say how its images were prepared.

    Args:
        source: A folder, or the name of a model on the Hugging Face Hub.
        tokens: The key of the integers `[batch, length]` or `[batch, n, length]`.
        segment_ids: The key of the numbers that keep the texts in a row apart, or None. By
            default `batch.segment_ids`, if the batch has that field.
        image: The key of the normalised floats `[batch, height, width, channels]`.
        num_classes: Gives an image model a new head of this size, in place of any that it has.
            `None` keeps the checkpoint's, whose classes are the model's `class_names`.
        freeze_batch_stats: A ResNet normalises by its stored statistics in training too, and
            leaves them as they are. It suits a linear probe, and batches of a few images.
        dtype: The type of the weights. The trainer's `precision` is that of the products.
        revision: The branch, tag or commit on the Hub.
        config: Values to use in place of those in its `config.json`. Its `id2label` names the
            classes of a new head too.
        load_weights: False starts from random weights, and needs no file but the config.
        remat: Keep only each block's input for the backward pass, to save memory.
        fused_attention: Use cuDNN where the GPU, the precision and the head size allow it.
    """
    dtype = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
    require_choice("from_pretrained's dtype", dtype, ("float32", "bfloat16", "float16"))
    if num_classes is not None:
        require_count("from_pretrained's num_classes", num_classes)
    require_kind(
        "from_pretrained's source", source, str | os.PathLike, "a folder or a name on the Hub"
    )
    require_kind("from_pretrained's config", config, Mapping | None, "a dict")
    origin = Origin.read(source, revision, config or {})
    family = origin.config["model_type"]
    is_image = family in IMAGE_FAMILIES
    for name, has_no_use in {
        "tokens": is_image and tokens != _TOKENS,
        "segment_ids": is_image and segment_ids not in (AUTO, None),
        "image": not is_image and image != _IMAGE,
        "num_classes": not is_image and num_classes is not None,
        "freeze_batch_stats": not is_image and freeze_batch_stats,
    }.items():
        if has_no_use:
            kind = "an image" if is_image else "a language"
            raise UserError(f"{source} is {kind} model, so it takes no {name}.")
    fields: dict[str, Any] = {"origin": origin, "load_weights": load_weights, "remat": remat}
    with located(f"The config of {source}"):
        if not is_image:
            fields |= {"tokens": tokens, "segment_ids": segment_ids}
            arch = read_architecture(origin.config, dtype)
            return Decoder(arch=arch, **fields, fused_attention=fused_attention)
        settings, names = with_defaults(origin.config), classes_in(origin.config)
        if num_classes:
            names = _new_names((config or {}).get("id2label"), num_classes)
        fields |= {
            "image": image,
            "num_classes": num_classes or len(names) or None,
            "class_names": names,
            "has_new_head": num_classes is not None,
            "param_dtype": dtype,
        }
        if family == "resnet":
            fields["freeze_batch_stats"] = freeze_batch_stats
            return ResNet(options=ResNetOptions.of(settings), **fields)
        fields["fused_attention"] = fused_attention
        return VisionTransformer(options=VitOptions.of(settings), **fields)


def _new_names(labels: Any, num_classes: int) -> tuple[str, ...]:
    """The classes of a new head, if the user has named them."""
    names = class_names_in(labels) if labels else ()
    if len(names) not in (0, num_classes):
        raise UserError(f"id2label names {len(names)} classes, but num_classes is {num_classes}.")
    return names
