"""String keys, such as `preds.logits` or `batch.label[:, 0]`, into nested values."""

from kauldron_lite._errors import explain_missing_names
from kauldron_lite.kontext._builder import PathBuilder as PathBuilder
from kauldron_lite.kontext._builder import path_builder_from
from kauldron_lite.kontext._keys import (
    REQUIRED,
    Key,
    KeyTree,
    get_keypaths,
    is_key_annotated,
    resolve_from_keyed_obj,
    resolve_from_keypaths,
)
from kauldron_lite.kontext._path import Path
from kauldron_lite.kontext._path import dotted as dotted
from kauldron_lite.kontext._path import has_wildcard as has_wildcard
from kauldron_lite.kontext._trees import MissingPathError as MissingPathError
from kauldron_lite.kontext._trees import filter_by_path, flatten_with_path, get_by_path, set_by_path
from kauldron_lite.kontext._trees import find_paths as find_paths

__all__ = [
    "REQUIRED",
    "Key",
    "KeyTree",
    "Path",
    "filter_by_path",
    "flatten_with_path",
    "get_by_path",
    "get_keypaths",
    "is_key_annotated",
    "path_builder_from",
    "resolve_from_keyed_obj",
    "resolve_from_keypaths",
    "set_by_path",
]

__getattr__ = explain_missing_names(__name__)
