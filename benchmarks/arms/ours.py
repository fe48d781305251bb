"""The public `Trainer` with its defaults, logging to a workdir. The only addition is the timer."""

import dataclasses
import pathlib
import tempfile

from benchmarks.arms import serve
from benchmarks.arms.flax_models import model_and_optimizer, peak_bytes
from benchmarks.timer import FirstAndLast, Timer
from kauldron_lite import kd


class Reader(kd.callbacks.Callback):
    when = kd.callbacks.EveryNSteps(100)

    def on_step_end(self, ctx):
        ctx.log({"grad_norm": ctx.grad_norm})


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Streamed(kd.data.Pipeline):
    """The same batches, from a pipeline that the loop cannot keep on the device."""

    ds: kd.data.Pipeline

    def __iter__(self):
        return iter(self.ds)


def crop_and_flip(*, on_host):
    """The host flips first, since it can then do so for a whole batch at once."""
    if on_host:
        crop = kd.data.InceptionCrop(key="x", resize_size=(28, 28), area_range=(0.08, 1))
        return {"transforms": [kd.data.RandomFlipLeftRight(key="x"), crop]}
    steps = kd.data.augment.RandomResizedCrop, kd.data.augment.RandomFlipLeftRight
    return {"batch_transforms": [step(image="x") for step in steps]}


def build(workload, _steps, extra=None):
    model, optimizer = model_and_optimizer(workload)
    if extra in ("equinox", "nnx"):
        from benchmarks.arms.instances import instance

        model, per_example, extra = instance(extra, workload), extra == "equinox", None
        model = kd.nn.ExternalModule(model=model, keys="batch.x", per_example=per_example)
    size = workload.batch_size
    ds = kd.data.InMemoryPipeline(loader=workload.arrays, batch_size=size, shuffle=True)
    if workload.is_augmented:
        ds, extra = ds.replace(**crop_and_flip(on_host=extra == "on_host")), None
    keys = {"logits": "preds.logits", "labels": "batch.y"}
    hook = kd.hooks.Hook(when=kd.hooks.GradNorm(above=1e9))
    extras = {"callback": Reader(), "hook": kd.hooks.HookManager(hooks={"never": hook})}
    extras["guard"] = kd.callbacks.SpikeGuard()
    trainer = kd.train.Trainer(
        train_ds=Streamed(ds=ds) if workload.is_streamed else ds,
        model=model,
        optimizer=optimizer,
        train_losses={"xent": kd.losses.SoftmaxCrossEntropyWithIntLabels(**keys)},
        precision=workload.precision,
        num_microbatches=8 if extra == "microbatches" else 1,
        sharding=kd.sharding.ShardingStrategy(devices=1),
    )

    state = trainer.init_state()

    def train(steps):
        timer = Timer()
        timer.when = FirstAndLast(steps)
        callbacks = {"timer": timer} | ({extra: extras[extra]} if extra in extras else {})
        with tempfile.TemporaryDirectory() as workdir:
            trainer.replace(workdir=workdir, num_train_steps=steps, callbacks=callbacks).train(
                state
            )
            rows = kd.train.read_rows(pathlib.Path(workdir, "train"))
        return timer.seconds, rows[0]["losses/total"], rows[-1]["losses/total"]

    return train


serve(build, peak_bytes)
