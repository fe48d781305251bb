"""Configs that read as constructor calls, and stay editable until they are resolved."""

from kauldron_lite._errors import explain_missing_names
from kauldron_lite.konfig._config import (
    ConfigDict,
    ConfigDictLike,
    ref_copy,
    register_default_values,
)
from kauldron_lite.konfig._differences import differences as differences
from kauldron_lite.konfig._display import for_notebook as for_notebook
from kauldron_lite.konfig._files import ConfigFile as ConfigFile
from kauldron_lite.konfig._hashable import with_hashable_dicts as with_hashable_dicts
from kauldron_lite.konfig._imports import imports, mock_modules
from kauldron_lite.konfig._json import CONFIG_MODULE_PREFIX as CONFIG_MODULE_PREFIX
from kauldron_lite.konfig._literals import FlagText as FlagText
from kauldron_lite.konfig._nodes import redefined_classes as redefined_classes
from kauldron_lite.konfig._overrides import apply_overrides as apply_overrides
from kauldron_lite.konfig._refs import WithRef, placeholder, ref_fn, required
from kauldron_lite.konfig._resolve import resolve

__all__ = [
    "ConfigDict",
    "ConfigDictLike",
    "WithRef",
    "imports",
    "mock_modules",
    "placeholder",
    "ref_copy",
    "ref_fn",
    "register_default_values",
    "required",
    "resolve",
]

__getattr__ = explain_missing_names(__name__)
