"""Microseconds a step on batches of three alternating widths, and of the widest alone."""

import itertools
import statistics

import flax.linen as nn
import numpy as np
import optax

from benchmarks.timer import FirstAndLast, Timer
from kauldron_lite import kd

ROUNDS = 9
WIDTHS = (16, 32, 64)


class Tagger(nn.Module):
    hidden_size: int

    @nn.compact
    def __call__(self, batch):
        x = nn.Embed(64, self.hidden_size)(batch["x"])
        return nn.Dense(10)(nn.relu(nn.Dense(self.hidden_size)(x)))


def arm(widths, hidden_size, batch_size, steps):
    tokens = np.random.default_rng(0).integers(64, size=(99, batch_size, max(widths)), dtype="i4")
    cut = [x[:, :width] for x, width in zip(tokens, itertools.cycle(widths))]
    timer = Timer()
    timer.when = FirstAndLast(steps)
    xent = kd.losses.SoftmaxCrossEntropyWithIntLabels(logits="preds", labels="batch.y")
    trainer = kd.train.Trainer(
        train_ds=kd.data.IterablePipeline(source=[{"x": x, "y": x % 10} for x in cut]),
        model=Tagger(hidden_size),
        optimizer=optax.adam(1e-3),
        train_losses={"xent": xent},
        num_train_steps=steps,
        callbacks={"timer": timer},
        sharding=kd.sharding.ShardingStrategy(devices=1),
    )

    def microseconds():
        trainer.train()
        return timer.seconds / steps * 1e6

    microseconds()  # It compiles.
    return microseconds


def measure(hidden_size=64, batch_size=32, steps=900) -> dict[str, float]:
    sizes = hidden_size, batch_size, steps
    arms = {"alternating": arm(WIDTHS, *sizes), "the widest": arm(WIDTHS[-1:], *sizes)}
    rounds = [{name: run() for name, run in arms.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in arms}
