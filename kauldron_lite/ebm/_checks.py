"""What energies and settings must look like."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from kauldron_lite._errors import UserError
from kauldron_lite.step import describe

EnergyFn = Callable[[jax.Array], jax.Array]


def energies(energy_fn: EnergyFn, x: jax.Array) -> jax.Array:
    """`energy_fn(x)` as one number an example, in the type of `x`."""
    energy = energy_fn(x)
    if getattr(energy, "shape", None) not in ((len(x),), (len(x), 1)):
        found = describe(energy) if hasattr(energy, "shape") else f"a {type(energy).__name__}"
        raise UserError(
            f"An energy must give one number an example, of shape [{len(x)}] or [{len(x)}, 1]. "
            f"For {describe(x)} it gave {found}."
        )
    return energy.reshape(len(x)).astype(x.dtype)


def require_range(place: str, value: Any) -> None:
    """Refuses anything but two finite numbers in order."""
    ends = np.array(value, object)
    is_pair = ends.shape == (2,) and all(isinstance(end, numbers.Real) for end in ends)
    if not (is_pair and -math.inf < ends[0] < ends[1] < math.inf):
        raise UserError(f"{place} must be (low, high), not {value!r}.")
