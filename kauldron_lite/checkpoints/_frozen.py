"""Weights that keep their initial values are stored once, in a folder that all steps share.

Each save compares their bits with those at the start, so nothing rests on what an optimizer or a
callback is thought to do. While the folder is intact, it is never changed or deleted.
"""

import contextlib
import logging
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from kauldron_lite.checkpoints import _hosts, _writing
from kauldron_lite.checkpoints._errors import DamagedCheckpointError, FrozenWeightsError
from kauldron_lite.checkpoints._manifest import Manifest
from kauldron_lite.checkpoints._store import Store

_log = logging.getLogger(__name__)
Fingerprints = dict[str, str]  # By the name of the leaf
_TYPES = ("float32", "bfloat16", "float16", "int32", "uint32", "int8", "uint8")
_LEAST_BYTES, _LEAST_SHARE = 2**20, 0.1  # Below these, a step that stands alone is worth more.


def at_start(store: Store, leaves: Mapping[str, Any], is_new: bool) -> Fingerprints:
    """The initial values of the weights that may be frozen: those without optimizer state."""
    optimized = {
        name[cut.start() :]
        for name in leaves
        if name.startswith("opt_state")
        for cut in re.finditer(r"[.\[]", name)
    }
    idle = [name for name in _weights(leaves) if name.removeprefix("params") not in optimized]
    if not _are_large(idle, leaves):
        return {}
    return _stored(store) or (_fingerprints(idle, leaves) if is_new else {})


def unchanged(initial: Fingerprints, leaves: Mapping[str, Any]) -> Fingerprints:
    """Those that still have their initial values, if they are enough to matter."""
    same = dict(x for x in _fingerprints(initial, leaves).items() if x in initial.items())
    return same if _are_large(same, leaves) else {}


def share(store: Store, same: Fingerprints, leaves: Mapping[str, Any]) -> Fingerprints:
    """Those of `same` that the shared folder holds. If it is absent or broken, it is written."""
    if not same or all(name in same for name in leaves if name.startswith("params")):
        return {}  # Until one weight has moved, the others cannot be told to be frozen.
    if stored := _stored(store):
        return dict(x for x in same.items() if x in stored.items())
    _write(store, same, leaves)
    _log.info(
        "Frozen weights are in %s. A copy of a checkpoint needs it too.", store.frozen.path(0)
    )
    return same


def rebuild(store: Store, wanted: list[Fingerprints], leaves: Mapping[str, Any]) -> None:
    """Writes the shared folder anew from a new run's state, if that serves every checkpoint."""
    found = _fingerprints({name: None for names in wanted for name in names}, leaves)
    if odd := [name for names in wanted for name in names if found.get(name) != names[name]]:
        raise FrozenWeightsError(f"A new run would start with another `{odd[0]}`.")
    _write(store, found, leaves)
    _log.warning(
        "%s was missing or damaged. It has been rebuilt from the run's initial weights, which "
        "match its fingerprints.",
        store.frozen.path(0),
    )


def _write(store: Store, fingerprints: Fingerprints, leaves: Mapping[str, Any]) -> None:
    """It is durable before any step names it."""
    chosen = {name: leaves[name] for name in fingerprints}
    _writing.start(store.frozen, 0, chosen, force=True, metrics={}, progress=fingerprints).result()


def _stored(store: Store) -> Fingerprints | None:
    """What the shared folder holds, if every file is there at its size."""

    def look() -> Fingerprints | None:
        with contextlib.suppress(FileNotFoundError, DamagedCheckpointError):
            manifest = Manifest.read(folder := store.frozen.path(0))
            sizes = ((folder / manifest.arrays / x, n) for x, (n, _) in manifest.files.items())
            if all(file.exists() and file.stat().length == size for file, size in sizes):
                return manifest.progress
        return None

    return _hosts.on_primary(look)


def _weights(leaves: Mapping[str, Any]) -> list[str]:
    names = (name for name in leaves if name.startswith(("params", "collections")))
    return [name for name in names if str(getattr(leaves[name], "dtype", None)) in _TYPES]


def _are_large(names: Collection[str], leaves: Mapping[str, Any]) -> bool:
    size, total = (sum(leaves[x].nbytes for x in group) for group in (names, _weights(leaves)))
    return size >= max(_LEAST_BYTES, _LEAST_SHARE * total)


def _fingerprints(names: Collection[str], leaves: Mapping[str, Any]) -> Fingerprints:
    sums = jax.device_get({x: _hash(leaves[x]) for x in _weights(leaves) if x in names})
    return {
        x: f"{leaves[x].dtype}{list(leaves[x].shape)}:{a:08x}{b:08x}" for x, (a, b) in sums.items()
    }


@jax.jit
def _hash(array: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two sums of every value mixed with its position, and so the same under any sharding."""

    def mix(x: jax.Array) -> jax.Array:  # MurmurHash3's finalizer, which is one to one.
        x = (x ^ x >> 16) * jnp.uint32(0x85EBCA6B)
        x = (x ^ x >> 13) * jnp.uint32(0xC2B2AE35)
        return x ^ x >> 16

    bits = array.view(f"uint{8 * array.dtype.itemsize}").astype(jnp.uint32)
    position = jnp.uint32(0)
    for axis, index in enumerate(jnp.indices(array.shape, jnp.uint32, sparse=True)):
        position += index * jnp.uint32(math.prod(array.shape[axis + 1 :]) % 2**32)
    first = mix(bits + mix(position))
    lanes, zeros = (first, mix(first ^ position)), (jnp.uint32(0), jnp.uint32(0))
    return jax.lax.reduce(lanes, zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), range(array.ndim))
