"""Models that wrap an energy and work out a loss for each example, as `preds.loss`."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from kauldron_lite import kontext
from kauldron_lite._errors import UserError, require_count, require_kind, require_positive
from kauldron_lite.ebm._checks import EnergyFn, energies, require_range
from kauldron_lite.ebm._samplers import Sampler, point_at, row_sums, where_rows
from kauldron_lite.metrics import arrays
from kauldron_lite.nn import set_train_property, train_property


class Objective(nn.Module, kw_only=True):
    """The base class of objectives: models that wrap an energy and compute its training loss.

    Each returns `preds.loss` and the data's `preds.energy`, both `[batch]`. Train it with
    `kd.losses.Value(values="preds.loss")`.

    Attributes:
        energy: A module from a batch to one number for each example, `[batch]` or `[batch, 1]`. Its
            weights are `params.energy`.
        inputs: The key of the data.
        eval_sampler: If set, evaluation also returns `preds.samples`: the end of one new chain for
            each example.
        start_range: New chains start uniformly between these two values.
    """

    energy: nn.Module
    inputs: kontext.Key = kontext.REQUIRED
    eval_sampler: Sampler | None = None
    start_range: tuple[float, float] = (-1.0, 1.0)

    is_training = train_property()

    def __post_init__(self) -> None:
        name = type(self).__name__
        module = "an instance of a flax.linen.Module, such as kd.nn.ExternalModule(...)"
        require_kind(f"{name}.energy", self.energy, nn.Module, module)
        sampler = "like kd.ebm.Langevin(0.01, 1000)"
        require_kind(f"{name}.eval_sampler", self.eval_sampler, Sampler | None, sampler)
        require_range(f"{name}.start_range", self.start_range)
        super().__post_init__()

    @nn.compact
    def __call__(self, inputs: Any) -> dict[str, jax.Array]:
        """Computes the loss and the energy of each example.

        Args:
            inputs: The data, `[batch, ...]`.
        """
        if not (x := arrays.as_float(inputs)).ndim:
            raise UserError(f"{type(self).__name__}.inputs needs a batch axis.")
        energy = energies(self.energy, x)
        preds = {"energy": energy, **self._loss(x, energy)}
        if self.eval_sampler is not None and not self.is_training:
            start = self._noise(x.shape)
            preds["samples"] = self.eval_sampler.sample(self._chain_energy(), start, self._key())
        return preds

    def energy_fn(self, params: Any, collections: Mapping[str, Any] | None = None) -> EnergyFn:
        """Returns the energy as a pure function of a batch, in evaluation mode, for a sampler.

        Args:
            params: This model's weights, such as `state.params`.
            collections: Its other variables, such as `state.collections`, if the energy has any.
        """
        return self._pure_energy({"params": params, **(collections or {})}, "chain")

    def _loss(self, x: jax.Array, energy: jax.Array) -> dict[str, jax.Array]:
        raise NotImplementedError

    def _pure_energy(self, variables: Mapping[str, Any], label: str) -> EnergyFn:
        """In evaluation mode, where an example's energy depends on that example alone."""
        own = {kind: {label: x["energy"]} for kind, x in variables.items() if "energy" in x}
        module = _Labelled(self.energy, label, parent=None)

        def energy_fn(x: jax.Array) -> jax.Array:
            with set_train_property(False):
                return module.apply(own, x, mutable=True)[0]

        return lambda x: energies(energy_fn, arrays.as_float(x))

    def _chain_energy(self) -> EnergyFn:
        return self._pure_energy(jax.lax.stop_gradient(self.variables), "chain")

    def _noise(self, shape: tuple[int, ...]) -> jax.Array:
        return jax.random.uniform(self._key(), shape, float, *self.start_range)

    def _key(self) -> jax.Array:
        if not self.has_rng("default"):
            raise UserError(
                f"{type(self).__name__} draws from the random stream 'default', which evaluation "
                "lacks unless you set\n"
                "    rng_streams=kd.train.RngStreams([kd.train.RngStream('default', eval=True)])"
            )
        return self.make_rng("default")


class _Labelled(nn.Module):
    """Runs an energy at the path `label`, so that hooks and errors tell its uses apart."""

    energy: nn.Module
    label: str

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return self.energy.copy(name=self.label)(x)


class ContrastiveDivergence(Objective, kw_only=True):
    """Trains an energy by `E(data) − E(negatives)`, with negatives from short chains.

    The chains start at the data. It also returns `negatives`, `negative_energy`, `acceptance_rate`
    and `diverged`. The loss of a negative that is not finite is NaN, so the run stops there.

    Attributes:
        sampler: Runs the chains: a `Langevin` or an `HMC`.
        energy_penalty: The weight of `E(data)² + E(negatives)²`, which keeps energies near 0.
    """

    sampler: Sampler
    energy_penalty: float = 0.0

    def __post_init__(self) -> None:
        name = type(self).__name__
        require_kind(f"{name}.sampler", self.sampler, Sampler, "like kd.ebm.Langevin(0.01, 20)")
        require_positive(f"{name}.energy_penalty", self.energy_penalty, or_zero=True)
        super().__post_init__()

    def _loss(self, x: jax.Array, energy: jax.Array) -> dict[str, jax.Array]:
        chains = self.sampler.run(self._chain_energy(), x, self._key())
        negative = energies(self.energy, chains.samples)
        loss = energy - negative
        if self.energy_penalty:
            loss += self.energy_penalty * (energy**2 + negative**2)
        return {
            # An energy that saturates is finite even at infinity.
            "loss": jnp.where(jnp.isfinite(row_sums(chains.samples)), loss, jnp.nan),
            "negatives": chains.samples,
            "negative_energy": negative,
            "acceptance_rate": chains.acceptance_rate,
            "diverged": chains.diverged,
        }


class PersistentContrastiveDivergence(ContrastiveDivergence, kw_only=True):
    """Contrastive divergence whose chains continue from step to step, in a replay buffer.

    The buffer is `collections.replay.buffer`, so it is saved with each checkpoint.

    Attributes:
        buffer_size: The number of chains, at least one batch. A step advances one for each example.
        restart_prob: The probability that such a chain first restarts from noise.
    """

    buffer_size: int = 8192
    restart_prob: float = 0.05

    def __post_init__(self) -> None:
        require_count(f"{type(self).__name__}.buffer_size", self.buffer_size)
        require_positive(f"{type(self).__name__}.restart_prob", self.restart_prob, or_zero=True)
        if self.restart_prob > 1:
            raise UserError(f"restart_prob must be from 0 to 1, not {self.restart_prob!r}.")
        super().__post_init__()

    def _loss(self, x: jax.Array, energy: jax.Array) -> dict[str, jax.Array]:
        size = self.buffer_size
        if size < len(x) and self.is_training:
            raise UserError(
                f"The replay buffer holds {size} chains, fewer than one batch of {len(x)}. "
                "Raise buffer_size."
            )
        buffer = self.variable("replay", "buffer", self._noise, (size, *x.shape[1:]))
        # Neighbouring rows from a random place: all different, and found without a shuffle.
        rows = (jax.random.randint(self._key(), (), 0, size) + jnp.arange(len(x))) % size
        restarts = jax.random.uniform(self._key(), (len(x),)) < self.restart_prob
        start = where_rows(restarts, self._noise(x.shape), jnp.asarray(buffer.value)[rows])
        preds = super()._loss(start, energy)
        if self.is_training and not self.is_initializing():
            buffer.value = jnp.asarray(buffer.value).at[rows].set(preds["negatives"])
        return preds


class ScoreMatching(Objective, kw_only=True):
    """Trains an energy by `½‖∇E‖² − tr ∇²E`, with no sampling.

    The trace is exact, so time and memory grow with the size of an example.
    """

    def _loss(self, x: jax.Array, energy: jax.Array) -> dict[str, jax.Array]:
        energy_fn = self._pure_energy(self.variables, "score")
        grad, hessian_times = jax.linearize(lambda x: point_at(energy_fn, x).grad, x)
        curvatures = jax.vmap(lambda v: row_sums(v * hessian_times(v)))(self._directions(x))
        return {"loss": row_sums(grad**2) / 2 - curvatures.sum(0)}

    def _directions(self, x: jax.Array) -> jax.Array:
        """Batches of vectors v, such that Σ vᵀHv is the trace of H, at least on average."""
        basis = jnp.eye(x[0].size, dtype=x.dtype).reshape(-1, 1, *x.shape[1:])
        return jnp.broadcast_to(basis, (len(basis), *x.shape))


class SlicedScoreMatching(ScoreMatching, kw_only=True):
    """Score matching with the trace estimated along random directions, for larger examples.

    Attributes:
        num_projections: How many vectors of random signs each example's estimate averages over.
    """

    num_projections: int = 1

    def __post_init__(self) -> None:
        require_count(f"{type(self).__name__}.num_projections", self.num_projections)
        super().__post_init__()

    def _directions(self, x: jax.Array) -> jax.Array:
        count = self.num_projections
        return jax.random.rademacher(self._key(), (count, *x.shape), x.dtype) / count**0.5


class DenoisingScoreMatching(Objective, kw_only=True):
    """Trains an energy by `½‖σ∇E(x + σ noise) − noise‖²`, with no sampling and no Hessian.

    Attributes:
        noise_std: σ. The model learns the data as blurred by it.
    """

    noise_std: float

    def __post_init__(self) -> None:
        require_positive(f"{type(self).__name__}.noise_std", self.noise_std)
        super().__post_init__()

    def _loss(self, x: jax.Array, energy: jax.Array) -> dict[str, jax.Array]:
        noise = jax.random.normal(self._key(), x.shape, x.dtype)
        noisy = point_at(self._pure_energy(self.variables, "score"), x + self.noise_std * noise)
        return {"loss": row_sums((self.noise_std * noisy.grad - noise) ** 2) / 2}
