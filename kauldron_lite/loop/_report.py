"""A run's numbers on their way to the writer, the progress bar and the live plot."""

import math
from collections.abc import Mapping
from typing import Any

from kauldron_lite._errors import UserError
from kauldron_lite.data import batch_size_of
from kauldron_lite.loop._clock import Clock
from kauldron_lite.loop._console import ProgressBar, report_evaluation
from kauldron_lite.loop._executor import Chunk
from kauldron_lite.loop._job import Job
from kauldron_lite.loop._live_plot import LivePlot
from kauldron_lite.state import AuxiliariesState, as_number
from kauldron_lite.writers import check_value


class Reporter:
    """Collects the numbers of each step.

    Attributes:
        metrics: Those of the current step so far, by full name.
        aux: The losses, metrics and summaries of the last update that was measured.
    """

    def __init__(self, job: Job, clock: Clock) -> None:
        self._job, self._clock = job, clock
        self._batch_size = batch_size_of(job.batch_spec)
        self._plot = LivePlot()
        self.bar = ProgressBar(job.name, 0, None, shown=False)

    def reset(self, step: int, *, is_new: bool) -> None:
        """Goes on from `step`, and drops the rows past it."""
        self.metrics: dict[str, float] = {}
        self.aux = AuxiliariesState()
        self._logged: dict[int, dict[str, Any]] = {}  # By callbacks, and not yet written.
        self._last_row = (step, self._clock.training)
        self._chunk: Chunk | None = None
        for writer in self._job.writers:
            writer.rewind(-1 if is_new else step)

    def show(self, start: int, stop: int | None) -> None:
        """Opens the progress bar, and in a notebook the plot."""
        self._plot.open()
        self.bar = ProgressBar(self._job.name, start, stop, shown=True, at=self._clock.training)

    def show_again(self, start: int, stop: int | None) -> None:
        """After a rewind."""
        self.close()
        self._plot = LivePlot()
        self.show(start, stop)

    def close(self) -> None:
        """Leaves both as they are."""
        self._plot.close()
        self.bar.close()

    def add_chunk(self, chunk: Chunk) -> None:
        """Takes in updates that the device has made."""
        self.metrics, self._chunk = {}, chunk
        self._plot.add("train", chunk.stop, chunk.losses)
        self.bar.update(chunk.stop, float(chunk.losses[-1]), self._clock.training)
        self.aux = chunk.aux or self.aux

    def add_evaluation(self, name: str, step: int, scalars: dict[str, float]) -> None:
        """Takes in what an evaluator has computed and written."""
        report_evaluation(name, step, scalars)
        self._plot.add(name, step, [scalars.get("losses/total", math.nan)])
        self.metrics |= named(name, scalars)

    def log(self, step: int, values: Mapping[str, Any]) -> dict[str, float]:
        """Keeps what `ctx.log` was given for the row of `step`. Returns its numbers."""
        if not isinstance(values, Mapping):
            raise UserError(f"ctx.log takes a dict of values by tag, not {values!r}.")
        numbers = {t: as_number(t, x) for t, x in values.items() if check_value(t, x) == "scalar"}
        self._logged.setdefault(step, {}).update({**values, **numbers})
        return named("train", numbers)

    def write_summaries(self, step: int, summaries: AuxiliariesState) -> None:
        """Writes the train summaries."""
        self.aux = self.aux.replace(summary_states=summaries.summary_states)
        self._job.writer.write_values(step, summaries.compute().summary_values)

    def write_row(self, *, is_due: bool) -> None:
        """Writes this step's train row, once, if it is due or a callback has added to it."""
        chunk = self._chunk
        if chunk is None or chunk.aux is None or (step := chunk.stop) == self._last_row[0]:
            return
        self.metrics |= named("train", chunk.row)
        if is_due or step in self._logged:
            added = self._logged.pop(step, {})
            self.write_logged(step)
            self._job.writer.write_values(step, chunk.row | self._speed(step) | added)

    def write_logged(self, up_to: int) -> None:
        """Writes what callbacks have logged outside the step events."""
        for step in sorted(step for step in self._logged if step <= up_to):
            self._job.writer.write_values(step, self._logged.pop(step))

    def flush(self, step: int) -> None:
        """Makes every row up to `step` durable, since a resume from there will need it."""
        self.write_logged(step)
        for writer in self._job.writers:
            writer.flush()

    def _speed(self, step: int) -> dict[str, float]:
        (last_step, last_seconds), self._last_row = self._last_row, (step, self._clock.training)
        rate = (step - last_step) / (self._last_row[1] - last_seconds)
        return {
            "perf_stats/steps_per_sec": rate,
            "perf_stats/data_points_per_sec_global": rate * self._batch_size,
        }


def named(source: str, scalars: Mapping[str, float]) -> dict[str, float]:
    """The numbers of training or of an evaluator, under their full names."""
    return {f"{source}/{tag}": value for tag, value in scalars.items()}
