"""Tells whether two objects that were built apart would behave alike, their code included."""

import dataclasses
import hashlib
import inspect
import math
import os
import pickle
import random
import sys
import types
from collections.abc import Iterator
from typing import Any

import flax
import jax
import numpy as np

_JITTED: Any = type(jax.jit(lambda: None))
_WRAPPED = ("__wrapped__", "jvp", "fwd", "bwd", "nondiff_argnums")
_LINEN_BOOKKEEPING = {"_id", "_state", "_parent_ref"}


def fingerprint(
    value: Any, *, same_classes: bool = False, max_bytes: float = math.inf
) -> bytes | None:
    """A hash of `value` and the process's settings. None for what cannot be compared.

    A user's code is known by all that it refers to, and an installed library's by itself.

    Args:
        value: Anything.
        same_classes: Whether a class that was defined again counts as another. That is for a
            caller who hands instances on, which a Linen module never is.
        max_bytes: Gives up on a larger value.
    """
    # tensorboardX sets this variable when the first run imports it.
    environment = {"CRC32C_SW_MODE": "auto"} | dict(os.environ)
    settings = environment, jax.config.values["jax_enable_x64"], repr(flax.config)
    digest = _Digest(max_bytes)
    try:
        _Describer(digest, same_classes).dump((value, settings))
    except Exception:  # Such as an open file.
        return None
    return digest.hash.digest()


def random_states() -> bytes:
    """It changes with each draw from the global generators of Python and NumPy."""
    return pickle.dumps((random.getstate(), np.random.get_state()))


class _Digest:
    def __init__(self, max_bytes: float) -> None:
        self.hash, self._room = hashlib.sha256(), max_bytes

    def write(self, data: Any) -> None:
        self._room -= memoryview(data).nbytes
        if self._room < 0:
            raise OverflowError
        self.hash.update(data)


class _Describer(pickle.Pickler):
    """Writes down a user's code with all that it refers to. Nobody reads the result back."""

    def __init__(self, digest: _Digest, same_classes: bool) -> None:
        super().__init__(digest, protocol=5)
        self._same_classes = same_classes

    def reducer_override(self, obj: Any) -> Any:
        parts: Any
        if isinstance(obj, types.FunctionType):
            cells = [cell.cell_contents for cell in obj.__closure__ or ()]
            names = _names_in(obj.__code__) if _is_users(obj.__globals__.get("__name__")) else ()
            used = {name: obj.__globals__[name] for name in names if name in obj.__globals__}
            defaults = obj.__defaults__, obj.__kwdefaults__
            parts = obj.__module__, obj.__code__, defaults, cells, used, _members(obj)
        elif isinstance(obj, types.CodeType):
            parts = obj.co_qualname, obj.co_code, obj.co_consts, obj.co_names
        elif isinstance(obj, types.ModuleType):
            parts = obj.__name__, _is_users(obj.__name__) and _members(obj)
        elif isinstance(obj, type) and _is_users(obj.__module__):
            is_handed_on = self._same_classes and not issubclass(obj, flax.linen.Module)
            parts = obj.__qualname__, obj.__bases__, _members(obj), is_handed_on and id(obj)
        elif isinstance(obj, property):
            parts = obj.fget
        elif isinstance(obj, staticmethod | classmethod):
            parts = type(obj), obj.__func__
        elif isinstance(obj, _JITTED | jax.custom_jvp | jax.custom_vjp):
            parts = type(obj).__name__, [getattr(obj, name, None) for name in _WRAPPED]
        elif isinstance(obj, jax.Device):
            parts = obj.platform, obj.id
        elif isinstance(obj, flax.linen.Module):
            parts = type(obj), {k: x for k, x in vars(obj).items() if k not in _LINEN_BOOKKEEPING}
        elif dataclasses.is_dataclass(obj) and type(obj).__module__.startswith("kauldron_lite."):
            parts = type(obj), [getattr(obj, field.name) for field in dataclasses.fields(obj)]
        else:
            return NotImplemented
        return tuple, (), parts  # As its state, `parts` may lead back to `obj`.


def _is_users(module: str | None) -> bool:
    root = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return not (root in {"kauldron_lite", *sys.stdlib_module_names} or "-packages" in file)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)


def _members(owner: Any) -> dict[str, Any]:
    """Without Python's own bookkeeping."""
    return {
        name: x
        for name, x in vars(owner).items()
        if inspect.isfunction(x) or name == "__call__" or not name.startswith(("__", "_abc_"))
    }
