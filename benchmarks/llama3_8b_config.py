"""Every weight of a model of Llama 3 8B's sizes, trained under FSDP on packed random tokens.

It is for sizing: `llama3_8b/` holds only a config, so there is nothing to download or to train.

kauldron-lite check --cfg=benchmarks/llama3_8b_config.py --compile=h100:8
"""

import pathlib

import numpy as np

from kauldron_lite import konfig

with konfig.imports():
    import optax

    from kauldron_lite import kd


def random_tokens():
    tokens = np.random.default_rng(0).integers(128_256, size=(256, 2049), dtype=np.int32)
    segments = np.tile(np.arange(2048, dtype=np.int32) // 512 + 1, (256, 1))
    return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "segment_ids": segments}


def get_config():
    cfg = kd.train.Trainer(num_train_steps=100, precision="bfloat16")
    cfg.train_ds = kd.data.InMemoryPipeline(loader=random_tokens, batch_size=16, shuffle=True)
    folder = str(pathlib.Path(__file__).with_name("llama3_8b"))
    cfg.model = kd.nn.from_pretrained(folder, remat=True)
    cfg.sharding = kd.sharding.ShardingStrategy(params=kd.sharding.FSDPSharding())
    keys = {"hidden": "preds.hidden", "head": "preds.head", "labels": "batch.targets"}
    cfg.train_losses = {"xent": kd.losses.ChunkedSoftmaxCrossEntropy(**keys)}
    cfg.optimizer = kd.optim.named_chain(
        clip=optax.clip_by_global_norm(1.0), adamw=optax.adamw(learning_rate=1e-5)
    )
    return cfg
