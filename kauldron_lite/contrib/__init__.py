"""Kauldron's `kd.contrib`. Each part is imported when it is first used."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from kauldron_lite._errors import explain_missing_names

if TYPE_CHECKING:
    from kauldron_lite.contrib import knnx, nn, train

__all__ = ["knnx", "nn", "train"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        explain_missing_names(__name__)(name)
    return importlib.import_module(f"{__name__}.{name}")
