"""Holds out a part of any loader's examples."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from kauldron_lite._errors import UserError, require_count, suggest
from kauldron_lite.data._arrays import as_columns, count_rows
from kauldron_lite.data._classes import Classes, classes_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class Split:
    """One of two parts of `loader`, which share nothing if `fraction` and `seed` are the same.

    >>> Split(loader=lambda: {"x": np.arange(10)}, split="validation", fraction=0.3)()
    {'x': array([2, 4, 8])}

    Attributes:
        split: "train" or "validation".
        fraction: The share of the examples that is held out for validation.
        seed: Chooses them. It is not the trainer's, so that runs with other seeds compare.
    """

    loader: Callable[[], Any]
    split: str
    fraction: float = 0.1
    seed: int = 0

    def __post_init__(self) -> None:
        require_count("Split.seed", self.seed, least=0)
        if self.split not in (splits := ("train", "validation")):
            raise UserError(f"Split has no split {self.split!r}. {suggest(self.split, splits)}")
        if not 0 < self.fraction < 1:
            raise UserError(f"Split.fraction must be between 0 and 1, not {self.fraction!r}.")

    @property
    def overlap(self) -> int:
        """How many of the next examples share data with one example."""
        return getattr(self.loader, "overlap", 0)

    def classes_by_field(self) -> Classes:
        """Those of `loader`."""
        return classes_of(self.loader)

    def __call__(self) -> Any:
        columns = as_columns(self.loader())
        count = count_rows(columns)
        size = round(self.fraction * count)
        order = np.random.RandomState(self.seed).permutation(count)  # The same in every NumPy.
        held_out = barred = order[:size]
        if self.overlap and size:  # One stretch, so that few neighbours are lost to training.
            start = order[order <= count - size][0]
            held_out = np.arange(start, start + size)
            barred = np.arange(start - self.overlap, start + size + self.overlap)
        train = np.setdiff1d(np.arange(count), barred)
        if not (size and len(train)):
            raise UserError(f"{count} examples are too few to split at fraction={self.fraction}.")
        rows = train if self.split == "train" else np.sort(held_out)
        return jax.tree.map(lambda column: column[rows], columns)
