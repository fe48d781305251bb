"""Problems with known answers: analytic energies, and loaders of points in the plane."""

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kauldron_lite._errors import UserError, require_count, require_positive
from kauldron_lite.ebm._samplers import row_sums


@dataclasses.dataclass(frozen=True, eq=False)
class Gaussian:
    """The energy of a Gaussian, `½ (x − mean)ᵀ cov⁻¹ (x − mean)`, to test samplers on.

    Attributes:
        mean: A vector `[d]`.
        cov: A positive definite matrix `[d, d]`, or a number: the variance in every direction.

    Examples:
        >>> Gaussian([1, 0], cov=4)(np.array([[1, 0], [1, 2]])).tolist()
        [0.0, 0.5]
    """

    mean: Any
    cov: Any = 1.0

    def __post_init__(self) -> None:
        self._whitening()

    def __call__(self, x: Any) -> jax.Array:
        """Returns the energy of each row.

        Args:
            x: The positions, `[batch, d]`.
        """
        if jnp.shape(x)[1:] != np.shape(self.mean):
            raise UserError(f"This energy takes [b, {len(self.mean)}], not {list(jnp.shape(x))}.")
        gap = x - jnp.asarray(self.mean)
        return row_sums(jnp.matmul(gap, self._whitening().T, precision="highest") ** 2) / 2

    def _whitening(self) -> np.ndarray:
        size = np.size(self.mean)
        cov = np.asarray(self.cov) if np.ndim(self.cov) else self.cov * np.eye(size)
        fits = np.ndim(self.mean) == 1 and cov.shape == (size, size) and np.allclose(cov, cov.T)
        if not (fits and np.linalg.eigvalsh(cov)[0] > 0):
            raise UserError(
                "A Gaussian takes a mean of shape [d], and as cov a positive number or a "
                f"positive definite [d, d] matrix. It got {self.mean!r} and {self.cov!r}."
            )
        return np.linalg.inv(np.linalg.cholesky(cov))


@dataclasses.dataclass(frozen=True, eq=False)
class GaussianMixture:
    """The energy of a mixture of Gaussians, to test samplers on.

    Attributes:
        means: The centres, `[components, d]`.
        cov: The covariance of every component, as for `Gaussian`.
        weights: A positive number for each component. None makes them equally likely.
    """

    means: Any
    cov: Any = 1.0
    weights: Any = None

    def __call__(self, x: Any) -> jax.Array:
        """Returns the energy of each row.

        Args:
            x: The positions, `[batch, d]`.
        """
        weights = np.ones(len(self.means)) if self.weights is None else np.asarray(self.weights)
        if weights.shape != (len(self.means),) or not (weights > 0).all():
            raise UserError(f"A mixture takes a positive weight for each mean, not {weights}.")
        parts = jnp.stack([Gaussian(mean, self.cov)(x) for mean in self.means], axis=1)
        return -jax.nn.logsumexp(np.log(weights / weights.sum()) - parts, axis=1)


@dataclasses.dataclass(frozen=True)
class DoubleWell:
    """The energy `barrier × Σ (x² − 1)²`, which is lowest where every coordinate is ±1.

    Attributes:
        barrier: The height between the two wells of each coordinate.
    """

    barrier: float = 2.0

    def __post_init__(self) -> None:
        require_positive(f"{type(self).__name__}.barrier", self.barrier)

    def __call__(self, x: Any) -> jax.Array:
        """Returns the energy of each row.

        Args:
            x: The positions, `[batch, d]`.
        """
        return self.barrier * row_sums((jnp.square(x) - 1) ** 2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Points(abc.ABC):
    """A loader of points in the plane.

    Attributes:
        num_examples: How many points to draw.
        noise_std: The standard deviation of the Gaussian noise on each coordinate.
        seed: Decides the points. Another seed gives held-out ones.
    """

    num_examples: int = 10_000
    noise_std: float = 0.1
    seed: int = 0

    def __post_init__(self) -> None:
        require_count(f"{type(self).__name__}.num_examples", self.num_examples)
        require_count(f"{type(self).__name__}.seed", self.seed, least=0)
        require_positive(f"{type(self).__name__}.noise_std", self.noise_std, or_zero=True)

    def __call__(self) -> dict[str, np.ndarray]:
        """Returns `{"x": float32[num_examples, 2]}`."""
        rng = np.random.RandomState(self.seed)  # Unlike Generator, the same in every NumPy.
        points = np.stack(self._draw(rng, self.num_examples), axis=1)
        return {"x": rng.normal(points, self.noise_std).astype(np.float32)}

    @abc.abstractmethod
    def _draw(self, rng: np.random.RandomState, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Both coordinates, before the noise."""


class TwoMoons(_Points):
    """Loads two interlocking half circles of radius 1, about (−0.5, −0.25) and (0.5, 0.25).

    Examples:
        >>> TwoMoons(num_examples=100)()["x"].shape
        (100, 2)
    """

    def _draw(self, rng: np.random.RandomState, count: int) -> tuple[np.ndarray, np.ndarray]:
        angle, side = rng.uniform(0, np.pi, count), rng.choice([-1, 1], count)
        return side * (np.cos(angle) - 0.5), side * (np.sin(angle) - 0.25)


class EightGaussians(_Points):
    """Loads eight blobs on a circle of radius 2, at multiples of 45°."""

    def _draw(self, rng: np.random.RandomState, count: int) -> tuple[np.ndarray, np.ndarray]:
        angle = rng.randint(8, size=count) * np.pi / 4
        return 2 * np.cos(angle), 2 * np.sin(angle)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checkerboard(_Points):
    """Loads points on every other square of a 4×4 board from −2 to 2.

    Attributes:
        noise_std: The standard deviation of the Gaussian noise, which blurs the squares' edges.
    """

    noise_std: float = 0.0

    def _draw(self, rng: np.random.RandomState, count: int) -> tuple[np.ndarray, np.ndarray]:
        x = rng.uniform(-2, 2, count)
        return x, rng.choice([-2, 0], count) + np.floor(x) % 2 + rng.uniform(size=count)
