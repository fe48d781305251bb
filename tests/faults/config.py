"""A run with everything that a resume could get wrong: shuffling, dropout, evaluation, history."""

from kauldron_lite import konfig

with konfig.imports():
    import flax.linen as nn
    import optax

    from kauldron_lite import kd
    from tests.faults import troubles


def get_config(kind="calm"):
    cfg = kd.train.Trainer(num_train_steps=607, log_metrics_every=3, log_summaries_every=40)
    cfg.train_ds, cfg.eval_ds = digits("train"), digits("test")
    cfg.model = kd.nn.Sequential(
        inputs="batch.image",
        layers=[nn.Dense(32), nn.relu, kd.nn.Dropout(0.2), nn.Dense(10)],
        outputs="logits",
    )
    keys = {"logits": "preds.logits", "labels": "batch.label"}
    cfg.train_losses = {"xent": kd.losses.SoftmaxCrossEntropyWithIntLabels(**keys)}
    cfg.train_metrics = {"accuracy": kd.metrics.Accuracy(**keys)}
    cfg.train_summaries = {"logits": kd.summaries.HistogramSummary(tensor="preds.logits")}
    cfg.schedules = {"learning_rate": optax.exponential_decay(0.01, 1000, 0.5)}
    cfg.optimizer = optax.adamw(learning_rate=cfg.ref.schedules["learning_rate"])
    cfg.evals = {"eval": kd.evals.Evaluator(run=kd.evals.EveryNSteps(30))}
    cfg.callbacks = {"history": kd.callbacks.History(when=kd.callbacks.EveryNSteps(7))}
    cfg.checkpointer = kd.ckpts.Checkpointer(save_interval_steps=50)
    cfg.sharding = kd.sharding.ShardingStrategy(devices=1)
    if kind == "troubled":
        cfg.train_ds.loader = troubles.digits_with_a_bad_image
        cfg.train_ds.transforms[0].clip_values = False
        cfg.callbacks.guard, cfg.callbacks.troubles = kd.callbacks.SpikeGuard(), troubles.Troubles()
    return cfg


def digits(split):
    return kd.data.InMemoryPipeline(
        loader=kd.data.loaders.Digits(split=split),
        batch_size=64,
        shuffle=split == "train",
        transforms=[
            kd.data.ValueRange(key="image", in_vrange=(0, 16), vrange=(0, 1)),
            kd.data.Rearrange(key="image", pattern="h w c -> (h w c)"),
        ],
    )
