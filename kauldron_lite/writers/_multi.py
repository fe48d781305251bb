"""Writers made of other writers."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from kauldron_lite._errors import UserError
from kauldron_lite._inherit import is_filled, is_inherited
from kauldron_lite.writers._base import WriterBase
from kauldron_lite.writers._jsonl import JsonlWriter
from kauldron_lite.writers._tensorboard import TensorBoardWriter


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class MultiWriter(WriterBase):
    """Logs to several writers.

    Attributes:
        writers: The writers. Each gets this one's `collection`, and its `workdir` unless it has
            one.
    """

    writers: Sequence[WriterBase]

    def __post_init__(self) -> None:
        super().__post_init__()
        is_list = isinstance(self.writers, Sequence)
        if not (is_list and all(isinstance(writer, WriterBase) for writer in self.writers)):
            raise UserError(f"`writers` must be a list of writers, not {self.writers!r}.")

    @functools.cached_property
    def _writers(self) -> list[WriterBase]:
        def adopt(writer: WriterBase) -> WriterBase:
            has_own = is_filled(writer.workdir) and not is_inherited(writer, "workdir")
            workdir = writer.workdir if has_own else self.workdir
            return writer.replace(workdir=workdir, collection=self.collection)

        return [adopt(writer) for writer in self.writers]

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        for writer in self._writers:
            writer.write_scalars(step, scalars)

    def write_images(self, step: int, images: Mapping[str, Any]) -> None:
        for writer in self._writers:
            writer.write_images(step, images)

    def write_histograms(
        self, step: int, arrays: Mapping[str, Any], num_buckets: Mapping[str, int] | None = None
    ) -> None:
        for writer in self._writers:
            writer.write_histograms(step, arrays, num_buckets=num_buckets)

    def write_texts(self, step: int, texts: Mapping[str, Any]) -> None:
        for writer in self._writers:
            writer.write_texts(step, texts)

    def rewind(self, step: int) -> None:
        for writer in self._writers:
            writer.rewind(step)

    def last_step(self) -> int | None:
        """The last step of the last writer that knows it. The others have logged it before."""
        steps = (writer.last_step() for writer in reversed(self._writers))
        return next((step for step in steps if step is not None), None)

    def flush(self) -> None:
        for writer in self._writers:
            writer.flush()

    def close(self) -> None:
        with contextlib.ExitStack() as stack:  # Closes them all, even if one fails.
            for writer in self._writers:
                stack.callback(writer.close)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class KDMetricWriter(MultiWriter):
    """The default writer: TensorBoard events and `metrics.jsonl`.

    Attributes:
        add_artifacts: Accepted for Kauldron's configs. It has no effect.
    """

    writers: Sequence[WriterBase] = dataclasses.field(
        default=(TensorBoardWriter(), JsonlWriter()), init=False, repr=False
    )
    add_artifacts: bool = True

    def last_step(self) -> int | None:
        return self._writers[-1].last_step()
