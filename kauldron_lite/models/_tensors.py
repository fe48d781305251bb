"""Reads safetensors files a slice at a time, straight into the arrays that the slices belong in."""

import collections
import dataclasses
import pathlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from kauldron_lite._errors import UserError, import_extra
from kauldron_lite._hub import read_json

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("BF16", "F16", "F32", "F64")


class _Entry(NamedTuple):
    file: pathlib.Path
    name: str
    shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Tensors:
    """The tensors in some files, by name. Only their headers have been read."""

    entries: dict[str, _Entry]

    @classmethod
    def of_files(cls, files: Iterable[pathlib.Path]) -> Self:
        entries: dict[str, _Entry] = {}
        for path in files:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118
                    tensor = file.get_slice(name)
                    if name in entries:
                        raise UserError(f"{name} is in {entries[name].file.name} and {path.name}.")
                    entries[name] = _Entry(path, name, tuple(tensor.get_shape()))
        return cls(entries)

    @classmethod
    def of_model(cls, folder: pathlib.Path) -> Self:
        """Those of a model on the Hub: one file, or the shards that an index names."""
        if (folder / SINGLE).exists():
            return cls.of_files([folder / SINGLE])
        if not (folder / INDEX).exists():
            raise UserError(
                f"It has neither {SINGLE} nor {INDEX}, and no other format is read. To start "
                "from random weights, pass load_weights=False."
            )
        if not isinstance(shard_of := read_json(folder / INDEX).get("weight_map"), dict):
            raise UserError(f"Its {INDEX} has no weight_map.")
        beside = [path.name for path in folder.iterdir()]
        if absent := [shard for shard in shard_of.values() if shard not in beside]:
            raise UserError(f"Its {INDEX} names {absent[0]!r}, which is not beside it.")
        return cls.of_files(folder / shard for shard in sorted(set(shard_of.values())))

    def require_exactly(self, names: Iterable[str]) -> None:
        """Refuses a tensor that is missing, and one that would be left out."""
        wanted = set(names)
        for odd, problem in (
            (wanted - self.entries.keys(), "It lacks the tensor"),
            (self.entries.keys() - wanted, "The model has no place for its tensor"),
        ):
            if odd:
                more = f" and {len(odd) - 1} more" * (len(odd) > 1)
                raise UserError(f"{problem} {min(odd)}{more}.")

    def read(self, name: str, index: Any = slice(None)) -> np.ndarray:
        """A tensor, or a part of it. The file is opened each time, so that it leaves memory."""
        entry = self.entries[name]
        with _open(entry.file) as file:
            tensor = file.get_slice(entry.name)
            if (kind := tensor.get_dtype()) not in _FLOATS:
                raise UserError(f"The checkpoint is quantised: {name} is of the type {kind}.")
            return tensor[index]

    def array(self, names: Sequence[str], spec: Any, *, is_stacked: bool, transpose: bool) -> Any:
        """An array like `spec`: one tensor, or a stack of them. Each process reads its own shards.

        Args:
            names: The tensors, in the order of the stack.
            spec: The shape, the type and the sharding. With no sharding the array is NumPy's.
            is_stacked: Whether the first axis of `spec` runs over `names`.
            transpose: Whether the files hold a kernel `[*window, inputs, outputs]` as PyTorch
                does, as `[outputs, inputs, *window]`.
        """
        rank = len(spec.shape) - is_stacked
        order = pytorch_axes(rank) if transpose else range(rank)
        shape = tuple(spec.shape[is_stacked + axis] for axis in order)
        for name in names:
            if (found := self.entries[name].shape) != shape:
                raise UserError(f"{name} is {list(found)}, but the model needs {list(shape)}.")

        def shard(index: tuple[slice, ...]) -> np.ndarray:
            sizes = [len(range(n)[part]) for n, part in zip(spec.shape, index, strict=True)]
            out = np.empty(sizes, spec.dtype)
            pairs = zip(names[index[0]], out, strict=True) if is_stacked else [(names[0], out)]
            for name, place in pairs:
                tensor = self.read(name, tuple(index[is_stacked + axis] for axis in order))
                with np.errstate(over="ignore"):
                    place[...] = tensor.transpose(np.argsort(order))
                if not np.isfinite(place).all():
                    raise UserError(f"{name} holds a value that is not finite as {spec.dtype}.")
            return out

        if spec.sharding is None:
            return shard((slice(None),) * len(spec.shape))
        holders: dict[Any, list[Any]] = collections.defaultdict(list)
        for device, index in spec.sharding.addressable_devices_indices_map(spec.shape).items():
            holders[tuple(s.indices(n) for s, n in zip(index, spec.shape, strict=True))] += [device]
        pieces = []
        for bounds, devices in holders.items():
            values = shard(tuple(slice(*bound) for bound in bounds))
            pieces += jax.block_until_ready([jax.device_put(values, device) for device in devices])
        return jax.make_array_from_single_device_arrays(spec.shape, spec.sharding, pieces)


def pytorch_axes(rank: int) -> tuple[int, ...]:
    """The transposition that makes PyTorch's weight of a dense or convolutional kernel."""
    return (rank - 1, rank - 2, *range(rank - 2))


def _open(path: pathlib.Path) -> Any:
    safetensors = import_extra("safetensors", extra="pretrained")
    try:
        return safetensors.safe_open(path, framework="np")
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read {path.name}: {error}") from None
