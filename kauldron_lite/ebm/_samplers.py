"""Markov chains that sample from exp(−E), each compiled as one loop."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kauldron_lite._errors import UserError, require_count, require_positive
from kauldron_lite.ebm._checks import EnergyFn, energies, require_range
from kauldron_lite.metrics import arrays


class Chains(NamedTuple):
    """The result of a sampler's `run`. All fields but `trajectory` have one row for each chain.

    Attributes:
        samples: The last positions.
        energy: Their energies.
        acceptance_rate: The fraction of the proposals that were accepted. For Langevin it is 1.
        diverged: Whether a position or energy was ever not finite, in a rejected proposal too.
        trajectory: If asked for, the positions after each step: `[num_steps, *x0.shape]`.
    """

    samples: jax.Array
    energy: jax.Array
    acceptance_rate: jax.Array
    diverged: jax.Array
    trajectory: jax.Array | None


class Point(NamedTuple):
    """Positions, with the energy and its gradient there."""

    x: jax.Array
    energy: jax.Array
    grad: jax.Array


def point_at(energy_fn: EnergyFn, x: jax.Array) -> Point:
    """Evaluates and differentiates the energy."""
    energy, pull_back = jax.vjp(lambda x: energies(energy_fn, x), x)
    return Point(x, energy, *pull_back(jnp.ones_like(energy)))


class Sampler(abc.ABC):
    """The base class of samplers, which run a batch of Markov chains as one compiled loop."""

    step_size: Any
    num_steps: int

    def __post_init__(self) -> None:
        require_count(f"{type(self).__name__}.num_steps", self.num_steps)
        if not callable(self.step_size):
            require_positive(f"{type(self).__name__}.step_size", self.step_size)

    def sample(self, energy_fn: EnergyFn, x0: Any, key: jax.Array) -> jax.Array:
        """Runs the chains and returns their last positions. No gradient flows through them.

        Args:
            energy_fn: Maps a batch of positions to one energy each.
            x0: The starting positions, one row for each chain.
            key: A random key.
        """
        return self.run(energy_fn, x0, key).samples

    def run(
        self, energy_fn: EnergyFn, x0: Any, key: jax.Array, *, trajectory: bool = False
    ) -> Chains:
        """Runs the same chains as `sample`, and returns them with diagnostics.

        Args:
            energy_fn: Maps a batch of positions to one energy each.
            x0: The starting positions, one row for each chain.
            key: A random key.
            trajectory: Whether to keep the positions after every step.
        """
        if not (x0 := arrays.as_float(x0)).ndim:
            raise UserError("x0 needs a leading axis, with one row for each chain.")

        def advance(carry: Any, inputs: Any) -> tuple[Any, jax.Array | None]:
            point, num_taken, diverged = carry
            point, proposal, taken = self._move(energy_fn, point, *inputs)
            diverged |= ~jnp.isfinite(proposal.energy + row_sums(proposal.x))
            return (point, num_taken + taken, diverged), point.x if trajectory else None

        start = point_at(energy_fn, x0), jnp.zeros(len(x0), int), jnp.zeros(len(x0), bool)
        steps = self._step_sizes().astype(x0.dtype), jax.random.split(key, self.num_steps)
        (end, num_taken, diverged), path = jax.lax.scan(advance, start, steps)
        chains = Chains(end.x, end.energy, num_taken / self.num_steps, diverged, path)
        return jax.lax.stop_gradient(chains)

    @abc.abstractmethod
    def _move(
        self, energy_fn: EnergyFn, point: Point, size: jax.Array, key: jax.Array
    ) -> tuple[Point, Point, Any]:
        """One step: the next point, the one proposed, and whether each chain took it."""

    def _step_sizes(self) -> np.ndarray:
        if not callable(self.step_size):
            return np.full(self.num_steps, self.step_size)
        with jax.ensure_compile_time_eval():
            sizes = np.array([self.step_size(step) for step in range(self.num_steps)], float)
        for step in np.flatnonzero(~((sizes > 0) & np.isfinite(sizes))):
            raise UserError(
                f"{type(self).__name__}.step_size must be positive, but its schedule gives "
                f"{sizes[step]:g} at step {step} of the chain."
            )
        return sizes


@dataclasses.dataclass(frozen=True)
class Langevin(Sampler):
    """Unadjusted Langevin dynamics: each step is `x − η∇E(x) + noise_scale √(2η) noise`.

    With no Metropolis test it is biased: on a Gaussian of variance s², it settles at the variance
    s² / (1 − η / 2s²).

    Attributes:
        step_size: η: a positive number, or a schedule over the chain's steps (0, 1, …).
        num_steps: The length of each chain.
        noise_scale: The chain samples at the temperature `noise_scale²`.
        clip_grad: The largest absolute value of each entry of ∇E.
        clip_range: `(low, high)`, which every position is kept within.

    Examples:
        >>> cold = Langevin(step_size=0.5, num_steps=2, noise_scale=0)
        >>> cold.sample(lambda x: x**2 / 2, [8.0], jax.random.key(0)).tolist()
        [2.0]
    """

    step_size: float | Callable[[int], Any]
    num_steps: int
    _: dataclasses.KW_ONLY
    noise_scale: float = 1.0
    clip_grad: float | None = None
    clip_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(f"{type(self).__name__}.noise_scale", self.noise_scale, or_zero=True)
        if self.clip_grad is not None:
            require_positive(f"{type(self).__name__}.clip_grad", self.clip_grad)
        if self.clip_range is not None:
            require_range(f"{type(self).__name__}.clip_range", self.clip_range)

    def _move(
        self, energy_fn: EnergyFn, point: Point, size: jax.Array, key: jax.Array
    ) -> tuple[Point, Point, Any]:
        x, _, grad = point
        if self.clip_grad is not None:
            grad = _clip_finite(grad, -self.clip_grad, self.clip_grad)
        noise = jax.random.normal(key, x.shape, x.dtype)
        x = x - size * grad + self.noise_scale * jnp.sqrt(2 * size) * noise
        if self.clip_range is not None:
            x = _clip_finite(x, *self.clip_range)
        point = point_at(energy_fn, x)
        return point, point, True


@dataclasses.dataclass(frozen=True)
class HMC(Sampler):
    """Hamiltonian Monte Carlo with unit mass. Its Metropolis test makes it exact at any step size.

    Attributes:
        step_size: The leapfrog's step size: a positive number, or a schedule over the chain's steps
            (0, 1, …).
        num_leapfrog_steps: The leapfrog steps, and so the gradients, of one proposal.
        num_steps: The number of proposals.
    """

    step_size: float | Callable[[int], Any]
    num_leapfrog_steps: int
    num_steps: int

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("HMC.num_leapfrog_steps", self.num_leapfrog_steps)

    def _move(
        self, energy_fn: EnergyFn, point: Point, size: jax.Array, key: jax.Array
    ) -> tuple[Point, Point, Any]:
        push_key, test_key = jax.random.split(key)
        push = jax.random.normal(push_key, point.x.shape, point.x.dtype)
        proposal, momentum = leapfrog(energy_fn, point, push, size, self.num_leapfrog_steps)
        gain = proposal.energy - point.energy + row_sums(momentum**2 - push**2) / 2
        taken = jax.random.exponential(test_key, gain.shape) > gain  # Never if `gain` is NaN.
        return jax.tree.map(lambda a, b: where_rows(taken, a, b), proposal, point), proposal, taken


def leapfrog(
    energy_fn: EnergyFn, point: Point, momentum: jax.Array, size: Any, num_steps: int
) -> tuple[Point, jax.Array]:
    """Follows Hamilton's equations, reversibly."""

    def step(_: Any, carry: tuple[Point, jax.Array]) -> tuple[Point, jax.Array]:
        point, momentum = carry
        halfway = momentum - size / 2 * point.grad
        point = point_at(energy_fn, point.x + size * halfway)
        return point, halfway - size / 2 * point.grad

    return jax.lax.fori_loop(0, num_steps, step, (point, momentum))


def row_sums(values: jax.Array) -> jax.Array:
    """The sum of each row."""
    return values.reshape(len(values), -1).sum(1)


def where_rows(chosen: jax.Array, if_true: jax.Array, if_false: jax.Array) -> jax.Array:
    """`jnp.where` with one flag a row."""
    return jnp.where(jnp.expand_dims(chosen, range(1, if_true.ndim)), if_true, if_false)


def _clip_finite(values: jax.Array, low: float, high: float) -> jax.Array:
    """Leaves infinities, so that clipping hides no divergence."""
    return jnp.where(jnp.isinf(values), values, values.clip(low, high))
