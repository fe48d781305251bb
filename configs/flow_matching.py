"""Generates the 8×8 digits by flow matching, and logs samples for TensorBoard.

The model learns the velocity of straight paths from noise at time 0 to an image at time 1. To
sample, it follows that velocity from new noise.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from kauldron_lite import konfig, kontext

with konfig.imports():
    import optax

    from kauldron_lite import kd


def on_a_path(batch, key):
    """A batch transform: puts each image at a random time on the way from its own noise."""
    image, (noise_key, time_key) = batch["image"], jax.random.split(key)
    noise = jax.random.normal(noise_key, image.shape)
    time = jax.random.uniform(time_key, [len(image)])
    point = noise + time[:, None, None, None] * (image - noise)
    return batch | {"noise": noise, "time": time, "point": point, "velocity": image - noise}


class Flow(nn.Module):
    batch: kontext.Key = "batch"
    width: int = 256
    depth: int = 3
    num_sampling_steps: int = 32

    @nn.compact
    def velocity(self, point, time):
        angles = time[:, None] * jnp.pi * jnp.arange(1, 9)
        inputs = [point.reshape(len(point), -1), jnp.sin(angles), jnp.cos(angles)]
        x = nn.Dense(self.width)(jnp.concatenate(inputs, axis=-1))
        for _ in range(self.depth):
            x += nn.Dense(self.width)(nn.silu(nn.Dense(self.width)(nn.LayerNorm()(x))))
        return nn.Dense(point[0].size)(x).reshape(point.shape)

    def __call__(self, batch):
        return {"velocity": self.velocity(batch["point"], batch["time"])}

    def sample(self, batch):
        """Euler's method, from the batch's noise. That is the same in every evaluation."""

        def advance(flow, point, time):
            velocity = flow.velocity(point, jnp.full(len(point), time))
            return point + velocity / self.num_sampling_steps, None

        times = jnp.arange(self.num_sampling_steps) / self.num_sampling_steps
        scan = nn.scan(advance, variable_broadcast="params", split_rngs={"params": False})
        return self(batch) | {"samples": scan(self, batch["noise"], times)[0].clip(-1, 1)}


def get_config():
    cfg = kd.train.Trainer(num_train_steps=4000)
    cfg.train_ds = digits("train", batch_size=128, shuffle=True)
    cfg.eval_ds = digits("test", batch_size=355)
    cfg.model = Flow()
    cfg.train_losses = {"flow": kd.losses.L2(preds="preds.velocity", targets="batch.velocity")}
    cfg.schedules = {"learning_rate": optax.cosine_decay_schedule(2e-3, cfg.ref.num_train_steps)}
    cfg.optimizer = optax.adam(cfg.ref.schedules["learning_rate"])
    cfg.evals = {
        "eval": kd.evals.Evaluator(
            run=kd.evals.EveryNSteps(1000),
            model_method="sample",
            metrics={"mmd": kd.ebm.MMD(samples="preds.samples", data="batch.image")},
            summaries={"samples": kd.ebm.SampleGrid(images="preds.samples", in_vrange=(-1, 1))},
        )
    }
    return cfg


def digits(split, **fields):
    return kd.data.InMemoryPipeline(
        loader=kd.data.loaders.Digits(split=split),
        transforms=[kd.data.ValueRange(key="image", in_vrange=(0, 16), vrange=(-1, 1))],
        batch_transforms=[on_a_path],
        **fields,
    )
