import json
import shutil

import huggingface_hub.constants
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from tests import toys
from tests.models import gpt2s
from tests.models.gpt2s import load, tiny, weights

INDEX, SHARD = "model.safetensors.index.json", "model-00002-of-00002.safetensors"


@pytest.fixture
def save(tmp_path):
    """Writes the tiny GPT-2 as one file, with some tensors changed, or left out if None."""

    def write(changes):
        tensors = tiny().export_params(weights(), "huggingface") | changes
        kept = {name: x for name, x in tensors.items() if x is not None}
        safetensors.numpy.save_file(kept, tmp_path / "model.safetensors")
        return tmp_path

    return write


def test_an_export_loads_with_its_batch_statistics_onto_a_sharded_model(tmp_path):
    trainer, rng = toys.trainer(model=toys.Cnn()), np.random.default_rng(0)
    state = jax.tree.map(
        lambda x: rng.random(x.shape).astype(x.dtype),
        trainer.state_specs.replace(step=None, opt_state=None),
    ).replace(step=0)
    kd.export.TrainedModel(trainer, state).export(tmp_path)
    trainer = trainer.replace(
        init_transform=kd.ckpts.SafetensorsLoader(source=tmp_path),
        sharding=kd.sharding.ShardingStrategy(devices=2),
    )
    loaded = trainer.init_state(skip_optimizer=True)
    toys.assert_same_bits((loaded.params, loaded.collections), (state.params, state.collections))
    assert all(len(x.devices()) == 2 for x in jax.tree.leaves(loaded))


def test_old_files_have_no_prefix_but_masks_and_a_second_embedding(tmp_path):
    tensors = tiny().export_params(weights(), "huggingface")
    tensors = {name.removeprefix("transformer."): x for name, x in tensors.items()}
    tensors |= {"h.0.attn.bias": np.ones(3), "lm_head.weight": tensors["wte.weight"]}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    toys.assert_same_bits(load(tiny(), tmp_path), weights())


def test_floats_take_the_type_of_the_model(save):
    params = load(tiny(), save({"transformer.ln_f.bias": np.full(16, 1.5, jnp.bfloat16)}))
    toys.assert_same_bits(params["ln_f"]["bias"], np.full(16, 1.5, np.float32))


def test_a_function_can_be_the_layout(save):
    def rename(tensors):
        return {"ln_f.bias": -tensors["transformer.ln_f.bias"]}

    params = load(tiny(), save({}), rename, ignore_model_keys=["*"])
    toys.assert_same_bits(params["ln_f"]["bias"], -weights()["ln_f"]["bias"])


def test_under_lora_the_adapters_alone_are_left_as_they_are():
    model = kd.nn.Lora(tiny(), layers=".*")
    toys.assert_same_bits(model.merge(load(model)), weights())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transformer.ln_f.bias": None}, "ln_f.bias is not in"),
        ({"score.weight": np.ones(2)}, "score.weight is only in"),
        ({"lm_head.weight": np.ones((32, 16))}, "lm_head.weight is only in"),
        ({"transformer.ln_f.bias": np.ones(3)}, r"ln_f.bias is float32\[3\] .* float32\[16\] here"),
        ({"transformer.ln_f.bias": np.ones(16, np.int8)}, r"ln_f.bias is int8\[16\]"),
        (
            {"transformer.ln_f.bias": np.full(16, 1e39)},
            r"ln_f.bias holds 1e\+39, which does not fit",
        ),
        ({"ln_f.bias": np.ones(16)}, "Two of its tensors are ln_f.bias"),
    ],
)
def test_every_tensor_is_accounted_for(save, changes, message):
    with pytest.raises(UserError, match=message):
        load(tiny(), save(changes))


def test_named_tensors_may_be_missing_or_unused(save, caplog):
    folder = save({"transformer.ln_f.bias": np.ones(3), "score.weight": np.ones(2)})
    unused = ["score", "ln_f.bias", "typo"]
    params = load(tiny(), folder, ignore_model_keys=["ln_f.*"], ignore_restored_keys=unused)
    assert not params["ln_f"]["bias"].any()
    toys.assert_same_bits(params["ln_f"]["scale"], weights()["ln_f"]["scale"])
    assert "'typo', which matches nothing" in caplog.text


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def in_config(**changes):
    return lambda folder: edit(folder / "config.json", lambda config: config | changes)


def in_index(**changes):
    return lambda folder: edit(folder / INDEX, lambda x: {"weight_map": x["weight_map"] | changes})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (in_config(n_head=4), "another Gpt2. Set num_heads=4"),
        (in_config(activation_function="relu"), "activation_function='relu'"),
        (in_index(extra=SHARD), "disagree about extra"),
        (in_index(extra=f"../{SHARD}"), "not beside it"),
        (lambda folder: (folder / SHARD).unlink(), "not beside it"),
        (lambda folder: (folder / SHARD).write_bytes(b"cut"), f"Cannot read {SHARD}"),
        (lambda folder: (folder / INDEX).write_text("{"), "Cannot read"),
        (lambda folder: (folder / INDEX).write_text("{}"), "no weight_map"),
        (lambda folder: (folder / INDEX).unlink(), "neither model.safetensors"),
        (shutil.rmtree, "is not a folder"),
    ],
)
def test_a_bad_folder_is_refused(tmp_path, damage, message):
    damage(folder := shutil.copytree(gpt2s.FOLDER, tmp_path / "model"))
    with pytest.raises(UserError, match=message):
        load(tiny(), folder)


@pytest.mark.parametrize("name", ["nobody/nothing", "a/b/c"])
def test_a_name_that_cannot_be_fetched_is_refused(name, monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match=f"'{name}' is not a folder and cannot be fetched"):
        load(tiny(), name)


def test_bad_settings_are_refused():
    with pytest.raises(UserError, match="Did you mean 'huggingface'"):
        load(tiny(), layout="hugging_face")
    with pytest.raises(UserError, match="Check `layout`"):
        load(tiny(), layout=None)
    with pytest.raises(UserError, match="list of patterns"):
        load(tiny(), ignore_model_keys="ln_f")
