"""Holds out a part of any loader's examples."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from kauldron_lite._errors import UserError, brief, located, require_count, require_kind, suggest
from kauldron_lite.data._arrays import as_columns, count_rows
from kauldron_lite.data._classes import Classes, classes_of
from kauldron_lite.data._examples import ReadColumn, class_numbers, column_of, field_of, is_indexed


@dataclasses.dataclass(frozen=True, kw_only=True)
class Split:
    """Divides a loader's examples into a training and a validation part, and loads one of them.

    The two parts share no example if `fraction`, `seed` and `stratify` are the same.

    Attributes:
        loader: Gives all the examples. If it gives them by index, as `ImageFolder` does, so does
            the part, and `kd.data.py.DataSource` streams the same examples that a call returns.
        split: "train" or "validation".
        fraction: The fraction of the examples that is held out for validation.
        seed: Chooses them. It is not the trainer's, so that runs with other seeds compare.
        stratify: A field of classes. Each then gives its `fraction`, and is in both parts.

    Examples:
        >>> Split(loader=lambda: {"x": np.arange(10)}, split="validation", fraction=0.3)()
        {'x': array([2, 4, 8])}
    """

    loader: Any
    split: str
    fraction: float = 0.1
    seed: int = 0
    stratify: str | None = None

    def __post_init__(self) -> None:
        require_count("Split.seed", self.seed, least=0)
        require_kind("Split.stratify", self.stratify, str | None, "a field, such as 'label'")
        if self.split not in (splits := ("train", "validation")):
            raise UserError(f"Split has no split {self.split!r}. {suggest(self.split, splits)}")
        if isinstance(self.fraction, str | None) or not 0 < self.fraction < 1:
            raise UserError(f"Split.fraction must be between 0 and 1, not {self.fraction!r}.")

    @property
    def overlap(self) -> int:
        """How many of the next examples share data with one example."""
        return getattr(self.loader, "overlap", 0)

    def classes_by_field(self) -> Classes:
        """The classes that `loader` has numbered."""
        return classes_of(self.loader)

    def __call__(self) -> Any:
        """Loads every example, and returns those of this part."""
        if not callable(self.loader):
            raise UserError(
                f"Split.loader must return the arrays, but is {brief(self.loader)}. A source "
                "that only gives examples by index can be streamed with kd.data.py.DataSource."
            )
        columns = as_columns(self.loader())
        rows = self._choose(count_rows(columns), functools.partial(field_of, columns))
        return jax.tree.map(lambda column: column[rows], columns)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        row = int(self._rows[index])
        return self.loader[row]

    def __bool__(self) -> bool:
        return True

    def _read_column(self, name: str) -> np.ndarray:
        return np.asarray(column_of(self.loader, name))[self._rows]

    @functools.cached_property
    def _rows(self) -> np.ndarray:
        if not is_indexed(self.loader):
            raise UserError(
                f"{brief(self.loader)} cannot be indexed, so its Split cannot be "
                "streamed. Use InMemoryPipeline."
            )
        return self._choose(len(self.loader), functools.partial(column_of, self.loader))

    def _choose(self, count: int, read: ReadColumn) -> np.ndarray:
        size = round(self.fraction * count)
        order = np.random.RandomState(self.seed).permutation(count)  # The same in every NumPy.
        held_out = barred = order[:size]
        if self.stratify is not None and count:
            with located(f"Split.stratify={self.stratify!r}"):
                held_out = barred = self._of_each_class(order, self.stratify, read)
        elif self.overlap and size:  # One stretch, so that few neighbours are lost to training.
            start = order[order <= count - size][0]
            held_out = np.arange(start, start + size)
            barred = np.arange(start - self.overlap, start + size + self.overlap)
        train = np.setdiff1d(np.arange(count), barred)
        if not (len(held_out) and len(train)):
            raise UserError(f"{count} examples are too few to split at fraction={self.fraction}.")
        return train if self.split == "train" else np.sort(held_out)

    def _of_each_class(self, order: np.ndarray, field: str, read: ReadColumn) -> np.ndarray:
        """The first rows of each class in `order`: its `fraction`, but neither none nor all."""
        if self.overlap:
            raise UserError("Neighbouring examples share data, so they cannot be stratified.")
        values, classes = class_numbers(read(field))
        counts = np.bincount(classes)
        if small := values[counts < 2].tolist():
            names = dict(enumerate(self.classes_by_field().get(field, ())))
            raise UserError(
                f"Each class needs an example for both parts, but there is only one of "
                f"{brief([names.get(x, x) for x in small])}. Add examples, merge or remove such "
                "classes, or leave out stratify."
            )
        groups = np.split(order[np.argsort(classes[order], kind="stable")], counts.cumsum()[:-1])
        sizes = np.clip(np.round(self.fraction * counts).astype(int), 1, counts - 1)
        return np.concatenate([rows[:size] for rows, size in zip(groups, sizes, strict=True)])
