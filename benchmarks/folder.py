"""The peak memory of training for an epoch on a streamed folder, and on one ten times larger.

Run it with `python -m benchmarks.folder`. It writes 0.2 GB into the folder for temporary files.
"""

import pathlib
import tempfile

import numpy as np
from PIL import Image

from benchmarks.memory import peak_megabytes, train_or_report

IMAGES = 2_000, 20_000
SIDE, CLASSES = 128, 10


def write(folder, count):
    random = np.random.default_rng(0)
    for number in range(count):
        (path := pathlib.Path(folder, f"class_{number % CLASSES}")).mkdir(exist_ok=True)
        pixels = random.integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(path / f"photo_{number}.jpg")


def train(folder):
    import optax

    from kauldron_lite import kd

    keys = {"logits": "preds.logits", "labels": "batch.label"}
    kd.train.Trainer(
        train_ds=kd.data.py.DataSource(
            kd.data.loaders.ImageFolder(folder),
            shuffle=True,
            batch_size=64,
            num_epochs=1,
            num_workers=0,  # So that one process holds all the memory.
            batch_transforms=[
                kd.data.augment.RandomResizedCrop(size=32),
                kd.data.augment.Normalize(),
            ],
        ),
        model=kd.nn.Mlp(inputs="batch.image", hidden_sizes=[32], num_classes=CLASSES),
        train_losses={"xent": kd.losses.SoftmaxCrossEntropyWithIntLabels(**keys)},
        optimizer=optax.adam(1e-3),
    ).train()


def measure() -> dict[str, float]:
    """The peak resident megabytes of training on each folder."""
    results = {}
    for count in IMAGES:
        with tempfile.TemporaryDirectory() as folder:
            write(folder, count)
            results[f"{count:,} images"] = peak_megabytes("-m", "benchmarks.folder", folder)
    return results


if __name__ == "__main__":
    train_or_report(train, measure)
