"""Loaded data that the points of a sweep share, if nothing that the loading could read differs."""

import contextlib
import dataclasses
import hashlib
import inspect
import os
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

_T = TypeVar("_T")


class KeptData:
    """Holds the data of one run for the next. It never holds more than one run's."""

    def __init__(self) -> None:
        self._earlier: dict[bytes, Any] = {}
        self._in_use: dict[bytes, Any] = {}

    @contextlib.contextmanager
    def next_run(self) -> Iterator[None]:
        """In this block, an `InMemoryPipeline` takes what the last block has loaded alike."""
        self._earlier, self._in_use = self._earlier | self._in_use, {}
        _active.append(self)
        try:
            yield
        finally:
            _active.pop()

    def _get(self, recipe: Any, load: Callable[[], _T]) -> _T:
        key, kept = _fingerprint(recipe), self._earlier | self._in_use
        if key is not None and key in kept:
            return self._in_use.setdefault(key, kept[key])
        kept.clear()
        self._earlier.clear()
        draws, loaded = _random_states(), load()
        # A loader that draws from a global generator, or changes anything, has to run each time.
        if key is not None and (key, draws) == (_fingerprint(recipe), _random_states()):
            self._in_use[key] = loaded
        return loaded


_active: list[KeptData] = []


def load_or_reuse(recipe: Any, load: Callable[[], _T]) -> _T:
    """`load()`, or within a sweep what it gave the last run for an equal `recipe`."""
    return _active[-1]._get(recipe, load) if _active else load()


def _random_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _fingerprint(recipe: Any) -> bytes | None:
    digest = hashlib.sha256()
    try:
        # tensorboardX sets this variable when the first run imports it.
        settings = (
            {"CRC32C_SW_MODE": "auto"} | dict(os.environ),
            jax.config.values["jax_enable_x64"],
        )
        _Describer(types.SimpleNamespace(write=digest.update), 5).dump((recipe, settings))
    except Exception:  # Such as an open file. What cannot be compared is loaded again.
        return None
    return digest.digest()


class _Describer(pickle.Pickler):
    """Writes down a user's code with all that it refers to. Nobody reads the result back."""

    def reducer_override(self, obj: Any) -> Any:
        parts: Any
        if isinstance(obj, types.FunctionType):
            cells = [cell.cell_contents for cell in obj.__closure__ or ()]
            names = _names_in(obj.__code__) if _is_users(obj.__globals__.get("__name__")) else ()
            used = {name: obj.__globals__[name] for name in names if name in obj.__globals__}
            parts = obj.__module__, obj.__code__, obj.__defaults__, obj.__kwdefaults__, cells, used
        elif isinstance(obj, types.CodeType):
            parts = obj.co_qualname, obj.co_code, obj.co_consts, obj.co_names
        elif isinstance(obj, types.ModuleType):
            parts = obj.__name__, _is_users(obj.__name__) and _members(obj)
        elif isinstance(obj, type) and _is_users(obj.__module__):
            parts = obj.__qualname__, obj.__bases__, _members(obj)
        elif isinstance(obj, property):
            parts = obj.fget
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
    named = vars(owner).items()
    return {k: x for k, x in named if k == "__call__" or not k.startswith(("__", "_abc_"))}
