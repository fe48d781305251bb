"""LoRA on a pretrained model, beside PEFT."""

import functools
import json
import shutil

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from safetensors import numpy as safetensors

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from tests import toys
from tests.models import decoders, gpt2s
from tests.models.decoders import TINY, TOKENS, assert_matches, logits, tiny, weights

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture(scope="module", params=["gpt2", "qwen2"])
def run(request, tmp_path_factory):
    """Five steps from the adapters that PEFT started from, beside bfloat16 weights."""
    family, workdir = request.param, tmp_path_factory.mktemp("run")
    base = tiny(family, dtype="bfloat16", config=decoders.NO_DROPOUT if family == "gpt2" else {})
    optimizer = optax.adamw(0.02, weight_decay=0.1)
    trainer = decoders.trainer(
        kd.nn.Lora.from_peft(base, TINY / f"{family}_lora"),
        optimizer=kd.optim.partial_updates(optimizer, mask=kd.optim.select("lora")),
        num_train_steps=5,
        log_metrics_every=1,
        workdir=workdir,
    )
    return family, kd.export.TrainedModel(trainer, trainer.train()[0]), workdir


@functools.cache
def trained_by_peft():
    model = kd.nn.Lora.from_peft(tiny("qwen2"), TINY / "qwen2_lora_trained")
    return model, decoders.load(model)


def test_five_steps_follow_pefts_losses(run):
    family, trained, workdir = run
    assert_matches([row["losses/xent"] for row in toys.rows(workdir)], f"{family}_lora_losses")
    for path, x in kd.kontext.flatten_with_path(trained.state.params).items():
        assert x.dtype == ("float32" if ".lora." in path else "bfloat16"), path


def test_the_export_is_what_peft_saves_after_the_same_steps(run, tmp_path):
    family, trained, _ = run
    files = trained.export(tmp_path, layout="peft")
    assert sorted(file.name for file in files) == [CONFIG, WEIGHTS]
    folders = tmp_path, TINY / f"{family}_lora_trained"
    toys.assert_close(*(safetensors.load_file(x / WEIGHTS) for x in folders), 1e-4)
    ours, pefts = (json.loads((x / CONFIG).read_text()) for x in folders)
    assert ours.pop("base_model_name_or_path") == str(TINY / family)
    modules, short = ours.pop("target_modules"), pefts["target_modules"]
    assert sorted(name.rpartition(".")[2] for name in modules) == sorted(short * 3)
    assert ours.items() <= pefts.items()


def test_pefts_adapters_give_pefts_logits_and_merge_for_transformers(tmp_path):
    model, variables = trained_by_peft()
    assert_matches(logits(model, variables), "qwen2_lora_logits")
    state = kd.train.TrainState(step=0, params=variables["params"], collections={}, opt_state=None)
    kd.export.TrainedModel(decoders.trainer(model), state).export(tmp_path, layout="huggingface")
    merged = kd.nn.from_pretrained(tmp_path)
    assert_matches(logits(merged, decoders.load(merged)), "qwen2_lora_logits")


def test_the_base_is_a_reference_with_no_second_copy():
    class Pair(nn.Module):
        policy: nn.Module

        def __call__(self, tokens):
            reference = self.policy.without_adapters(tokens)["logits"]
            return {"reference": reference, "logits": self.policy(tokens)["logits"]}

    model, variables = trained_by_peft()
    shapes = functools.partial(jax.tree.map, np.shape)
    assert shapes(decoders.specs(Pair(model))["params"]) == {"policy": shapes(variables["params"])}
    preds = jax.jit(Pair(model).apply)({"params": {"policy": variables["params"]}}, TOKENS)
    assert_matches(preds["reference"], "qwen2_logits")
    assert_matches(preds["logits"], "qwen2_lora_logits")


def test_new_adapters_differ_by_layer_and_leave_the_head_alone():
    params = decoders.trainer(kd.nn.Lora(tiny("qwen2"), layers=".*", rank=2)).init_state().params
    first, second, _ = params["layers"]["mlp"]["up_proj"]["lora"]["a"]
    assert not np.allclose(first, second)
    toys.assert_same_bits(jax.device_get(params["lm_head"]), weights("qwen2")["params"]["lm_head"])


def test_a_gpt2_exports_under_pefts_names():
    model = kd.nn.Lora(gpt2s.tiny(), layers=r"h_1\.attn\.c_attn", rank=2)
    params = jax.tree.map(
        lambda x: np.ones(x.shape, "f"),
        jax.eval_shape(model.init, jax.random.key(0), gpt2s.TOKENS)["params"],
    )
    tensors = model.export_params(params, "peft")
    assert {name: x.shape for name, x in tensors.items()} == {
        "base_model.model.transformer.h.1.attn.c_attn.lora_A.weight": (2, 16),
        "base_model.model.transformer.h.1.attn.c_attn.lora_B.weight": (48, 2),
    }
    config = json.loads(model.export_files("peft")[CONFIG])
    assert config["target_modules"] == ["transformer.h.1.attn.c_attn"]
    assert config["fan_in_fan_out"]


def with_config(folder, **changes):
    shutil.copytree(TINY / "qwen2_lora", folder, dirs_exist_ok=True)
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes))
    return folder


def test_a_rank_stabilised_scale_becomes_alpha(tmp_path):
    model = kd.nn.Lora.from_peft(tiny("qwen2"), with_config(tmp_path, use_rslora=True))
    assert model.alpha / model.rank == pytest.approx(6 / 2**0.5)


@pytest.mark.parametrize(
    "change",
    [
        {"peft_type": "IA3"},
        {"use_dora": True},
        {"bias": "all"},
        {"modules_to_save": ["lm_head"]},
        {"alpha_pattern": {"q_proj": 1}},
        {"layers_to_transform": 0},
        {"init_lora_weights": "pissa"},
    ],
)
def test_an_option_of_pefts_that_would_be_ignored_is_refused(change, tmp_path):
    with pytest.raises(UserError, match=f"Cannot load .*: {min(change)}=.* is not supported"):
        kd.nn.Lora.from_peft(tiny("qwen2"), with_config(tmp_path, **change))


def test_adapters_of_another_model_are_refused():
    with pytest.raises(UserError, match=r"q_proj\.lora_B\.weight is \[16, 2\], but .* \[32, 2\]"):
        decoders.load(kd.nn.Lora.from_peft(tiny("qwen3"), TINY / "qwen2_lora"))
    with pytest.raises(UserError, match="A Mlp has no `hub_modules`"):
        kd.nn.Lora.from_peft(toys.Mlp(), TINY / "qwen2_lora")
