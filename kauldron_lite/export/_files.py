"""The files of an export, and how they reach their folder."""

import json
import logging
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils

from kauldron_lite._errors import UserError, import_extra, require_folder_name
from kauldron_lite.data import Classes
from kauldron_lite.export import _orbax
from kauldron_lite.kontext import dotted
from kauldron_lite.sharding import is_primary
from kauldron_lite.state import TrainState

WEIGHTS, FORWARD = "model.safetensors", "forward.jax_exported"
_log = logging.getLogger(__name__)


def by_path(tree: Any, root: str) -> dict[str, Any]:
    """The leaves in JAX's order, by dotted path. A tree that is one array goes by `root`."""
    return _by_name([(dotted(path) or root, x) for path, x in jax.tree.leaves_with_path(tree)])


def weights_by_path(state: TrainState) -> dict[str, Any]:
    """The parameters, and then the other variables below `collections.`."""
    trees = (state.params, {"collections": state.collections})
    return _by_name([pair for tree in trees for pair in by_path(tree, "params").items()])


def weights_file(state: TrainState, classes: Classes) -> bytes:
    """Every variable of the model as safetensors. All processes must call it."""
    return _safetensors(_on_host(weights_by_path(state)), {"step": str(int(state.step))}, classes)


def layout_files(model: Any, state: TrainState, layout: str, classes: Classes) -> dict[str, bytes]:
    """What the model makes of its weights for another library."""
    has_others = layout != _orbax.LAYOUT and hasattr(model, "export_collections")
    others = model.export_collections(_on_host(state.collections), layout) if has_others else {}
    if jax.tree.leaves(state.collections) and not others:
        _log.warning("The layout %r leaves out %s.", layout, " and ".join(state.collections))
    if layout == _orbax.LAYOUT and layout not in getattr(model, "export_layouts", ()):
        return _orbax.files_of(_on_host(state.params))
    model = model.with_classes(classes) if hasattr(model, "with_classes") else model
    texts = model.export_files(layout) if hasattr(model, "export_files") else {}
    has_name = hasattr(model, "export_weights_name")
    weights_name = model.export_weights_name(layout) if has_name else WEIGHTS
    for name in (weights_name, *texts):
        require_folder_name("a file of a layout", name)
    tensors = {**model.export_params(_on_host(state.params), layout), **others}
    weights = _safetensors(tensors, {"format": "pt"}, classes)
    files = {name: x.encode() if isinstance(x, str) else x for name, x in texts.items()}
    return {weights_name: weights} | files


def write(
    folder: epath.Path, files: Mapping[str, bytes], *, overwrite: bool, outdated: Sequence[str] = ()
) -> None:
    """Drafts all the files, and only then moves them into place and removes the `outdated`."""
    if not is_primary():
        return
    is_new = not folder.exists()
    draft = (folder.parent if is_new else folder) / f".draft-{secrets.token_hex(4)}"
    entries = list(dict.fromkeys(name.partition("/")[0] for name in files))
    try:
        existing = [name for name in (*entries, *outdated) if (folder / name).exists()]
        if existing and not overwrite:
            raise UserError(
                f"{folder / existing[0]} exists. Choose another folder, or ask for it to be "
                "replaced with --overwrite or overwrite=True."
            )
        draft.mkdir(parents=True)
        for name, data in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(data)
        if is_new:
            draft.rename(folder)
            return
        for name in set(existing) - set(files):
            (folder / name).rmtree() if name in entries else (folder / name).unlink()
        for name in entries:
            (draft / name).replace(folder / name)
    except OSError as error:
        raise UserError(f"Cannot export to {folder}: {error}") from error
    finally:
        if draft.exists():
            draft.rmtree()


def _by_name(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(named := dict(pairs)) < len(pairs):
        names = [name for name, _ in pairs]
        raise UserError(f"Two arrays have the path {max(names, key=names.count)!r}. Rename one.")
    return named


def _on_host(tree: Any) -> Any:
    def fetch(x: Any) -> np.ndarray:
        is_here = getattr(x, "is_fully_addressable", True)
        return np.asarray(x if is_here else multihost_utils.process_allgather(x, tiled=True))

    return jax.tree.map(fetch, tree)


def _safetensors(arrays: Mapping[str, Any], metadata: dict[str, str], classes: Classes) -> bytes:
    metadata = metadata | ({"classes": json.dumps(classes)} if classes else {})
    # The library copies an array's memory as it lies, and so would scramble a transposed one.
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return import_extra("safetensors.numpy", extra="export").save(dense, metadata)
