"""Reaches the layers of an NNX or Equinox model, which have no interceptors of their own.

In the copy of the model that a call runs on, each layer has a subclass of its own class and
carries a tag. Both travel with the layer through `vmap`, `scan` and `remat`.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.extend.core import get_opaque_trace_state

Path: TypeAlias = tuple[str, ...]


class LayerCall(NamedTuple):
    """A layer of any style, about to be called. `run()` makes the call."""

    path: Path
    kind: str  # The name of its class.
    method: str
    run: Callable[[], Any]
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]


Watcher: TypeAlias = Callable[[LayerCall], Any]  # It returns what the layer is to return.


@dataclasses.dataclass(frozen=True)
class Tag:
    """A layer's path. Layers whose tags are equal can be stacked, and share their traces."""

    path: Path = dataclasses.field(compare=False)
    identity: Hashable

    @classmethod
    def at(cls, path: Path) -> "Tag":
        mark = _outputs.get().mark
        return cls(path, None if mark is None else (mark, path))


class _Outputs(NamedTuple):
    prefix: Path
    mark: Hashable  # If not None, it makes the tags of this pass differ.
    trace: Any
    by_path: dict[Path, tuple[Any, ...]]


_watchers: contextvars.ContextVar[tuple[Watcher, ...]] = contextvars.ContextVar("_", default=())
_outputs: contextvars.ContextVar[_Outputs] = contextvars.ContextVar("_")


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[Any]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def watching(watcher: Watcher) -> contextlib.AbstractContextManager[Any]:
    """A block in which the calls of layers go through `watcher`."""
    return _setting(_watchers, (*_watchers.get(), watcher))


def recording(prefix: Path, run: Callable[[], Any]) -> contextlib.AbstractContextManager[_Outputs]:
    """A block for `run` that keeps the outputs of the layers of the model at `prefix`.

    One inside a transformation that the model itself opens has no value outside, and is left out.
    """
    is_apart = bool(_watchers.get()) and _keeps_layers_apart(run)
    outputs = _Outputs(prefix, prefix if is_apart else None, get_opaque_trace_state(), {})
    return _setting(_outputs, outputs)


def _keeps_layers_apart(run: Callable[[], Any]) -> bool:
    """If a model stacks its layers in the call, watchers see them all under the first's path."""

    def attempt() -> None:
        run()

    with _setting(_watchers, ()), _setting(_outputs, _Outputs((), "attempt", None, {})):
        try:
            jax.eval_shape(attempt)
        except (TypeError, ValueError):
            return False
    return True


def call_layer(tag: Tag | None, call: LayerCall) -> Any:
    """Makes a call in view of the watchers. A layer with no tag was made during the pass."""
    if tag is None or not tag.path or (outputs := _outputs.get(None)) is None:
        return call.run()
    call = call._replace(path=(*outputs.prefix, *tag.path))
    for watcher in _watchers.get():
        call = call._replace(run=functools.partial(watcher, call))
    output = call.run()
    if get_opaque_trace_state() == outputs.trace:
        arrays = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else None, output)
        key = (*tag.path, "__call__")
        outputs.by_path[key] = (*outputs.by_path.get(key, ()), arrays)
    return output
