"""What a guard may ask about the run, while the device is halted."""

from collections.abc import Sequence

import numpy as np

from kauldron_lite.callbacks import Rewind
from kauldron_lite.data import Cursor
from kauldron_lite.loop._executor import Executor
from kauldron_lite.loop._job import Job
from kauldron_lite.loop._snapshot import Progress
from kauldron_lite.loop._source import DataSource
from kauldron_lite.sharding import all_reduce_max


class RunsPast:
    """A `Past`.

    Attributes:
        has_moved_data: Whether the source must be sought again.
    """

    def __init__(
        self, job: Job, progress: Progress, source: DataSource, executor: Executor
    ) -> None:
        self._job, self._record = job, progress.record
        self._source, self._executor = source, executor
        self.rewinds: Sequence[Rewind] = progress.record.rewinds
        self.cursor, self.has_moved_data = progress.cursor, False
        self.next_batch = progress.step + job.timeline.lead

    def earliest_step(self) -> int | None:
        if not self._job.can_rewind:
            return None
        self._job.checkpointer.wait_until_finished()
        first = all_reduce_max([min(self._job.checkpointer.all_steps, default=2**31)])[0]
        return max(first, self._record.earliest_step)

    def measure(self, step: int, cursor: Cursor, count: int) -> np.ndarray:
        self.has_moved_data, skip = True, self._record.skips.get(step, 0)
        visits = self._source.revisit(cursor, step, step + count, skip=skip)
        return np.reshape([self._executor.try_out(*visit) for visit in visits], (-1, 2))
