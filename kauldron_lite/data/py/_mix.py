"""Several pipelines as one."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from kauldron_lite._errors import UserError
from kauldron_lite.data._classes import Classes, check_classes, classes_of
from kauldron_lite.data._sampling import Sampling
from kauldron_lite.data.py._graph import ORDER, PART, Seeds, import_grain
from kauldron_lite.data.py._pipeline import PyGrainPipeline


@dataclasses.dataclass(frozen=True, eq=False)
class Mix(PyGrainPipeline):
    """Mixes the examples of several pipelines, in given proportions.

    An epoch ends with the first data set to run out, and the others continue in the next from where
    they were. An evaluation, or `num_epochs=1`, takes every example of each once.

    Attributes:
        datasets: Pipelines of `kd.data.py`. Of each, only the source, `shuffle`, the sampling
            options and `transforms` count. All else, the seed included, is the mixture's.
        weights: How often each is drawn from, in proportion. None draws from all equally often.
        shuffle: Whether the mixed examples are shuffled.

    Examples:
        >>> from kauldron_lite import kd
        >>> web = kd.data.py.DataSource([{"x": 0}] * 30, shuffle=True)
        >>> code = kd.data.py.DataSource([{"x": 1}] * 10, shuffle=True)
        >>> mix = Mix([web, code], weights=[3, 1], batch_size=40, num_workers=0, seed=0)
        >>> int(next(iter(mix))["x"].sum())
        10
    """

    datasets: Sequence[PyGrainPipeline]
    _: dataclasses.KW_ONLY
    weights: Sequence[float] | None = None
    shuffle: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.datasets or not all(isinstance(ds, PyGrainPipeline) for ds in self.datasets):
            raise UserError("Mix.datasets must be a list of pipelines from kd.data.py.")
        weights = [1] * len(self.datasets) if self.weights is None else self.weights
        if len(weights) != len(self.datasets) or not all(0 < w < math.inf for w in weights):
            raise UserError(f"Mix.weights needs a positive number for each data set: {weights}.")
        for number, ds in enumerate(self.datasets):
            for name in ("batch_size", "num_epochs"):
                if getattr(ds, name) not in (None, getattr(self, name)):
                    raise UserError(f"Set {name} on the Mix, not on its datasets[{number}].")
            if ds.batch_transforms:
                raise UserError(f"Set batch_transforms on the Mix, not on its datasets[{number}].")

    def iter_from(self, step: int, state: Any = None) -> Iterator[Any]:
        if self.num_epochs == 1 and _has_weights(self):  # Not earlier: an evaluation ignores both.
            raise UserError(
                "A Mix with num_epochs=1 gives every example once, so it cannot follow weights. "
                "Leave out weights, or leave out num_epochs and set num_train_steps."
            )
        return super().iter_from(step, state)

    def classes_by_field(self) -> Classes:
        """The classes of its data sets, by field. It warns if they disagree."""
        return self._classes

    @functools.cached_property
    def _classes(self) -> Classes:
        known: Classes = {}
        for number, ds in enumerate(self.datasets):
            remedy = "Renumber them with a transform."
            check_classes(known, ds, f"Mix.datasets[{number}]", "the parts before it", (), remedy)
            known = classes_of(ds) | known
        return known

    def _examples(self, seeds: Seeds, *, once: bool) -> Any:
        once = once or self.num_epochs == 1
        if any(ds._hosts < self._hosts for ds in self.datasets):
            raise UserError(
                "A Mix divides its examples among the hosts, so its datasets cannot have "
                "shard_by_process=False or their own ds_for_current_process."
            )
        parts = [
            ds._transformed(functools.partial(seeds, PART, number), once=once)
            for number, ds in enumerate(self.datasets)
        ]
        dataset = import_grain().MapDataset
        ds = dataset.concatenate(parts) if once else dataset.mix(parts, self.weights)
        return ds.shuffle(seeds(ORDER)) if self.shuffle else ds


def _has_weights(ds: PyGrainPipeline) -> bool:
    if isinstance(ds, Sampling):
        return ds._is_sampled
    return isinstance(ds, Mix) and (ds.weights is not None or any(map(_has_weights, ds.datasets)))
