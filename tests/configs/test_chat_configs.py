"""The configs that tune a language model, and the command that chats with the result."""

import dataclasses
import io
import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from kauldron_lite import cli, kd, konfig
from tests import toys
from tests.data.loaders import chats

CONFIGS = pathlib.Path(__file__).parents[2] / "configs"
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chats.save_model(tmp_path_factory.mktemp("model"), template=TEMPLATE)


@pytest.fixture(autouse=True)
def one_device(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    devices = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda *_: devices)
    monkeypatch.setattr(jax, "device_count", lambda *_: 1)


def build(spec, **overrides):
    overrides = {path.replace("__", "."): value for path, value in overrides.items()}
    return konfig.resolve(konfig.ConfigFile(f"{CONFIGS}/{spec}").build(overrides))


def test_one_command_fine_tunes_and_another_chats(model, monkeypatch, capsys):
    records = [chats.record(f"Why {i}?", "Aye.") for i in range(30)]
    chats.write(pathlib.Path("chats.jsonl"), *records)
    template = TEMPLATE.replace(":", "=")  # Not the tokenizer's, so the chat has to find it.
    options = ["--cfg.aux.length=32", "--cfg.aux.lr=0.01", "--cfg.aux.epochs=4"]
    options += [f"--cfg.aux.chats.template={template}", "--cfg.evals.samples.num_tokens=6"]
    options += ["--cfg.aux.eval_every=100"]
    config = f"--cfg={CONFIGS}/chat.py:model={model},path=chats.jsonl"
    assert cli.main(["train", config, *options]) == 0
    first, *_, last = toys.rows(run := pathlib.Path("runs/chat"), "eval")
    assert last["losses/xent"] < first["losses/xent"] / 2

    before, *_, after = capsys.readouterr().out.split("Answers at step")[1:]
    held_out = kd.data.loaders.Chat("chats.jsonl", tokenizer=model, split="validation").prompts()
    for prompt in held_out:
        assert f"> {prompt['messages'][0]['content']}\n  Aye.\n" in after
    assert (before.count("Aye."), after.count("Aye.")) == (0, 3)
    *_, logged = EventAccumulator(str(run / "samples")).Reload().Tensors("answers")
    assert logged.step == last["step"]
    assert b"Aye." in logged.tensor_proto.string_val[0]

    asked, answer = [], kd.nn.Chatbot.answer

    def spy(bot, params, messages, key):
        asked.append((bot.template, [message["content"] for message in messages]))
        return answer(bot, params, messages[-1:], key)

    monkeypatch.setattr(kd.nn.Chatbot, "answer", spy)
    monkeypatch.setattr("sys.stdin", io.StringIO("Why 3?\nWhy 4?\n\nWhy 5?\n"))
    assert cli.main(["chat", "runs/chat", "--num_tokens=6", "--system=Hi"]) == 0
    assert capsys.readouterr().out == "Aye.\n" * 3
    turns = [["Hi", "Why 3?"], ["Hi", "Why 3?", "Aye.", "Why 4?"], ["Hi", "Why 5?"]]
    assert asked == [(template, contents) for contents in turns]


def test_rank_0_trains_every_weight_but_leaves_dpo_no_reference(model):
    cfg = konfig.ConfigFile(f"{CONFIGS}/chat.py:model={model},path=x,rank=0").build()
    assert "lora" not in cfg.to_json().lower().replace(str(model).lower(), "")
    with pytest.raises(SystemExit, match="rank must be 1 or more"):
        build(f"dpo.py:model={model},path=x,rank=0")


def test_dpo_follows_its_formula_and_exports_to_peft(model):
    pairs = [{"prompt": f"Why {i}?", "chosen": "Aye.", "rejected": "Never!"} for i in range(20)]
    chats.write(pathlib.Path("pairs.jsonl"), *pairs)
    spec = f"dpo.py:model={model},path=pairs.jsonl"
    cfg = konfig.ConfigFile(f"{CONFIGS}/{spec}").build({"aux.length": 24, "aux.lr": 0.003})
    cfg.update(workdir="run", log_metrics_every=1)
    cfg.evals = {}
    trainer = konfig.resolve(cfg)
    state, _ = trainer.train()
    # The model has dropout, which would move the first loss.
    first, *_, last = toys.rows(pathlib.Path("run"))
    assert last["losses/dpo"] < first["losses/dpo"] == pytest.approx(np.log(2), abs=1e-6)
    assert last["metrics/accuracy"] == 1

    batch, base = next(iter(trainer.train_ds)), kd.nn.from_pretrained(model)
    flat = traverse_util.flatten_dict(state.params)
    frozen = traverse_util.unflatten_dict({k: x for k, x in flat.items() if "lora" not in k})
    policy = kd.nn.Lora(base, layers=".*")

    def log_prob(model, params):
        logits = model.apply({"params": params}, batch["inputs"].reshape(4, 24))["logits"]
        picked = jax.nn.log_softmax(logits).reshape(2, 2, 24, -1) * np.eye(273)[batch["targets"]]
        return (picked.sum(-1) * batch["mask"]).sum(-1)

    def formula(params):
        chosen, rejected = (log_prob(policy, params) - log_prob(base, frozen)).T
        return jnp.log1p(jnp.exp(-0.1 * (chosen - rejected))).mean()

    def ours(params):
        preds = trainer.model.apply({"params": params}, batch["inputs"], batch["segment_ids"])
        return trainer.train_losses["dpo"](preds=preds, batch=batch)

    found, wanted = (jax.jit(jax.value_and_grad(loss))(state.params) for loss in (ours, formula))
    assert abs(wanted[0] - np.log(2)) > 0.05
    toys.assert_close(found, wanted)

    assert cli.main(["export", "run", "--out=adapters", "--layout=peft"]) == 0
    config = json.loads(pathlib.Path("adapters/adapter_config.json").read_text())
    assert "model.layers.0.self_attn.q_proj" in config["target_modules"]


def test_grpo_raises_the_reward_and_resumes_exactly(model, tmp_path, capsys):
    options = {"num_train_steps": 40, "aux__lr": 0.01, "aux__num_tokens": 8}
    options |= {"train_ds__make_batch__prompts": ["Go", "Shout"], "aux__temperature": 0.8}
    trainer = build(f"grpo.py:model={model}", workdir=tmp_path / "whole", **options)
    whole, _ = trainer.train()
    rewards = [row["metrics/reward"] for row in toys.rows(tmp_path / "whole")]
    assert np.mean(rewards[:4]) < 0.25 < 0.5 < np.mean(rewards[-4:])
    assert f"reward at step 40: {rewards[-1]:.4g}" in capsys.readouterr().out

    broken = trainer.replace(workdir=tmp_path / "broken")
    broken.replace(stop_after_steps=9).train()
    toys.assert_same_bits(broken.train()[0], whole)
    assert toys.rows(tmp_path / "broken") == toys.rows(tmp_path / "whole")

    make_batch, key = trainer.train_ds.make_batch, jax.random.key(0)
    batch = dataclasses.replace(make_batch, reward=lambda prompt, _: len(prompt))(whole, key)
    assert not batch["advantage"].any()  # An answer is judged only within its group.
    with pytest.raises(SystemExit, match="is not a finite number"):
        dataclasses.replace(make_batch, reward=lambda *_: None)(whole, key)


def test_grpo_has_the_gradient_of_its_formula():
    grpo = konfig.ConfigFile(f"{CONFIGS}/grpo.py").module.Grpo(beta=0.5, temperature=0.7)
    rng = np.random.default_rng(0)
    own, other, head = (rng.normal(size=x).astype("f") for x in [(2, 3, 4), (2, 3, 4), (5, 4)])
    mask, advantage = np.array([[0, 1, 0], [1, 1, 1]], bool), np.float32([[1], [-2]])
    batch = {"targets": rng.integers(5, size=(2, 3)), "mask": mask, "advantage": advantage}

    def log_probs(hidden):
        return (jax.nn.log_softmax(hidden @ head.T / 0.7) * np.eye(5)[batch["targets"]]).sum(-1)

    def formula(hidden):
        ratio = jnp.exp(log_probs(other) - log_probs(hidden))
        return (
            (0.5 * (ratio - jnp.log(ratio) - 1) - advantage * log_probs(hidden)) * mask
        ).sum() / 4

    def ours(hidden):
        preds = {"hidden": hidden, "head": head, "reference": {"hidden": other, "head": head}}
        return grpo(preds=preds, batch=batch, mask=mask)

    toys.assert_close(*(jax.jit(jax.grad(loss))(own) for loss in (ours, formula)))
