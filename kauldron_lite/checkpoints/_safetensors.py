"""The init transform that starts a run from weights in safetensors files."""

import contextlib
import dataclasses
import logging
import pathlib
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kauldron_lite._errors import UserError, import_extra, located, suggest
from kauldron_lite._hub import Source, fetch, read_json
from kauldron_lite._inherit import Inheriting, inherit
from kauldron_lite._paths import as_readable, is_remote
from kauldron_lite.checkpoints import _hosts, _leaves, _loaders
from kauldron_lite.kontext import dotted
from kauldron_lite.nn import is_adapter
from kauldron_lite.state import InitTransform, TrainState

_log = logging.getLogger(__name__)

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_Tensors = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class SafetensorsLoader(InitTransform, Inheriting):
    """An `init_transform` that loads the model's weights from safetensors files.

    Every weight needs a tensor, and every tensor a weight. Only the adapters of a `kd.nn.Lora` stay
    as they are when the files hold none.

    Attributes:
        source: A folder, local or in `gs://`, or the name of a model on the Hugging Face Hub.
        layout: None if tensors are named by dotted path, as an export names them. Otherwise one of
            the model's `export_layouts`, such as "huggingface", or a function that names them so.
        revision: The branch, tag or commit on the Hub.
        ignore_model_keys: Patterns, such as `head.*`, of weights that the files may lack.
        ignore_restored_keys: Patterns of tensors to leave out, as `layout` has named them.
        model: The model that defines `layout`.
    """

    source: Source
    layout: str | Callable[[_Tensors], _Tensors] | None = None
    revision: str | None = None
    ignore_model_keys: Sequence[str] = ()
    ignore_restored_keys: Sequence[str] = ()
    model: Any = inherit("model")

    def __post_init__(self) -> None:
        _loaders.require_pattern_lists(self)

    def transform(self, state: TrainState) -> TrainState:
        trees = (state.params, {"collections": state.collections})
        leaves = {dotted(path[1:]): x for path, x in jax.tree.leaves_with_path(trees)}
        with located(f"Cannot load {self.source}"):
            tensors = _hosts.on_all(self._read)
            for name in _named(tensors, self.ignore_restored_keys, "ignore_restored_keys"):
                del tensors[name]
            if tensors and leaves and tensors.keys().isdisjoint(leaves):
                names = f"{min(tensors)!r}, not like {min(leaves)!r}"
                raise UserError(f"Its tensors have names like {names}. Check `layout`.")
            optional = _named(leaves, self.ignore_model_keys, "ignore_model_keys")
            if self.layout == "adapters":
                optional |= {name for name in leaves if not is_adapter(name)}
            elif not any(map(is_adapter, tensors)):
                optional |= set(filter(is_adapter, leaves))
            wanted = {n: x for n, x in leaves.items() if n in tensors or n not in optional}
            tensors = {name: _cast(name, x, wanted.get(name, x)) for name, x in tensors.items()}
            specs = {name: _leaves.spec_of(name, x) for name, x in tensors.items()}
            _leaves.require_fit(
                specs,
                wanted,
                "Its tensors do not fit the model. To leave some out, use ignore_model_keys and "
                "ignore_restored_keys.",
            )
        loaded = {name: _leaves.decode(tensors[name], specs[name], x) for name, x in wanted.items()}
        _log.info("Loaded %d arrays from %s.", len(loaded), self.source)
        params, rest = jax.tree.unflatten(jax.tree.structure(trees), (leaves | loaded).values())
        return state.replace(params=params, **rest)

    def _read(self) -> _Tensors:
        if isinstance(self.layout, str):
            self._require_filled("model")
            known = self.model.export_layouts if hasattr(self.model, "import_params") else ()
            if self.layout not in known:
                hint = suggest(self.layout, known)
                raise UserError(f"The model reads no layout {self.layout!r}. {hint}")
        with self._local_folder() as folder:
            tensors = _read_folder(folder)
            if isinstance(self.layout, str):
                return self.model.import_params(tensors, self.layout, folder)
        return tensors if self.layout is None else dict(self.layout(tensors))

    @contextlib.contextmanager
    def _local_folder(self) -> Iterator[pathlib.Path]:
        patterns = ["model*.safetensors", _INDEX, "config.json", "lora.json"]
        if not is_remote(self.source):
            yield fetch(self.source, patterns, self.revision)
            return
        with tempfile.TemporaryDirectory() as name:
            for file in (x for pattern in patterns for x in as_readable(self.source).glob(pattern)):
                with file.open("rb") as remote, pathlib.Path(name, file.name).open("wb") as local:
                    shutil.copyfileobj(remote, local)  # type: ignore[misc]
            yield pathlib.Path(name)


def _read_folder(folder: pathlib.Path) -> _Tensors:
    if (folder / _SINGLE).exists():
        return _read_file(folder / _SINGLE)
    if not (folder / _INDEX).exists():
        raise UserError(f"It has neither {_SINGLE} nor {_INDEX}.")
    shard_of = read_json(folder / _INDEX).get("weight_map")
    beside = [path.name for path in folder.iterdir()]
    if not isinstance(shard_of, dict):
        raise UserError(f"Its {_INDEX} has no weight_map.")
    if absent := [shard for shard in shard_of.values() if shard not in beside]:
        raise UserError(f"Its {_INDEX} names {absent[0]!r}, which is not beside it.")
    tensors: _Tensors = {}
    for shard in sorted(set(shard_of.values())):
        found = _read_file(folder / shard)
        if odd := found.keys() ^ {name for name in shard_of if shard_of[name] == shard}:
            raise UserError(f"Its {_INDEX} and {shard} disagree about {min(odd)}.")
        tensors |= found
    return tensors


def _read_file(path: pathlib.Path) -> _Tensors:
    safetensors = import_extra("safetensors.numpy", extra="pretrained")
    try:
        return safetensors.load_file(path)
    except Exception as error:  # Its own class for a damaged file, and others for odd types.
        raise UserError(f"Cannot read {path.name}: {error}") from None


def _named(names: Iterable[str], patterns: Sequence[str], field: str) -> set[str]:
    """The names that a pattern matches, or that lie below a match."""
    paths, found = [tuple(name.split(".")) for name in names], set()
    for pattern in patterns:
        if not (matches := _loaders.matching(paths, [pattern])):
            _log.warning("%s has %r, which matches nothing.", field, pattern)
        found |= {".".join(path) for path in matches}
    return found


def _cast(name: str, tensor: np.ndarray, weight: Any) -> np.ndarray:
    """Floats take the type of their weight. Any other change of type is a misfit."""
    are_floats = all(jnp.issubdtype(x.dtype, jnp.floating) for x in (tensor, weight))
    if not are_floats or tensor.dtype == weight.dtype:
        return tensor
    with np.errstate(over="ignore"):
        cast = tensor.astype(weight.dtype)
    if (lost := np.isinf(cast) & np.isfinite(tensor)).any():
        raise UserError(f"{name} holds {tensor[lost][0]}, which does not fit its {weight.dtype}.")
    return cast
