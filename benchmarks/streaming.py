"""The peak memory of training for an epoch on a file of records, and on one ten times larger.

Run it with `python -m benchmarks.streaming`. It writes 0.7 GB into the folder for temporary files.
"""

import tempfile

import numpy as np

from benchmarks.memory import peak_megabytes, train_or_report

RECORDS = 8_000, 80_000
RECORD_BYTES = 8192


def write(path, count):
    from array_record.python.array_record_module import ArrayRecordWriter

    writer, random = ArrayRecordWriter(path, "group_size:1,uncompressed"), np.random.default_rng(0)
    for _ in range(count):
        writer.write(random.bytes(RECORD_BYTES))
    writer.close()


def decode(record):
    return {"x": np.frombuffer(record, np.uint8) / np.float32(255)}


def train(path):
    import flax.linen as nn
    import grain
    import optax

    from kauldron_lite import kd

    kd.train.Trainer(
        train_ds=kd.data.py.DataSource(
            grain.sources.ArrayRecordDataSource(path),
            shuffle=True,
            batch_size=64,
            num_epochs=1,
            num_workers=0,  # So that one process holds all the memory.
            transforms=[decode],
        ),
        model=kd.nn.FlatAutoencoder(
            inputs="batch.x", encoder=nn.Dense(8), decoder=nn.Dense(RECORD_BYTES)
        ),
        train_losses={"recon": kd.losses.L2(preds="preds.x", targets="batch.x")},
        optimizer=optax.adam(1e-3),
    ).train()


def measure() -> dict[str, float]:
    """The peak resident megabytes of training on each source."""
    results = {}
    for count in RECORDS:
        with tempfile.TemporaryDirectory() as folder:
            write(path := f"{folder}/data.array_record", count)
            source = f"{count * RECORD_BYTES / 1e6:.0f} MB source"
            results[source] = peak_megabytes("-m", "benchmarks.streaming", path)
    return results


if __name__ == "__main__":
    train_or_report(train, measure)
