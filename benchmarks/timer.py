"""Times the updates of a run."""

import time

from kauldron_lite import kd


class FirstAndLast(kd.callbacks.Trigger):
    def __init__(self, last):
        self.last = last

    def fires_at(self, step):
        return step in (1, self.last)

    def next_step(self, after):
        return next((step for step in (1, self.last) if step > after), None)


class Timer(kd.callbacks.Callback):
    """From before the first update to after the last: no loading of data, no final checkpoint."""

    def on_step_begin(self, ctx):
        if ctx.step == 1:
            self.start = time.perf_counter()

    def on_step_end(self, ctx):
        self.seconds = time.perf_counter() - self.start
