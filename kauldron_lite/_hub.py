"""The files of a pretrained model, from a folder or from the Hugging Face Hub."""

import json
import logging
import os
import pathlib
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from kauldron_lite._errors import UserError, import_extra

Source = str | os.PathLike[str]


def fetch(source: Source, patterns: Sequence[str], revision: str | None = None) -> pathlib.Path:
    """The folder `source`, or else one with those files of the model that has this name."""
    if (folder := pathlib.Path(source).expanduser()).is_dir():
        return folder
    if not isinstance(source, str) or source.startswith((".", "/", "~")) or folder.exists():
        raise UserError(f"{source} is not a folder.")
    hub = _import("huggingface_hub")
    from huggingface_hub.utils import tqdm

    class Bar(tqdm):
        """Shows only for a real download, and not for each look into the cache."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2})

    try:
        files = {"allow_patterns": list(patterns), "ignore_patterns": "*/*"}
        found = hub.snapshot_download(source, revision=revision, tqdm_class=Bar, **files)
    except hub.errors.GatedRepoError as error:
        raise UserError(
            f"{source!r} is a gated model. Accept its terms on its page of the Hugging Face Hub, "
            "then log in with `hf auth login`, or set HF_TOKEN."
        ) from error
    except Exception as error:  # Those of its HTTP client have no base in common with its own.
        reason = " ".join(str(error).split())
        raise UserError(
            f"{source!r} is not a folder and cannot be fetched from the Hugging Face Hub. Check "
            f"the name and the network; a private model needs `hf auth login`.\n  {reason:.300}"
        ) from error
    return pathlib.Path(found)


def lasting_name(source: Source) -> str:
    """A name on the Hub, or a folder that stays the same one if the current folder changes."""
    folder = pathlib.Path(source).expanduser()
    return os.path.abspath(folder) if folder.is_dir() else os.fspath(source)


def import_transformers() -> ModuleType:
    """`transformers`, without its notice that PyTorch is missing."""

    def is_news(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(is_news)
    try:
        return _import("transformers")
    finally:
        logger.removeFilter(is_news)


def _import(name: str) -> ModuleType:
    """Without tqdm's warning in a notebook that lacks widgets, where it falls back on text."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")
        import_extra("tqdm.auto", extra="pretrained")
    return import_extra(name, extra="pretrained")


def read_json(path: pathlib.Path) -> dict[str, Any]:
    """The object in a JSON file."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a JSON object.")
    return content
