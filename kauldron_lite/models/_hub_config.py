"""A `config.json` as `transformers` reads it, with nothing in it that would be ignored."""

import copy
import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from kauldron_lite._errors import UserError, brief, require_choice, suggest
from kauldron_lite._hub import import_transformers

# By `model_type`: how the names of its classes in `transformers` start.
IMAGE_FAMILIES = {"dinov2": "Dinov2", "resnet": "ResNet", "vit": "ViT"}
FAMILIES = IMAGE_FAMILIES | {
    "gemma3_text": "Gemma3",
    "gpt2": "GPT2",
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
}
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
}
# Options that the decoder has at one value only.
_FIXED = {
    "add_cross_attention": False,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "use_bidirectional_attention": False,
}
# Keys that say nothing of the logits: labels, other tasks' heads, and hints to other programs.
_HARMLESS = re.compile(
    r"_.*|.*_version|.*_token_id|(torch_)?dtype|architectures|model_type|id2label|label2id|n_ctx"
    r"|summary_.*|task_specific_params|predict_special_tokens|use_cache|cache_implementation"
    r"|output_.*|return_dict|gradient_checkpointing|pretraining_tp|is_llama_config|unsloth_.*"
    r"|transformers\.js_config|num_labels|problem_type|finetuning_task|stage_names"
    r"|out_features|out_indices"
)
# Older spellings, which `transformers` folds into `rope_parameters` and `layer_types`.
_ROPE_SPELLINGS = ("rope_theta", "rope_scaling", "partial_rotary_factor")
_GEMMA_SPELLINGS = ("rope_local_base_freq", "sliding_window_pattern")
_OVERRULED_BY = {
    **dict.fromkeys((*_ROPE_SPELLINGS, "rope_local_base_freq"), "rope_parameters"),
    **dict.fromkeys(("sliding_window_pattern", "max_window_layers"), "layer_types"),
}


def with_changes(given: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A config with a user's changes, each of which must have an effect."""
    config = {**given, **changes}
    known = _known_keys(config) | set(given)
    for key in changes:
        if key not in known:
            raise UserError(f"There is no {key!r} to change. {suggest(key, known)}")
        if changes[key] is not None and config.get(newer := _OVERRULED_BY.get(key, "")):
            raise UserError(f"Its {newer} would override {key}. Change that instead.")
    return config


def _known_keys(given: Mapping[str, Any]) -> set[str]:
    if not isinstance(family := given.get("model_type"), str) or family not in FAMILIES:
        choices = ", ".join(map(repr, sorted(FAMILIES)))
        raise UserError(f"model_type={family!r} is not supported. The choices are {choices}.")
    config_class = import_transformers().CONFIG_MAPPING[family]
    known = {field.name for field in dataclasses.fields(config_class)}
    if family in IMAGE_FAMILIES:
        return known
    known |= set(config_class.attribute_map if family == "gpt2" else _ROPE_SPELLINGS)
    return known | set(_GEMMA_SPELLINGS if family == "gemma3_text" else ())


def with_defaults(given: Mapping[str, Any]) -> Any:
    """The config object of `transformers`, which is never a class from the model's own files."""
    known, family = _known_keys(given), given["model_type"]
    endings, kind = "ForCausalLM|(LMHead|Text)?Model", "a language model"
    if family in IMAGE_FAMILIES:
        endings, kind = "ForImageClassification|Model", "an image classifier or plain encoder"
    for name in given.get("architectures") or ():
        if not re.fullmatch(f"{FAMILIES[family]}({endings})", name):
            raise UserError(f"The architecture {name} is not supported: it is not {kind}.")
    for key in ("quantization_config", "quantization", "compression_config"):
        if given.get(key):
            raise UserError(
                f"The checkpoint is quantised ({key}={brief(given[key])}). Use the model that "
                "it was made from."
            )
    for key, value in given.items():
        if key in _FIXED and key in known:
            is_ignored = bool(value) != bool(_FIXED[key])
        else:
            is_ignored = bool(value) and key not in known and not _HARMLESS.fullmatch(key)
        if is_ignored:
            why = "asks for remote code, which is never run" * (key == "auto_map")
            raise UserError(
                f"{key}={brief(value)} {why or 'is not supported'}. To load it anyway, pass "
                f"config={{{key!r}: {_FIXED.get(key)}}}."
            )
    used = {key: x for key, x in given.items() if key in known and not _HARMLESS.fullmatch(key)}
    no_tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    try:
        return import_transformers().CONFIG_MAPPING[family](**copy.deepcopy(used), **no_tokens)
    except Exception as error:  # Its checks raise classes of their own.
        raise UserError(" ".join(str(error).split())) from None


def activation(config: Any, key: str) -> str:
    """Our name for the function under `key`."""
    require_choice(key, getattr(config, key), _ACTIVATIONS)
    return _ACTIVATIONS[getattr(config, key)]
