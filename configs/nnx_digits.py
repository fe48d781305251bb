"""A Flax NNX network with batch statistics and dropout, on the digits."""

from kauldron_lite import konfig

with konfig.imports():
    import optax
    from flax import nnx

    from kauldron_lite import kd


def get_config():
    cfg = kd.train.Trainer(seed=0, num_train_steps=2000)
    cfg.train_ds = digits("train", shuffle=True)
    cfg.eval_ds = digits("test", shuffle=False)
    cfg.aux = {"width": 128, "dropout": 0.2, "lr": 0.01}
    rngs = nnx.Rngs(cfg.ref.seed)
    network = nnx.Sequential(
        nnx.Linear(64, cfg.ref.aux.width, rngs=rngs),
        nnx.BatchNorm(cfg.ref.aux.width, rngs=rngs),
        nnx.relu,
        nnx.Dropout(cfg.ref.aux.dropout),
        nnx.Linear(cfg.ref.aux.width, 10, rngs=rngs),
    )
    cfg.model = kd.nn.ExternalModule(model=network, keys="batch.image")
    keys = {"logits": "preds", "labels": "batch.label"}
    cfg.train_losses = {"xent": kd.losses.SoftmaxCrossEntropyWithIntLabels(**keys)}
    cfg.train_metrics = {"accuracy": kd.metrics.Accuracy(**keys)}
    cfg.optimizer = optax.adamw(
        optax.cosine_decay_schedule(cfg.ref.aux.lr, cfg.ref.num_train_steps)
    )
    cfg.evals = {"eval": kd.evals.Evaluator(run=kd.evals.EveryNSteps(500))}
    return cfg


def digits(split, shuffle):
    return kd.data.InMemoryPipeline(
        loader=kd.data.loaders.Digits(split=split),
        batch_size=64,
        shuffle=shuffle,
        transforms=[
            kd.data.ValueRange(key="image", in_vrange=(0, 16), vrange=(0, 1)),
            kd.data.Rearrange(key="image", pattern="h w c -> (h w c)"),
        ],
    )
