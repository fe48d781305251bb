"""Tests that tell something new only on an accelerator. `make gpu-check` names this file.

Each takes one device. On the CPU they pass too, but `make test` has others like them.
"""

import subprocess
import sys

import jax
import optax
import pytest
import safetensors.numpy

from kauldron_lite import kd, konfig
from kauldron_lite.loop import _source
from kauldron_lite.step import _chunk
from tests import toys

MODELS = pytest.mark.parametrize(
    "model",
    [toys.Mlp(dropout=0.5), toys.Cnn(), toys.Transformer()],
    ids=["mlp", "cnn", "attention"],
)
CONVOLUTIONS = """
from kauldron_lite import konfig

with konfig.imports():
    import optax
    from kauldron_lite import kd


def get_config():
    cfg = kd.train.Trainer(num_train_steps=40, log_metrics_every=5, optimizer=optax.adam(1e-4))
    cfg.train_ds = cfg.eval_ds = kd.data.InMemoryPipeline(
        loader=kd.data.loaders.Digits(split="train"), batch_size=256, shuffle=True
    )
    cfg.model = kd.nn.ConvNet(image="batch.image", channels=[32, 64], num_classes=10)
    keys = {"logits": "preds.logits", "labels": "batch.label"}
    cfg.train_losses = {"xent": kd.losses.SoftmaxCrossEntropyWithIntLabels(**keys)}
    cfg.evals = {"eval": kd.evals.Evaluator(run=kd.evals.EveryNSteps(20), num_batches=2)}
    cfg.sharding = kd.sharding.ShardingStrategy(devices=1)
    cfg.setup.deterministic = True
    return cfg
"""


def trained(model, deterministic=True, **fields):
    """Without Adam, which would magnify the rounding of a gradient that should be zero."""
    setup, optimizer = kd.train.Setup(deterministic=deterministic), optax.sgd(0.03, 0.9)
    trainer = toys.trainer(model=model, optimizer=optimizer, setup=setup, num_train_steps=30)
    return trainer.replace(**fields).train()[0]


def test_a_deterministic_run_resumes_in_a_new_process_to_the_same_bits(tmp_path):
    (config := tmp_path / "config.py").write_text(CONVOLUTIONS)
    train = [sys.executable, "-m", "kauldron_lite.main", f"--cfg={config}"]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    for workdir, stop in (whole, None), (broken, 13), (broken, None):
        flags = [f"--cfg.workdir={workdir}", f"--cfg.stop_after_steps={stop}"]
        subprocess.run([*train, *flags], check=True)
    specs = konfig.resolve(konfig.ConfigFile(str(config)).build({})).state_specs
    states = [kd.ckpts.Checkpointer(workdir=x).restore(specs) for x in (whole, broken)]
    assert states[0].step == 40
    toys.assert_same_bits(*states)
    for name in "train", "eval":
        assert toys.rows(whole, name) == toys.rows(broken, name)


@MODELS
def test_the_length_of_a_chunk_changes_no_bit(model):
    toys.assert_same_bits(trained(model), trained(model, steps_per_dispatch=1))


@MODELS
def test_cuda_graphs_agree_with_plain_launches(model, monkeypatch):
    graphed = trained(model, deterministic=False)
    monkeypatch.setattr(
        _chunk, "loop_options", lambda *_, **__: {"xla_gpu_enable_command_buffer": ""}
    )
    toys.assert_close(graphed, trained(model, deterministic=False))


def test_data_on_the_device_agrees_with_data_from_the_host(monkeypatch):
    resident = trained(toys.Mlp(dropout=0.5))
    monkeypatch.setattr(_source, "_fits", lambda *_: False)
    toys.assert_close(resident, trained(toys.Mlp(dropout=0.5)))


def test_microbatches_agree_with_the_whole_batch():
    toys.assert_close(trained(toys.Mlp()), trained(toys.Mlp(), num_microbatches=4))


def test_an_export_predicts_here_and_on_the_cpu(tmp_path):
    trainer = toys.trainer(model=toys.Cnn())
    model = kd.export.TrainedModel(trainer, trainer.train()[0])
    expected = model.predict(toys.pipeline(), "preds.logits")["preds.logits"]
    model.export(tmp_path)
    forward = jax.export.deserialize(bytearray((tmp_path / "forward.jax_exported").read_bytes()))
    weights = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    for device in jax.devices()[0], jax.devices("cpu")[0]:
        logits = forward.call(*jax.device_put((weights, {"x": toys.blobs()["x"]}), device))[
            "logits"
        ]
        assert logits.devices() == {device}
        toys.assert_close(logits, expected)
