"""The time of a step at a run's start, and after 100,000 rows and 1,000 kept checkpoints.

The model is so small that the time is the host's. Every step is logged, every hundredth is
evaluated, saved and kept, `EarlyStopping` reads each evaluation, and a callback logs each save.
"""

import dataclasses
import statistics
import tempfile
import time

import optax

from benchmarks import deep
from kauldron_lite import kd

SAVES, STEPS_A_SAVE, COMPARED = 1000, 100, 30


@dataclasses.dataclass
class Laps(kd.callbacks.Callback):
    times: list[float] = dataclasses.field(default_factory=list)

    def on_checkpoint_save(self, ctx):
        ctx.log({"saved": 1})
        self.times.append(time.perf_counter())


def measure(saves=SAVES) -> dict[str, float]:
    """Medians over the last and the first stretches between two saves, in microseconds."""
    steps, laps = (saves + COMPARED) * STEPS_A_SAVE, Laps()
    patient = kd.callbacks.EarlyStopping(metric="eval/losses/total", patience=steps)
    ds = kd.data.InMemoryPipeline(loader=lambda: deep.data(8), batch_size=8)
    with tempfile.TemporaryDirectory() as workdir:
        deep.trainer(
            1,
            8,
            optax.sgd(1e-3),
            workdir=workdir,
            num_train_steps=steps,
            log_metrics_every=1,
            checkpointer=kd.ckpts.Checkpointer(
                save_interval_steps=STEPS_A_SAVE, keep_period=STEPS_A_SAVE
            ),
            evals={"eval": kd.evals.Evaluator(run=kd.evals.EveryNSteps(STEPS_A_SAVE), ds=ds)},
            callbacks={"laps": laps, "patient": patient},
        ).train()
    spans = [(b - a) * 1e6 / STEPS_A_SAVE for a, b in zip(laps.times, laps.times[1:], strict=False)]
    return {
        "at the end": statistics.median(spans[-COMPARED:]),
        "at the start": statistics.median(spans[:COMPARED]),
    }
