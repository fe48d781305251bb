"""LoRA through the public `Trainer`, in one run that waits between its rounds."""

import sys
import tempfile
import time

import jax
import optax

from benchmarks import lora
from kauldron_lite import kd

work = lora.WORK[sys.argv[1]]


class Rounds(kd.callbacks.Trigger):
    """After the first step, and after each round."""

    def fires_at(self, step):
        return step % work.steps == 1

    def next_step(self, after):
        return after + 1 + (-after) % work.steps


class Report(kd.callbacks.Callback):
    when = Rounds()

    def on_step_end(self, ctx):
        stats = jax.devices()[0].memory_stats() or {}
        seconds = time.perf_counter() - self.start
        if not lora.report(ctx.loss, seconds, stats.get("peak_bytes_in_use")):
            raise SystemExit
        self.start = time.perf_counter()

    def on_train_begin(self, ctx):
        self.start = time.perf_counter()


tokens = work.tokens()
base = kd.nn.from_pretrained(lora.MODEL, dtype=work.precision)
keys = {"hidden": "preds.hidden", "head": "preds.head", "labels": "batch.targets"}
adamw = optax.adamw(lora.LEARNING_RATE, weight_decay=0.01)
sys.stdout = sys.stderr
with tempfile.TemporaryDirectory() as workdir:
    kd.train.Trainer(
        workdir=workdir,
        model=kd.nn.Lora(base, rf".*\.({'|'.join(lora.LAYERS)})", lora.RANK, lora.ALPHA),
        train_ds=kd.data.InMemoryPipeline(
            loader=lambda: {"inputs": tokens[:, :-1], "targets": tokens[:, 1:]},
            batch_size=work.batch_size,
        ),
        train_losses={"xent": kd.losses.ChunkedSoftmaxCrossEntropy(**keys, class_axis=0)},
        optimizer=kd.optim.partial_updates(adamw, mask=kd.optim.select("lora")),
        precision=work.precision,
        sharding=kd.sharding.ShardingStrategy(devices=1),
        checkpointer=None,
        num_train_steps=10_000,
        callbacks={"report": Report()},
    ).train()
