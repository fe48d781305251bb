"""How the language models choose a type, a kernel and a cache's slots."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn


def keep_gradients_apart(*arrays: Any, **options: Any) -> list[Any]:
    """Else XLA scatters the lookup's gradient onto the head's, which FSDP must gather for it."""
    promoted = nn.dtypes.promote_dtype(*arrays, **options)
    is_lookup, is_spread = len(arrays) == 1, jax.sharding.get_abstract_mesh().size > 1
    return jax.lax.optimization_barrier(promoted) if is_lookup and is_spread else promoted


def compute_dtype() -> Any:
    """The type that the trainer's precision gives to a dense layer here, or None."""
    seen = []

    def note(*arrays: Any, dtype: Any) -> Any:
        seen.append(dtype)
        return arrays

    layer = nn.Dense(1, promote_dtype=note, parent=None)  # type: ignore[arg-type]
    jax.eval_shape(lambda: layer.init(jax.random.key(0), jnp.zeros(1)))
    return seen[0]


def suits_cudnn(query: Any, device: Any) -> bool:
    """It needs an NVIDIA GPU from Ampere on, half precision, and no axis left free for export."""
    return (
        is_ampere_or_later(device)
        and query.dtype in (jnp.bfloat16, jnp.float16)
        and not any(map(jax.export.is_symbolic_dim, query.shape))
        and query.shape[1] > 1
        and query.shape[3] in range(8, 129, 8)
    )


def is_ampere_or_later(device: Any) -> bool:
    generation = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return generation.isdigit() and int(generation) >= 8


def causal_spans(length: Any, device: Any) -> list[tuple[int, Any]]:
    """Parts of the queries, each of which can skip the keys after it. Four save 3/8 of the work."""
    is_cpu = device is not None and device.platform == "cpu"
    if not is_cpu or jax.export.is_symbolic_dim(length) or length < 256:
        return [(0, length)]
    return list(itertools.pairwise(length * part // 4 for part in range(5)))


def slots_from(start: Any, length: int) -> jax.Array:
    """`[1 or batch, length]`: where tokens go that follow `start` others, in all rows or each."""
    return jnp.reshape(start, (-1, 1)) + jnp.arange(length)


def remember(module: nn.Module, name: str, new: jax.Array, start: Any, size: int) -> jax.Array:
    """A cache `[batch, size, ...]` of the module, after writing `new` into it from `start` on."""
    cache = module.variable(
        "cache", name, jnp.zeros, (new.shape[0], size, *new.shape[2:]), new.dtype
    )
    if jnp.ndim(start):
        rows = jnp.arange(new.shape[0])[:, None]
        cache.value = cache.value.at[rows, slots_from(start, new.shape[1])].set(new)
    else:
        cache.value = jax.lax.dynamic_update_slice_in_dim(cache.value, new, start, axis=1)
    return cache.value
