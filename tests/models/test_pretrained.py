"""What `from_pretrained` reads, refuses and exports."""

import http.server
import json
import os
import shutil
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest
from safetensors import numpy as safetensors

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from tests import toys
from tests.models import decoders
from tests.models.decoders import FAMILIES, TINY, edited, load, tiny, weights

UP, EMBEDDING = "model.layers.1.mlp.up_proj.weight", "model.embed_tokens.weight"


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("llama", {"model_type": "mixtral"}, "model_type='mixtral' is not supported"),
        ("llama", {"architectures": ["LlamaForTokenClassification"]}, "ForTokenClassification"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantised .*awq"),
        ("llama", {"auto_map": {"AutoConfig": "own.Config"}}, "auto_map=.* remote code"),
        (
            "llama",
            {"rope_scaling": {"type": "yarn", "factor": 4.0}},
            "rope_type must .* not 'yarn'",
        ),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5 is not supported"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved=True is not supported"),
        ("llama", {"sliding_window": 4}, r"sliding_window=4 .* config=\{'sliding_window': None\}"),
        ("llama", {"hidden_act": "mish"}, "hidden_act must be .* not 'mish'"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads=3 does not divide"),
        ("llama", {"num_hidden_layers": 0}, "num_hidden_layers must be a whole number"),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("llama", {"head_dim": 3}, "even head_dim"),
        ("qwen2", {"layer_types": ["chunked_attention"] * 3}, "not 'chunked_attention'"),
        ("qwen2", {"layer_types": ["full_attention"]}, "layer_types"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping=30.0 is not"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights=False is not supported"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(family, config, message, tmp_path):
    given = json.loads((TINY / family / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(given | config))
    with pytest.raises(UserError, match=f"The config of {tmp_path}: .*{message}"):
        kd.nn.from_pretrained(tmp_path)


def test_a_change_to_the_config_must_have_an_effect(tmp_path):
    given = {"model_type": "llama", "own": 1, "rope_parameters": {"rope_theta": 5.0}}
    (tmp_path / "config.json").write_text(json.dumps(given))
    assert kd.nn.from_pretrained(tmp_path, config={"own": None}).arch.num_layers == 32
    with pytest.raises(UserError, match="rope_parameters would override rope_theta"):
        kd.nn.from_pretrained(tmp_path, config={"own": None, "rope_theta": 7.0})
    with pytest.raises(UserError, match=r"no 'attn_drop' to change\. Did you mean 'attn_pdrop'"):
        tiny("gpt2", config={"attn_drop": 0.0})


@pytest.mark.parametrize("family", FAMILIES)
def test_a_config_in_todays_spelling_is_the_same_model(family, tmp_path):
    import transformers

    transformers.AutoConfig.from_pretrained(TINY / family).save_pretrained(tmp_path)
    assert kd.nn.from_pretrained(tmp_path).arch == tiny(family).arch


def test_bad_arguments(tmp_path):
    with pytest.raises(UserError, match=r"dtype must be .* not 'int8'"):
        tiny("llama", dtype="int8")
    with pytest.raises(UserError, match=r"has no config\.json\.$"):
        kd.nn.from_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"Lora\.from_peft"):
        tiny("qwen2_lora")


def test_a_gated_model_is_refused_with_the_way_to_log_in(tmp_path):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {k: x for k, x in os.environ.items() if not k.upper().endswith(("_PROXY", "_TOKEN"))}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        env |= {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
        script = "from kauldron_lite import _hub; _hub.fetch('meta/gated', ['config.json'])"
        result = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True)
        server.shutdown()
    assert b"'meta/gated' is a gated model" in result.stderr
    assert b"hf auth login" in result.stderr


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda x: {k: v for k, v in x.items() if k != UP}, f"It lacks the tensor {UP}"),
        (lambda x: x | {f"{UP}_scale": x[UP]}, f"no place for its tensor {UP}_scale"),
        (lambda x: x | {UP: x[UP][:8]}, rf"{UP} is \[8, 16\], but the model needs \[24, 16\]"),
        (lambda x: x | {UP: x[UP].astype(np.int8)}, f"quantised: {UP} is of the type I8"),
        (lambda x: x | {UP: np.full((24, 16), 1e6, "f")}, f"{UP} .* not finite as float16"),
        (lambda x: x | {"lm_head.weight": -x[EMBEDDING]}, "'tie_word_embeddings': False"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(edit, message, tmp_path):
    with pytest.raises(UserError, match=f"Cannot load {tmp_path}: .*{message}"):
        load(kd.nn.from_pretrained(edited("llama", tmp_path, edit), dtype="float16"))


def test_files_that_are_damaged_or_absent(tmp_path):
    model = kd.nn.from_pretrained(shutil.copytree(TINY / "llama3", tmp_path, dirs_exist_ok=True))
    shard = min(tmp_path.glob("model-*"))
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(UserError, match=f"Cannot read {shard.name}"):
        load(model)
    shard.unlink()
    with pytest.raises(UserError, match=f"names '{shard.name}', which is not beside it"):
        load(model)
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(UserError, match="load_weights=False"):
        load(model)


def test_short_names_old_buffers_and_a_repeated_head_are_understood(tmp_path):
    def edit(tensors):
        short = {name.removeprefix("transformer."): x for name, x in tensors.items()}
        return short | {"lm_head.weight": short["wte.weight"], "h.0.attn.bias": np.ones(4, bool)}

    model = kd.nn.from_pretrained(edited("gpt2", tmp_path, edit))
    toys.assert_same_bits(load(model), weights("gpt2"))


def exported(model, params, folder):
    state = kd.train.TrainState(step=0, params=params, collections={}, opt_state=None)
    kd.export.TrainedModel(decoders.trainer(model), state).export(folder, layout="huggingface")
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_an_export_holds_the_tensors_that_transformers_saved(family, tmp_path):
    model = tiny(family, dtype="bfloat16")
    out, saved = exported(model, load(model)["params"], tmp_path), {}
    for file in (TINY / family).glob("*.safetensors"):
        saved |= safetensors.load_file(file)
    toys.assert_same_bits(safetensors.load_file(out / "model.safetensors"), saved)


def test_an_export_carries_the_config_and_the_tokenizer_and_loads_again(tmp_path):
    source = shutil.copytree(TINY / "llama", tmp_path / "source")
    files = {
        "tokenizer.model": b"\xff\x00",
        "chat_template.jinja": b"{{ messages }}",
        "generation_config.json": b'{"eos_token_id": [3, 4]}',
    }
    for name, content in files.items():
        (source / name).write_bytes(content)
    model = kd.nn.from_pretrained(source, config={"rope_theta": 7.0})
    params = jax.tree.map(lambda x: x + 1, weights("llama")["params"])
    out = exported(model, params, tmp_path / "out")
    assert {name: (out / name).read_bytes() for name in files} == files
    assert json.loads((out / "config.json").read_text())["dtype"] == "float32"
    again = kd.nn.from_pretrained(out)
    assert (again.arch, again.stop_tokens) == (model.arch, (3, 4))
    toys.assert_same_bits(load(again)["params"], params)

    loader = kd.ckpts.SafetensorsLoader(source=out, layout="huggingface")
    state = decoders.trainer(model, init_transform=loader).init_state()
    toys.assert_same_bits(jax.device_get(state.params), params)
