"""Named streams of random keys, each a function of the seed and the step alone."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np

from kauldron_lite._errors import UserError
from kauldron_lite._inherit import Inheriting, inherit

_Phase = Literal["init", "train", "eval"]


@dataclasses.dataclass(frozen=True)
class RngStream:
    """A stream that a model draws from with `self.make_rng(name)`.

    Attributes:
        name: The stream's name in Flax.
        init: Whether it exists while the model is initialised.
        train: Whether it exists in training.
        eval: Whether it exists in evaluation.
        per_step: Whether its key changes with the step.
    """

    name: str
    _: dataclasses.KW_ONLY
    init: bool = True
    train: bool = True
    eval: bool = False
    per_step: bool = True


_DEFAULT_STREAMS = (
    RngStream("params", train=False, per_step=False),
    RngStream("dropout"),
    RngStream("default"),
)


@dataclasses.dataclass(frozen=True)
class RngStreams(Inheriting):
    """The model's random streams: `params`, `dropout`, `default` and any that you add.

    Each key depends only on the seed, the stream's name and the step, so a resume is exact.

    Attributes:
        stream_overwrites: More streams. One with the name of a default stream replaces it.
        seed: By default the trainer's.

    Examples:
        >>> streams = RngStreams([RngStream("noise", eval=True)], seed=0)
        >>> list(streams.train_rngs(step=5)), list(streams.eval_rngs(step=0))
        (['dropout', 'default', 'noise'], ['noise'])
    """

    stream_overwrites: Sequence[RngStream] = ()
    _: dataclasses.KW_ONLY
    seed: int = inherit("seed")

    def __post_init__(self) -> None:
        for stream in self.stream_overwrites:
            if not isinstance(stream, RngStream):
                raise UserError(f"RngStreams takes a list of kd.train.RngStream, not {stream!r}.")

    @property
    def streams(self) -> dict[str, RngStream]:
        """Every stream, by name."""
        return {stream.name: stream for stream in (*_DEFAULT_STREAMS, *self.stream_overwrites)}

    def init_rngs(self) -> dict[str, jax.Array]:
        """The keys that initialise the model."""
        return self._keys("init", 0)

    def train_rngs(self, step: Any) -> dict[str, jax.Array]:
        """The keys of one update, by stream.

        Args:
            step: The number of updates before it. It may be traced.
        """
        return self._keys("train", step)

    def eval_rngs(self, step: Any) -> dict[str, jax.Array]:
        """The keys for one batch of an evaluation, by stream.

        Args:
            step: The batch's index within the evaluation.
        """
        return self._keys("eval", step)

    def _keys(self, phase: _Phase, step: Any) -> dict[str, jax.Array]:
        self._require_filled("seed")
        keys = {}
        for name, stream in self.streams.items():
            if getattr(stream, phase):
                label = np.uint32(zlib.crc32(f"{phase}/{name}".encode()))
                key = jax.random.fold_in(jax.random.key(self.seed), label)
                keys[name] = jax.random.fold_in(key, step) if stream.per_step else key
        return keys
