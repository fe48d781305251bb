"""GPT-2 124M in bfloat16 under FSDP, on random tokens. For sizing, with nothing to download.

kauldron-lite check --cfg=benchmarks/gpt2_config.py --compile=v5e:2x2
"""

import numpy as np

from kauldron_lite import konfig

with konfig.imports():
    import optax

    from kauldron_lite import kd


def random_tokens():
    tokens = np.random.default_rng(0).integers(50_257, size=(2048, 1025), dtype=np.int32)
    return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:]}


def get_config():
    cfg = kd.train.Trainer(num_train_steps=100, precision="bfloat16")
    cfg.train_ds = kd.data.InMemoryPipeline(loader=random_tokens, batch_size=16, shuffle=True)
    cfg.model = kd.nn.Gpt2(tokens="batch.inputs", vocab_size=50_304)
    cfg.sharding = kd.sharding.ShardingStrategy(
        params=kd.sharding.FSDPSharding(min_size_to_shard_mb=1)
    )
    keys = {"logits": "preds.logits", "labels": "batch.targets"}
    cfg.train_losses = {"xent": kd.losses.SoftmaxCrossEntropyWithIntLabels(**keys)}
    cfg.optimizer = kd.optim.named_chain(
        clip=optax.clip_by_global_norm(1.0), adamw=optax.adamw(learning_rate=6e-4)
    )
    return cfg
