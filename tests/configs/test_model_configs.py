import json
import pathlib
import shutil

import numpy as np
import pytest

from kauldron_lite import kd, konfig
from tests import toys
from tests.models import gpt2s

CONFIGS = pathlib.Path(__file__).parents[2] / "configs"
WORDS = [f"w{number}" for number in range(32)]


def train(config, workdir, without=(), **overrides):
    """Trains on one device. Returns the first and the last row of the evaluation."""
    fields = {key.replace("__", "."): value for key, value in overrides.items()}
    with konfig.imports():
        from kauldron_lite import kd
    cfg = konfig.ConfigFile(str(CONFIGS / config)).build(fields)
    cfg.update(workdir=str(workdir), sharding=kd.sharding.ShardingStrategy(devices=1))
    for name in without:
        del cfg.evals[name]
    konfig.resolve(cfg).train()
    rows = toys.rows(workdir, "eval")
    return rows[0], rows[-1]


@pytest.fixture
def samples(monkeypatch):
    """The texts that the run's last summary shows."""
    texts, compute = [], kd.summaries.ShowTexts.State.compute

    def record(state):
        texts[:] = compute(state)
        return texts

    monkeypatch.setattr(kd.summaries.ShowTexts.State, "compute", record)
    return texts


def test_the_vit_learns_the_digits(tmp_path):
    first, last = train("vit.py", tmp_path, num_train_steps=200, model__encoder__num_layers=1)
    assert first["metrics/accuracy"] < 0.2
    assert last["metrics/accuracy"] > 0.6


def test_the_nnx_model_learns_the_digits_and_comes_back_from_its_workdir(tmp_path):
    _, last = train("nnx_digits.py", tmp_path, num_train_steps=200)
    assert last["metrics/accuracy"] > 0.93
    digits = kd.data.loaders.Digits(split="test")()
    logits = kd.export.load(tmp_path).module()(digits["image"].reshape(-1, 64) / np.float32(16))
    assert np.mean(logits.argmax(-1) == digits["label"].ravel()) == pytest.approx(
        last["metrics/accuracy"]
    )


def test_the_physics_informed_network_finds_the_solution_once_lbfgs_takes_over(tmp_path):
    train("pinn.py", tmp_path)
    errors = {row["step"]: row["losses/error"] ** 0.5 for row in toys.rows(tmp_path, "eval")}
    assert errors[3000] < 5e-3 < errors[1000]


def test_the_language_model_learns_a_text_and_continues_it(tmp_path, samples):
    (text := tmp_path / "text.txt").write_text("the quick brown fox. " * 130)
    sizes = {"aux__length": 16, "model__hidden_size": 32, "model__num_layers": 1}
    run = tmp_path / "run"
    first, last = train(
        f"language_model.py:{text}", run, num_train_steps=200, aux__lr=0.01, **sizes
    )
    assert first["metrics/perplexity"] == pytest.approx(256, rel=0.1)
    assert last["metrics/perplexity"] == pytest.approx(np.exp(last["losses/xent"]))
    assert last["metrics/perplexity"] < 1.3
    assert [len(x) for x in samples if x in text.read_text()] == [16] * 4


@pytest.mark.parametrize("lora", [False, True])
def test_fine_tuning_lowers_held_out_perplexity(tmp_path, samples, lora):
    source = shutil.copytree(gpt2s.FOLDER, tmp_path / "source")
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    tokenizer = {
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "truncation": {"max_length": 4, "stride": 0, "strategy": "LongestFirst"},
    }
    (source / "tokenizer.json").write_text(json.dumps(tokenizer))
    (text := tmp_path / "text.txt").write_text(" ".join(WORDS[:7] * 70))
    model = "model__model" if lora else "model"
    sizes = {"vocab_size": 32, "max_length": 16, "hidden_size": 16, "num_layers": 2, "num_heads": 2}
    first, last = train(
        f"finetune_gpt2.py:path={text},lora={lora}",
        tmp_path / "run",
        num_train_steps=60,
        aux__source=str(source),
        aux__length=12,
        aux__lr=0.01,
        without=() if lora else ("samples",),
        **{f"{model}__{name}": size for name, size in sizes.items()},
    )
    assert last["metrics/perplexity"] < 0.6 * first["metrics/perplexity"]
    assert [len(sample.split()) for sample in samples] == [12] * 4 * lora
    params = kd.export.load(tmp_path / "run").state.params
    assert np.array_equal(params["wte"]["embedding"], gpt2s.weights()["wte"]["embedding"]) == lora
