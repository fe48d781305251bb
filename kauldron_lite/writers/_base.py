"""What a writer can be asked to do."""

import abc
import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from etils import epath

from kauldron_lite._errors import require_folder_name
from kauldron_lite._inherit import Inheriting, inherit
from kauldron_lite.writers._values import as_numbers, check_value

_WRITING = ("write_scalars", "write_images", "write_histograms", "write_texts")


def _in_process_0(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def guarded(*args: Any, **kwargs: Any) -> None:
        if jax.process_index() == 0:
            method(*args, **kwargs)

    return guarded


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class WriterBase(Inheriting, abc.ABC):
    """Base of the writers. A subclass needs only `write_scalars`; other values are then dropped.

    Its methods that write, rewind, flush or close run only in process 0.

    Attributes:
        workdir: The run's folder. With None, the built-in writers write nothing.
        collection: "train" or an evaluator's name. The trainer makes a copy of the writer for each.

    Examples:
        >>> class PrintWriter(WriterBase):
        ...     def write_scalars(self, step, scalars):
        ...         print(self.collection, step, scalars)
        >>> PrintWriter(workdir=None, collection="train").write_values(10, {"losses/total": 0.5})
        train 10 {'losses/total': 0.5}
    """

    workdir: epath.PathLike | None = inherit("workdir")
    collection: str = "train"

    def __init_subclass__(cls) -> None:
        # Here rather than at each call, since users' evaluators and callbacks call writers too.
        for name in vars(cls).keys() & {*_WRITING, "rewind", "flush", "close"}:
            setattr(cls, name, _in_process_0(getattr(cls, name)))

    def __post_init__(self) -> None:
        require_folder_name("a writer's collection", self.collection)

    @abc.abstractmethod
    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        """Logs numbers.

        Args:
            step: The step to log under.
            scalars: Numbers by tag, such as `losses/total`.
        """

    def write_images(self, step: int, images: Mapping[str, Any]) -> None:
        """Logs images.

        Args:
            step: The step to log under.
            images: By tag, `[n, h, w, c]` arrays of uint8, or of floats from 0 to 1.
        """

    def write_histograms(
        self, step: int, arrays: Mapping[str, Any], num_buckets: Mapping[str, int] | None = None
    ) -> None:
        """Logs the distribution of each array's values.

        Args:
            step: The step to log under.
            arrays: Arrays by tag.
            num_buckets: The number of buckets by tag.
        """

    def write_texts(self, step: int, texts: Mapping[str, Any]) -> None:
        """Logs text.

        Args:
            step: The step to log under.
            texts: Strings or lists of strings, by tag.
        """

    def write_values(self, step: int, values: Mapping[str, Any]) -> None:
        """Logs values of any kind, by passing each to the method for it.

        Args:
            step: The step to log under.
            values: Numbers, images, `kd.summaries.Histogram`s and texts, by tag.
        """
        by_kind: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        for tag, value in values.items():
            by_kind[check_value(tag, value)][tag] = value
        if images := by_kind["images"]:
            self.write_images(step, images)
        if histograms := by_kind["histogram"]:
            arrays = {tag: histogram.tensor for tag, histogram in histograms.items()}
            buckets = {tag: histogram.num_buckets for tag, histogram in histograms.items()}
            self.write_histograms(step, arrays, num_buckets=buckets)
        if texts := by_kind["text"]:
            self.write_texts(step, texts)
        if scalars := by_kind["scalar"]:  # Last, so that `last_step` vouches for the whole step.
            self.write_scalars(step, as_numbers(scalars))

    def write_summaries(self, step: int, values: Mapping[str, Any]) -> None:
        """Kauldron's name for `write_values`.

        Args:
            step: The step to log under.
            values: As for `write_values`.
        """
        self.write_values(step, values)

    def write_step_metrics(
        self, *, step: int, aux: Any, schedules: Mapping[str, Any], log_summaries: bool
    ) -> None:
        """Logs the results of a step or an evaluation, and flushes.

        Args:
            step: The step to log under.
            aux: A `kd.train.AuxiliariesState`.
            schedules: Functions by name, whose values at `step` are logged too.
            log_summaries: Whether to log the summaries in `aux`.
        """
        results = aux.compute(flatten=True)
        values = {**results.loss_values, **results.metric_values}
        for path, schedule in jax.tree.leaves_with_path({"schedules": dict(schedules)}):
            values[jax.tree_util.keystr(path, simple=True, separator="/")] = schedule(step)
        if log_summaries:
            values.update(results.summary_values)
        self.write_values(int(step), values)
        self.flush()

    def rewind(self, step: int) -> None:
        """Deletes what was logged after a step. It is called whenever a run starts or resumes.

        Args:
            step: The last step to keep. -1 keeps nothing.
        """

    def last_step(self) -> int | None:
        """The last step that was logged in full, if known. An evaluation job resumes after it."""
        return None

    def flush(self) -> None:
        """Syncs what was written to the disk."""

    def close(self) -> None:
        """Flushes and closes any files. The writer can be used again."""
        self.flush()


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class NoopWriter(WriterBase):
    """Writes nothing."""

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        pass
