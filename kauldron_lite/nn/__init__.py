"""Layers, models that take their inputs by key, and the switch between training and evaluation.

Some of these names lie in packages above this one, and are imported on first use.
"""

import importlib
from typing import Any

from kauldron_lite._errors import explain_missing_names
from kauldron_lite.nn._adapters import Wrapper as Wrapper
from kauldron_lite.nn._adapters import is_adapter as is_adapter
from kauldron_lite.nn._inputs import PicksInputs as PicksInputs
from kauldron_lite.nn._inputs import model_inputs as model_inputs
from kauldron_lite.nn._interms import interms_property
from kauldron_lite.nn._layers import Dropout, Identity, Rearrange, Reduce
from kauldron_lite.nn._mode import set_train_property, train_property
from kauldron_lite.nn._models import DummyModel, FlatAutoencoder, Sequential
from kauldron_lite.nn._preloaded import Preloaded
from kauldron_lite.nn._preloaded import Preloads as Preloads
from kauldron_lite.nn._preloaded import loading_nothing as loading_nothing
from kauldron_lite.nn._preloaded import with_loaded as with_loaded

__all__ = [
    "Chatbot",
    "ConvNet",
    "Detokenize",
    "Dropout",
    "DummyModel",
    "ExternalModule",
    "FlatAutoencoder",
    "Functional",
    "Gpt2",
    "Identity",
    "ImprovedMultiHeadDotProductAttention",
    "LearnedEmbedding",
    "Lora",
    "Mlp",
    "ParallelAttentionBlock",
    "PatchifyEmbed",
    "PostNormBlock",
    "PreNormBlock",
    "Preloaded",
    "Rearrange",
    "Reduce",
    "Sampler",
    "Sequential",
    "Tokenize",
    "TransformerMLP",
    "Vit",
    "VitAutoEncoder",
    "VitEncoder",
    "from_pretrained",
    "interms_property",
    "set_train_property",
    "train_property",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        explain_missing_names(__name__)(name)
    package = "external" if name in ("ExternalModule", "Functional") else "models"
    return getattr(importlib.import_module(f"kauldron_lite.{package}"), name)


def __dir__() -> list[str]:
    return __all__
