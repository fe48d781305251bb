"""A run on classes that only this file defines. Each process notes the examples that it reads."""

import dataclasses
import functools
import os
import pathlib
import signal

import jax
import numpy as np

from kauldron_lite import data, konfig
from kauldron_lite.callbacks import Callback

with konfig.imports():
    import flax.linen as nn
    import optax

    from kauldron_lite import kd


class Rows:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        with pathlib.Path(os.environ["READS"], str(os.getpid())).open(
            "a", encoding="utf-8"
        ) as file:
            print(index, file=file)
        return {"x": np.sin(np.arange(3) + index), "number": index, "name": f"row {index}"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Source(data.py.DataSourceBase):
    @functools.cached_property
    def data_source(self):
        return Rows()


class Jitter(data.ElementWiseRandomTransform):
    def random_map_element(self, element, rng):
        return element + rng.normal(size=3)


class NoThirds(data.FilterTransform):
    def filter(self, element):
        return element["number"] % 3 > 0


class Killer(Callback):
    def on_checkpoint_save(self, ctx):
        if os.environ.get("KILL"):
            os.kill(os.getpid(), signal.SIGKILL)


class Uneven(data.py.PyGrainPipeline):
    def ds_for_current_process(self, rng):
        import grain

        return grain.MapDataset.range(8 - jax.process_index())


class CompareShards(Callback):
    def on_train_begin(self, ctx):
        ds = Uneven(batch_size=8, num_epochs=3, num_workers=0, seed=0)
        print(f"Uneven shards give {len(ds)} and {sum(1 for _ in ds)} batches.")


def get_config(case):
    cfg = kd.train.Trainer(optimizer=optax.adam(0.01), log_metrics_every=1)
    cfg.model = kd.nn.FlatAutoencoder(inputs="batch.x", encoder=nn.Dense(2), decoder=nn.Dense(3))
    cfg.train_losses = {"l2": kd.losses.L2(preds="preds.x", targets="batch.x")}
    cfg.checkpointer = kd.ckpts.Checkpointer(save_interval_steps=10)
    if case == "hosts":
        cfg.train_ds = Source(shuffle=True, batch_size=8, num_epochs=2, num_workers=1)
        cfg.callbacks = {"shards": CompareShards()}
    else:
        transforms, workers = [NoThirds(), Jitter(key="x")], int(os.environ["WORKERS"])
        cfg.train_ds = Source(
            shuffle=True, batch_size=8, num_workers=workers, transforms=transforms
        )
        cfg.sharding = kd.sharding.ShardingStrategy(devices=1)
        cfg.num_train_steps, cfg.callbacks = 30, {"killer": Killer()}
    return cfg
