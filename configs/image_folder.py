"""Classifies your images, which lie in one folder for each class.

kauldron-lite train --cfg=configs/image_folder.py:path=pets,model=facebook/dinov2-small

A pretrained model needs the extras `pretrained` and `augment`. With none, a small CNN is trained.
"""

import dataclasses

from kauldron_lite import konfig
from kauldron_lite.data.loaders import ImageFolder
from kauldron_lite.nn import from_pretrained

with konfig.imports():
    import flax.linen as nn
    import optax

    from kauldron_lite import kd

KEYS = {"logits": "preds.logits", "labels": "batch.label"}


@dataclasses.dataclass(frozen=True)
class ConfigArgs:
    path: str
    size: int | None = None  # By default the model's own, or 64 for the CNN.
    model: str | None = None  # A ViT, DINOv2 or ResNet: its name on the Hub, or a folder.
    stream: bool = False  # Decode the images as they are needed. It needs the extra `grain`.


def get_config(args: ConfigArgs):
    classes = ImageFolder(args.path).vocabulary()
    return fine_tuning(args, classes) if args.model else small_cnn(args, classes)


def fine_tuning(args, classes):
    published = from_pretrained(args.model, num_classes=len(classes))
    size = (args.size, args.size) if args.size else published.image_size
    statistics = {"mean": published.image_mean, "std": published.image_std}
    is_resnet = hasattr(published, "freeze_batch_stats")

    cfg = kd.train.Trainer(num_train_steps=300, log_metrics_every=10)
    cfg.aux = {"lr": 1e-3 if is_resnet else 5e-5, "batch_size": 32, "held_out": 0.2}
    cfg.aux.update(head_lr=2e-3, layer_decay=0.8, eval_every=100)
    augment = kd.data.augment
    folder = kd.data.loaders.ImageFolder(args.path, size=size, channels=len(statistics["mean"]))
    parts = {"loader": folder, "fraction": cfg.ref.aux.held_out, "stratify": "label"}
    cfg.train_ds, cfg.eval_ds = (
        pipeline(args, kd.data.loaders.Split(**parts, split=split), cfg.ref.aux.batch_size)
        for split in ("train", "validation")
    )
    cfg.train_ds.batch_transforms = {
        "crop": augment.RandomResizedCrop(scale=(0.5, 1.0)),
        "flip": augment.RandomFlipLeftRight(),
        "normalize": augment.Normalize(**statistics),
    }
    cfg.eval_ds.batch_transforms = {"normalize": augment.Normalize(**statistics)}

    cfg.model = kd.nn.from_pretrained(args.model, num_classes=len(classes), load_weights=True)
    cfg.train_losses = {
        "xent": kd.losses.SoftmaxCrossEntropyWithIntLabels(**KEYS, label_smoothing=0.1)
    }
    cfg.train_metrics = {"accuracy": kd.metrics.Accuracy(**KEYS)}
    steps, lr = cfg.ref.num_train_steps, cfg.ref.aux.lr
    cfg.schedules = {
        "learning_rate": optax.warmup_cosine_decay_schedule(lr / 100, lr, steps // 10, steps)
    }
    cfg.optimizer = kd.optim.named_chain(
        clip=optax.clip_by_global_norm(1.0),
        adam=optax.adamw(cfg.ref.schedules["learning_rate"], weight_decay=0.01),
        layers=kd.optim.scale_by_layer(cfg.ref.aux.layer_decay),
        head=optax.masked(optax.scale(cfg.ref.aux.head_lr / lr), kd.optim.select("classifier")),
    )
    cfg.checkpointer = kd.ckpts.Checkpointer(save_interval_steps=cfg.ref.aux.eval_every)
    run = kd.evals.EveryNSteps(cfg.ref.aux.eval_every)
    cfg.evals = {"eval": evaluator(run, classes, **statistics)}
    return cfg


def small_cnn(args, classes):
    cfg = kd.train.Trainer(num_train_steps=2000)
    cfg.train_ds = images("train", args)
    cfg.eval_ds = images("validation", args)
    cfg.model = kd.nn.Sequential(
        inputs="batch.image",
        layers=[
            *(nn.Conv(16, (3, 3), strides=2), nn.relu),
            *(nn.Conv(32, (3, 3), strides=2), nn.relu),
            kd.nn.Reduce(pattern="b h w c -> b c", reduction="max"),
            nn.Dense(len(classes)),
        ],
        outputs="logits",
    )
    cfg.train_losses = {"xent": kd.losses.SoftmaxCrossEntropyWithIntLabels(**KEYS)}
    cfg.train_metrics = {"accuracy": kd.metrics.Accuracy(**KEYS)}
    cfg.aux = {"lr": 0.003}
    cfg.optimizer = optax.adamw(learning_rate=cfg.ref.aux.lr)
    cfg.evals = {"eval": evaluator(kd.evals.EveryNSteps(500), classes, mean=0.5, std=0.5)}
    return cfg


def images(split, args):
    folder = kd.data.loaders.ImageFolder(path=args.path, size=(args.size or 64,) * 2)
    flips = [kd.data.RandomFlipLeftRight(key="image")] if split == "train" else []
    transforms = [*flips, kd.data.ValueRange(key="image", vrange=(-1, 1))]
    return pipeline(
        args, kd.data.loaders.Split(loader=folder, split=split), 32, transforms=transforms
    )


def pipeline(args, part, batch_size, **fields):
    fields |= {"batch_size": batch_size, "shuffle": part.split == "train"}
    if args.stream:
        return kd.data.py.DataSource(part, **fields)
    return kd.data.InMemoryPipeline(loader=part, **fields)


def evaluator(run, classes, mean, std):
    summaries = {
        "mistakes": kd.summaries.ShowMistakes(
            images="batch.image", **KEYS, class_names=classes, mean=mean, std=std
        )
    }
    if len(classes) <= 100:  # More cannot be drawn.
        summaries["confusion"] = kd.summaries.ConfusionMatrix(**KEYS, class_names=classes)
    metrics = {"accuracy": kd.metrics.Accuracy(**KEYS), "f1": kd.metrics.F1(**KEYS)}
    return kd.evals.Evaluator(run=run, metrics=metrics, summaries=summaries)
