"""Small models, data and trainers that the tests share."""

import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from PIL import Image

from kauldron_lite import kd, kontext

KEYS = {"logits": "preds.logits", "labels": "batch.label"}


def blobs(count=48, seed=0):
    """Points with four features, in three classes."""
    rng = np.random.default_rng(seed)
    label = rng.integers(3, size=count, dtype=np.int32)
    return {"x": (rng.normal(size=(count, 4)) + label[:, None]).astype(np.float32), "label": label}


def pipeline(arrays=None, batch_size=8, **fields):
    arrays = blobs() if arrays is None else arrays
    return kd.data.InMemoryPipeline(loader=lambda: arrays, batch_size=batch_size, **fields)


def colour_folder(root):
    """Fourteen plain images of unequal sizes for each of red, green and blue."""
    for channel, name in enumerate(["red", "green", "blue"]):
        (root / name).mkdir(parents=True)
        for i in range(14):
            pixels = np.zeros((10 + i, 12, 3), np.uint8)
            pixels[..., channel] = 255 - 5 * i
            Image.fromarray(pixels).save(root / name / f"{i}.png")
    return root


class Mlp(nn.Module):
    x: kontext.Key = "batch.x"
    dropout: float = 0.0
    width: int = 8

    @nn.compact
    def __call__(self, x):
        x = nn.tanh(nn.Dense(self.width, name="hidden")(x))
        if self.dropout:
            x = kd.nn.Dropout(self.dropout, name="dropout")(x)
        return {"logits": nn.Dense(3, name="head")(x)}


class Cnn(nn.Module):
    x: kontext.Key = "batch.x"
    is_training = kd.nn.train_property()

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(4, (2, 2), name="conv")(x.reshape(-1, 2, 2, 1))
        x = nn.relu(nn.BatchNorm(use_running_average=not self.is_training, name="norm")(x))
        return {"logits": nn.Dense(3, name="head")(x.mean((1, 2)))}


class Transformer(nn.Module):
    x: kontext.Key = "batch.x"

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(8, name="embed")(x[..., None])
        x += nn.MultiHeadDotProductAttention(2, name="attention")(nn.LayerNorm()(x))
        x += nn.Dense(8, name="down")(nn.gelu(nn.Dense(16, name="up")(x)))
        return {"logits": nn.Dense(3, name="head")(x.mean(1))}


class Scalar(nn.Module):
    """`w * x` from w = `start`, so that losses and gradients have closed forms."""

    x: kontext.Key = "batch.x"
    start: float = 1.0

    @nn.compact
    def __call__(self, x):
        return self.param("w", lambda _: jnp.float32(self.start)) * x


def trainer(**fields):
    """An MLP on the blobs, six steps an epoch, on one device."""
    defaults = {
        "model": Mlp(),
        "train_ds": pipeline(shuffle=True),
        "train_losses": {"xent": kd.losses.SoftmaxCrossEntropyWithIntLabels(**KEYS)},
        "train_metrics": {"accuracy": kd.metrics.Accuracy(**KEYS)},
        "optimizer": optax.adam(0.01),
        "num_train_steps": 10,
        "sharding": kd.sharding.ShardingStrategy(devices=1),
    }
    return kd.train.Trainer(**defaults | fields)


def scalar_trainer(xs, batch_size=1, **fields):
    """The loss is the mean of `w * x`, so its gradient is the mean of the batch."""
    defaults = {
        "model": Scalar(),
        "train_ds": pipeline({"x": np.asarray(xs, np.float32)}, batch_size),
        "train_losses": {"value": kd.losses.Value(values="preds")},
        "train_metrics": {},
        "optimizer": optax.sgd(1.0),
    }
    return trainer(**defaults | fields)


def xent(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def rows(workdir, collection="train"):
    """The rows of a metrics.jsonl, less the timings."""
    lines = (workdir / collection / "metrics.jsonl").read_text().splitlines()
    return [{k: v for k, v in json.loads(x).items() if "perf_stats" not in k} for x in lines]


def steps(workdir, collection="train"):
    return [row["step"] for row in rows(workdir, collection)]


def assert_same_bits(a, b):
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), a, b)


def assert_close(a, b, tolerance=1e-5):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, tolerance, tolerance), a, b)


def callback(when=None, needs=(), **events):
    """A callback from functions of the context, by event."""
    members = {event: staticmethod(function) for event, function in events.items()}
    members |= {"needs": needs} | ({"when": when} if when else {})
    return type("Toy", (kd.callbacks.Callback,), members)()
