"""How the time to evaluate `RocAuc` grows with the number of batches.

Run it with `python -m benchmarks.merging`.
"""

import statistics
import time

import numpy as np
import optax

from kauldron_lite import kd

BATCH_SIZE = 8
COUNTS = (40_000, 4_000)
ROUNDS = 3


def evaluation(num_batches):
    """A function that evaluates an untrained classifier, down to the computed area."""
    random, rows = np.random.default_rng(0), num_batches * BATCH_SIZE
    data = {"x": random.normal(size=(rows, 4)), "label": random.integers(2, size=rows)}
    ds = kd.data.InMemoryPipeline(loader=lambda: data, batch_size=BATCH_SIZE)
    metrics = {"auc": kd.metrics.RocAuc(logits="preds.logits", labels="batch.label")}
    trainer = kd.train.Trainer(
        model=kd.nn.Mlp(inputs="batch.x", hidden_sizes=(), num_classes=2),
        train_ds=ds,
        optimizer=optax.sgd(0.1),
        evals={"eval": kd.evals.Evaluator(run=kd.evals.Once(0), ds=ds, metrics=metrics)},
        sharding=kd.sharding.ShardingStrategy(devices=1),
    )
    state = trainer.init_state()
    return lambda: trainer.evals["eval"].evaluate(state, 0).scalars()


def measure() -> dict[str, float]:
    """The median seconds of each, in alternating rounds after one that compiles."""
    ways = {f"{count:,} batches": evaluation(count) for count in COUNTS}
    seconds = {name: [] for name in ways}
    for _ in range(1 + ROUNDS):
        for name, way in ways.items():
            start = time.perf_counter()
            way()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


if __name__ == "__main__":
    for name, seconds in measure().items():
        print(f"{name:15} {seconds:.3f} s")
