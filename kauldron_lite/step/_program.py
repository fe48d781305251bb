"""Compiled programs that the runs of one process share."""

import functools
import hashlib
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, NamedTuple

import jax
from jax.extend.core import jaxpr_as_fun

from kauldron_lite.sharding import ShardingStrategy
from kauldron_lite.step._compiler import operations
from kauldron_lite.step._convolutions import with_fast_convolutions
from kauldron_lite.step._structure import LARGEST_CONSTANT, structure_of

_KEPT = 128  # Most programs have two keys.


class _Specialised(NamedTuple):
    jitted: Any  # It knows only leaves: containers, such as a metric's state, are each run's own.
    structure: Any

    def __call__(self, *args: Any) -> Any:
        return self.structure.unflatten(self.jitted(*map(jax.tree.leaves, args)))

    def lower(self, *args: Any) -> jax.stages.Lowered:
        return self.jitted.lower(*map(jax.tree.leaves, args))


class Program:
    """Like `jax.jit`, but functions that do the same share one compilation.

    JAX knows a function by its identity, so it would compile again for every `Trainer`.
    """

    num_calling_python: ClassVar[int] = 0  # Of all that this process has made.

    def __init__(
        self, function: Callable[..., Any], sharding: ShardingStrategy, **options: Any
    ) -> None:
        """`options` are those of `jax.jit`. Inside another program, that one's hold instead."""
        self.plain = jax.jit(function)
        self._mesh, self._platform, self._options = sharding.device_mesh, sharding.platform, options
        self._specialised: dict[Any, _Specialised] = {}

    def __call__(self, *args: Any) -> Any:
        is_nested = isinstance(jax.device_put(0), jax.core.Tracer)
        return self.plain(*args) if is_nested else self.specialise(*args)(*args)

    def specialise(self, *args: Any) -> Any:
        """The program for arguments like these, to call or to `lower`. It is traced by then."""
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return self.plain
        traced = self.plain.trace(*args)
        if traced.jaxpr not in self._specialised:
            structure = jax.tree.structure(traced.out_info)
            self._specialised[traced.jaxpr] = _Specialised(self._share(traced, args), structure)
        return self._specialised[traced.jaxpr]

    def _share(self, traced: Any, args: tuple[Any, ...]) -> Any:
        jaxpr, args = traced.jaxpr, tuple(map(jax.tree.leaves, args))
        if self._platform == "cpu":
            jaxpr = with_fast_convolutions(jaxpr, in_blocks=self._mesh.size == 1)

        def run(*args: Any) -> list[Any]:
            return jaxpr_as_fun(jaxpr)(*jax.tree.leaves(args))

        run.__name__ = traced.fun_name
        jitted = jax.jit(run, keep_unused=True, **self._options)
        if _calls_python(jaxpr):
            Program.num_calling_python += 1
            return jitted
        types = jax.tree.structure(args), *jaxpr.in_avals, *jaxpr.out_avals

        def shelf(key: Hashable | None) -> dict[str, Any]:
            return _shelf((key, types, self._mesh, repr(self._options))) if key else {}

        # Traces that hold different Python objects, such as a policy of `remat`, may lower alike.
        if not (alike := shelf(structure_of(jaxpr))):
            alike["first"] = shelf(_digest(jitted.lower(*args))).setdefault("first", jitted)
        return alike["first"]


def _calls_python(jaxpr: Any) -> bool:
    return bool(jaxpr.effects) or any("callback" in x.primitive.name for x in operations(jaxpr))


def _digest(lowered: jax.stages.Lowered) -> bytes | None:
    """Identifies the code. None if it has constants that its text does not show."""
    module: Any = lowered.compiler_ir()
    text = module.operation.get_asm(large_elements_limit=LARGEST_CONSTANT)
    main = next(x for x in module.body if x.sym_name.value == "main")
    if "dense_resource" in text or len(main.arguments) != len(jax.tree.leaves(lowered.args_info)):
        return None
    return hashlib.sha256(text.encode()).digest()


@functools.lru_cache(_KEPT)
def _shelf(key: Hashable) -> dict[str, Any]:
    return {}
