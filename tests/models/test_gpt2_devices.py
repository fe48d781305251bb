"""Gpt2 chooses its attention for the device that it is traced for.

tests/inspect/test_targets.py compiles it for GPUs.
"""

import types

import jax
import numpy as np
import pytest

from kauldron_lite import kd, sharding
from kauldron_lite.models import _gpt2, _kernels
from tests import toys

TOKENS = np.arange(64, dtype=np.int32).reshape(8, 8) % 32
MODEL = kd.nn.Gpt2(32, 8, hidden_size=16, num_layers=1, num_heads=2, tokens="batch.x")


def test_the_device_is_the_strategys_and_not_the_first():
    device = jax.devices()[-1]
    with kd.sharding.ShardingStrategy(devices=[device]).set_global_mesh():
        assert sharding.target_device() == device
        with sharding.for_any_device():
            assert sharding.target_device() is None
        assert sharding.target_device() == device


@pytest.mark.parametrize(
    ("device", "platform", "asks_for_bfloat16"),
    [
        (types.SimpleNamespace(platform="gpu", compute_capability="7.5"), "cuda", False),
        (types.SimpleNamespace(platform="gpu", compute_capability="8.0"), "cuda", True),
        (types.SimpleNamespace(platform="gpu", compute_capability="gfx90a"), "rocm", True),
        (types.SimpleNamespace(platform="tpu"), "tpu", True),
        (None, "cuda", False),
        (None, "tpu", True),
    ],
)
def test_no_device_is_asked_for_a_product_that_it_lacks(
    device, platform, asks_for_bfloat16, monkeypatch
):
    monkeypatch.setattr(_gpt2, "target_device", lambda: device)
    q = jax.ShapeDtypeStruct((2, 8, 2, 8), "bfloat16")
    traced = jax.jit(lambda q: _gpt2._plain_attention(q, q, q)).trace(q)
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("lhs_precision_type = bf16" in program) == asks_for_bfloat16


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_half_precision_export_runs_anywhere(precision, tmp_path, monkeypatch):
    trainer = toys.trainer(
        model=MODEL, train_ds=toys.pipeline({"x": TOKENS, "label": TOKENS}), precision=precision
    )
    trained = kd.export.TrainedModel(trainer, trainer.init_state())
    expected = trained.predict(trainer.train_ds, "preds.logits")["preds.logits"]

    for module in (_gpt2, _kernels):
        monkeypatch.setattr(module, "is_ampere_or_later", lambda device: device is not None)
    trained.export(tmp_path, batch_specs="...")  # Free dimensions would rule cuDNN out already.
    (file,) = tmp_path.glob("*.jax_exported")
    forward = jax.export.deserialize(bytearray(file.read_bytes()))
    assert "cudnn" not in forward.mlir_module()
    weights = kd.kontext.flatten_with_path(trained.state.params)
    found = forward.call(weights, {"x": TOKENS})["logits"]
    # A GPU predicts with cuDNN, which rounds in its own way.
    tolerance = 0 if trainer.sharding.platform == "cpu" else 0.01
    np.testing.assert_allclose(np.float32(found), np.float32(expected), rtol=0, atol=tolerance)
