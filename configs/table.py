"""An MLP that classifies the rows of your table: it predicts one column from the others.

Run it with `kauldron-lite train --cfg=configs/table.py:path=cars.csv,label=origin`.
For missing values, add `,fill={"column":0}`. For any other field of the `Table`, add
something like `,options={"skip_lines":[2]}`.
"""

import dataclasses
import re
import sys

import flax.linen as nn
import numpy as np

from kauldron_lite import konfig, kontext
from kauldron_lite.data.loaders import Split, Table

with konfig.imports():
    import optax

    from kauldron_lite import kd


@dataclasses.dataclass(frozen=True)
class ConfigArgs:
    path: str
    label: str = "label"
    features: tuple[str, ...] = ()  # By default, every other column of numbers but an index.
    fill: dict = dataclasses.field(default_factory=dict)
    options: dict = dataclasses.field(default_factory=dict)  # Other fields of the Table.


class Mlp(nn.Module):
    mean: tuple[float, ...]
    std: tuple[float, ...]
    num_classes: int
    features: kontext.Key = "batch.features"

    @nn.compact
    def __call__(self, features):
        x = (features - np.array(self.mean)) / np.array(self.std)
        return {"logits": nn.Dense(self.num_classes)(nn.relu(nn.Dense(64)(x)))}


def is_row_number(name, column):
    """An index as pandas and R write it, or a column that is named like an ID and is unique."""
    if re.fullmatch(r"unnamed|Unnamed: 0(\.\d+)?|__index_level_\d+__", name):
        return True
    is_named = re.fullmatch(
        r"(?i:index|level_0|row_?(names?|number)?|(.*[_ .])?id)|.*[a-z]I[dD]", name
    )
    return is_named and column.dtype.kind in "iu" and len(np.unique(column)) == len(column)


def get_config(args: ConfigArgs):
    reading = {"path": args.path, "fill": args.fill, **args.options}
    wanted = [*args.features, args.label] if args.features else None
    columns = Table(columns=wanted, **reading)()
    features = list(args.features)
    for name, column in () if features else columns.items():
        if column.dtype != object and name.casefold() != args.label.casefold():
            if is_row_number(name, column):
                print(f"Leaving out {name!r}, which numbers the rows. To use it, set features.")
            else:
                features.append(name)
    if not features:
        sys.exit(f"No column of numbers is left to predict {args.label!r} from. Set features.")
    print(f"Predicting {args.label!r} from {', '.join(map(repr, features))}.")
    options = {
        "columns": {"features": features, "label": args.label},
        "classes": [args.label, *(name for name in features if columns[name].dtype == object)],
        **reading,
    }
    table = Table(**options)
    classes = table.vocabulary()[args.label]
    if any(isinstance(value, float) and value % 1 for value in classes):
        sys.exit(f"{args.label!r} holds fractions, but this config classifies. See kd.losses.L2.")
    seen = Split(loader=table, split="train")()["features"].astype(float)

    cfg = kd.train.Trainer(num_train_steps=2000)
    cfg.train_ds = rows("train", options, batch_size=min(64, len(seen)))
    cfg.eval_ds = rows("validation", options, batch_size=64)
    cfg.model = Mlp(
        mean=tuple(seen.mean(axis=0).tolist()),
        std=tuple(std or 1.0 for std in seen.std(axis=0).tolist()),
        num_classes=len(classes),
    )
    keys = {"logits": "preds.logits", "labels": "batch.label"}
    cfg.train_losses = {"xent": kd.losses.SoftmaxCrossEntropyWithIntLabels(**keys)}
    cfg.train_metrics = {"accuracy": kd.metrics.Accuracy(**keys)}
    cfg.aux = {"lr": 0.01}
    cfg.optimizer = optax.adamw(learning_rate=cfg.ref.aux.lr)
    cfg.evals = {"eval": kd.evals.Evaluator(run=kd.evals.EveryNSteps(500))}
    return cfg


def rows(split, options, batch_size):
    return kd.data.InMemoryPipeline(
        loader=kd.data.loaders.Split(loader=kd.data.loaders.Table(**options), split=split),
        batch_size=batch_size,
        shuffle=split == "train",
    )
