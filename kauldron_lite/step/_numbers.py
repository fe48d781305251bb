"""Makes the numbers inside a function arguments of the program that calls it.

A learning rate cannot be traced through a config, since Python compares it on the way. So the
function is traced as it is, and replayed with each constant read from one array. Runs that differ
only in those constants then have the same program.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util

from kauldron_lite._copies import copy_with
from kauldron_lite.optim import RERUN_NAME
from kauldron_lite.step._trees import variables_read

NUMBERS = jax.ShapeDtypeStruct((1024,), np.uint32)  # Those that find no room stay constants.
_LARGEST_TABLE = 64  # Such as the boundaries of a schedule.


class Numbers:
    """The constants that traces have met so far, each at a place that it keeps."""

    def __init__(self) -> None:
        self._words: list[int] = []
        self._starts: dict[Hashable, int] = {}

    def __len__(self) -> int:
        return len(self._words)

    def packed(self) -> np.ndarray:
        """The argument. It is complete once the program has been traced."""
        return np.pad(np.array(self._words, np.uint32), (0, NUMBERS.size - len(self._words)))

    def start_of(self, key: Hashable, words: np.ndarray) -> int | None:
        """Where these words are kept, or None if there is no room."""
        if key not in self._starts and len(self._words) + words.size <= NUMBERS.size:
            self._starts[key] = len(self._words)
            self._words += words.tolist()
        return self._starts.get(key)


class Lifter(contextlib.ExitStack):
    """Within its block, has functions read their constants from the traced argument `packed`.

    With no such argument it changes nothing.
    """

    def __init__(self, numbers: Numbers | None = None, packed: Any = None) -> None:
        super().__init__()
        is_traced = isinstance(packed, jax.core.Tracer)
        self._source = (numbers, packed) if numbers is not None and is_traced else None
        self._read: dict[int, Any] = {}
        self.callback(setattr, self, "_source", None)
        self.callback(self._read.clear)

    def has_read(self, array: Any) -> bool:
        """Whether a lifted function has used the value of this very array."""
        return id(array) in self._read

    def function(self, function: Callable[..., Any], name: str = "") -> Callable[..., Any]:
        """`function`, lifted. A `name` keeps its numbers apart from those of its like."""

        @functools.wraps(function)
        def lifted(*args: Any, **kwargs: Any) -> Any:
            if self._source is None:
                return function(*args, **kwargs)
            traced, out = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()
            read = variables_read(traced.jaxpr)
            pairs = zip(traced.jaxpr.constvars, traced.consts, strict=True)
            self._read.update({id(array): array for var, array in pairs if id(var) in read})
            results = _Replay(*self._source, {}).run(traced, (name,))
            return jax.tree.unflatten(jax.tree.structure(out), results)

        return lifted

    def method(self, owner: Any, method: str, name: str = "") -> Any:
        """A copy of `owner` with one method lifted, or `owner` if that cannot be."""
        if self._source is None or not (plain := getattr(owner, method, None)):
            return owner
        lifted, trace = self.function(plain, name), core.get_opaque_trace_state()
        if isinstance(owner, tuple) or not hasattr(owner, "__dict__"):  # As Optax's are.
            return copy_with(owner, **{method: lifted})

        @functools.wraps(plain)
        def in_this_trace_only(*args: Any, **kwargs: Any) -> Any:
            # The copy may equal `owner`, for which a `jax.jit` would then reuse what it traced.
            return (lifted if core.get_opaque_trace_state() == trace else plain)(*args, **kwargs)

        clone = copy_with(owner, **{method: in_this_trace_only})
        self.callback(vars(clone).pop, method)  # A loss lives on as the parent of its state.
        return clone


@dataclasses.dataclass(frozen=True)
class _Replay:
    """Evaluates a jaxpr. Constants inside its loops, or in a model that it runs, stay as they are.

    A number is known by its value and its line. All weights so share the one on a line of an
    optimizer, while two that happen to be equal stay apart.
    """

    numbers: Numbers
    packed: jax.Array
    read: dict[Hashable, jax.Array]
    by_line: bool = True  # Not within `jax.jit`, whose lines may be those of an earlier caller.

    def run(self, traced: Any, place: tuple[Any, ...], *args: Any) -> list[Any]:
        jaxpr = traced.jaxpr
        values = dict(zip(jaxpr.invars, args, strict=True))
        for var, constant in zip(jaxpr.constvars, traced.consts, strict=True):
            values[var] = self._number(constant, var.aval, place)

        def value_of(atom: Any, place: Hashable, *, lift: bool = True) -> Any:
            if not isinstance(atom, core.Literal):
                return values[atom]
            return self._number(atom.val, atom.aval, place) if lift else atom.val

        for eqn in jaxpr.eqns:
            line = (*place, self.by_line and source_info_util.summarize(eqn.source_info))
            inputs = [value_of(x, (*line, i), lift=_pays(eqn, i)) for i, x in enumerate(eqn.invars)]
            with source_info_util.user_context(eqn.source_info.traceback), eqn.ctx.manager:
                values.update(zip(eqn.outvars, self._apply(eqn, line, inputs), strict=True))
        return [value_of(x, (*place, i)) for i, x in enumerate(jaxpr.outvars)]

    def _apply(self, eqn: Any, place: tuple[Any, ...], inputs: Sequence[Any]) -> Sequence[Any]:
        primitive, params = eqn.primitive, eqn.params
        if primitive is core.primitives.jit_p and params["name"] != RERUN_NAME:
            return dataclasses.replace(self, by_line=False).run(params["jaxpr"], place, *inputs)
        if primitive is core.primitives.cond_p and "branches_platforms" not in params:
            branches = [  # What one of them reads does not exist outside it.
                functools.partial(dataclasses.replace(self, read={}).run, branch, place)
                for branch in params["branches"]
            ]
            return jax.lax.switch(inputs[0], branches, *inputs[1:])
        results = primitive.bind(*inputs, **primitive.get_bind_params(params))
        return results if primitive.multiple_results else [results]

    def _number(self, constant: Any, aval: Any, place: Hashable) -> Any:
        is_number = any(jax.dtypes.issubdtype(aval.dtype, x) for x in (np.floating, np.integer))
        if isinstance(constant, jax.core.Tracer) or not is_number or aval.size > _LARGEST_TABLE:
            return constant
        value = np.asarray(constant, aval.dtype)
        key = (place, value.dtype, value.shape, value.tobytes())
        if key not in self.read:
            wide = value if value.itemsize >= 4 else value.astype(np.float32)  # Which is exact.
            words = wide.ravel().view(np.uint32)
            if (start := self.numbers.start_of(key, words)) is None:
                return constant
            read = jax.lax.reshape(self._words_at(start, words.size, wide.dtype), value.shape)
            self.read[key] = jax.lax.convert_element_type(read, value.dtype)
        return self.read[key]

    def _words_at(self, start: int, count: int, dtype: np.dtype) -> jax.Array:
        if dtype.itemsize > 4:
            return jax.lax.slice(self.packed, [start], [start + count]).view(dtype)
        # XLA would compile a kernel for each number that is sliced first and then viewed.
        if dtype not in self.read:
            self.read[dtype] = self.packed.view(dtype)
        return jax.lax.slice(self.read[dtype], [start], [start + count])


def _pays(eqn: Any, operand: int) -> bool:
    """XLA drops work on an array of zeros, and squares faster than it takes any power."""
    if eqn.primitive is core.primitives.pow_p:
        return operand == 0 or not eqn.outvars[0].aval.shape
    return eqn.primitive is not core.primitives.broadcast_in_dim_p
