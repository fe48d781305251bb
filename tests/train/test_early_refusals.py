"""`check()` refuses what would fail at the first row, or after the last step."""

import dataclasses
from typing import Any

import flax.struct
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from tests import toys


@dataclasses.dataclass(frozen=True, kw_only=True)
class Computed(kd.metrics.Metric):
    function: Any
    logits: kd.kontext.Key = "preds.logits"

    @flax.struct.dataclass
    class State(kd.metrics.AutoState):
        total: Any = kd.metrics.sum_field()

        def compute(self):
            return self.parent.function(self.total)

    def get_state(self, logits):
        return self.State(total=logits.sum(0))


def holding(place, member):
    where, group = place.split()
    if where == "train":
        return toys.trainer(**{f"train_{group}": {"odd": member}})
    evaluator = kd.evals.Evaluator(run=kd.evals.EveryNSteps(5), **{group: {"odd": member}})
    return toys.trainer(eval_ds=toys.pipeline(), evals={"eval": evaluator})


@pytest.mark.parametrize(
    "place", ["eval metrics", "eval summaries", "train metrics", "train summaries"]
)
@pytest.mark.parametrize("function", [jnp.abs, lambda x: {"a": np.sort(x)}], ids=["jax", "numpy"])
def test_a_vector_is_neither_a_metric_nor_a_summary(place, function):
    with pytest.raises(UserError, match=rf"{place.split()[1]}/odd.* is float32\[3\]"):
        holding(place, Computed(function=function)).check()


def test_a_metric_that_needs_real_values_passes():
    def spread(total):
        return 1 / len(np.unique(total)[1:])

    _, aux = holding("train metrics", Computed(function=spread)).train()
    assert aux.scalars()["metrics/odd"] == 0.5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layout": "merged"}, "exporter.*no layout 'merged'"),
        ({"model_method": "encode"}, "exporter.*no 'encode'"),
        ({"batch_specs": {"x": "b, n", "label": "b"}}, "free dimensions"),
    ],
)
def test_an_export_that_would_fail(settings, message, tmp_path):
    trainer = toys.trainer(exporter=kd.export.JaxModelExporter(**settings), workdir=tmp_path)
    with pytest.raises(Exception, match=message):
        trainer.check()


def lora(trained, **fields):
    optimizer = optax.sgd(0.1)
    if trained:
        optimizer = kd.optim.partial_updates(optimizer, kd.optim.select(trained))
    return toys.trainer(
        model=kd.nn.Lora(toys.Mlp(), layers="hidden"), optimizer=optimizer, **fields
    )


@pytest.mark.parametrize(("trained", "more"), [(None, 3), (["lora", "head"], 1)])
def test_adapters_beside_other_trained_weights(trained, more, tmp_path, caplog):
    trainer, message = lora(trained, workdir=tmp_path), f"trains `head.bias` and {more} more"
    with pytest.raises(UserError, match=message):
        trainer.replace(exporter=kd.export.JaxModelExporter(layout="adapters")).check()
    model = kd.export.TrainedModel(trainer, trainer.init_state())
    model.export(tmp_path / "merged", layout="merged")
    assert message not in caplog.text
    model.export(tmp_path / "adapters", layout="adapters")
    assert message in caplog.text


def test_adapters_that_were_trained_alone(tmp_path, caplog):
    trainer = lora("lora", workdir=tmp_path, exporter=kd.export.JaxModelExporter(layout="adapters"))
    adapter = trainer.train()[0].params["hidden"]["lora"]
    found = load_file(tmp_path / "train_model/model.safetensors")
    toys.assert_same_bits(found, {f"hidden.lora.{name}": x for name, x in adapter.items()})
    for given, is_unknown in ({"optimizer": trainer.optimizer}, False), ({}, True):
        loaded = kd.export.load(tmp_path, model=trainer.model, **given)
        loaded.export(tmp_path / "out", layout="adapters", overwrite=True)
        assert ("only the adapters" in caplog.text) == is_unknown
