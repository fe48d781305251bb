"""Writes tiny_decoders/ and transformers_decoders.npz. Run it with a Python that has PyTorch,
`transformers` and PEFT."""

import json
import pathlib
import shutil

import numpy as np

HERE, SMOLLM2 = pathlib.Path(__file__).parent, "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = HERE / "tiny_decoders"
QUESTIONS = ["What is the capital of France?", "Name three colours, and say which one you like."]
ANSWERS = ["It is Paris.", "Red, green and blue. I like blue."]

SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 0.01,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
# As the Hub has them: in the older spellings, and without the keys that have a default.
CONFIGS = {
    "llama": SIZES | {"model_type": "llama", "tie_word_embeddings": True, "rope_theta": 50.0},
    "llama3": SIZES
    | {"model_type": "llama", "head_dim": 8, "rope_theta": 100.0, "rope_scaling": LLAMA3_ROPE}
    | {"attention_bias": True, "mlp_bias": True},
    "mistral": SIZES | {"model_type": "mistral", "sliding_window": 5, "head_dim": 6},
    "qwen2": SIZES | WINDOWS | {"model_type": "qwen2"},
    "qwen3": SIZES | WINDOWS | {"model_type": "qwen3", "head_dim": 8, "tie_word_embeddings": True},
    "gemma3": SIZES
    | {"model_type": "gemma3_text", "head_dim": 8, "query_pre_attn_scalar": 3}
    | {"sliding_window": 5, "sliding_window_pattern": 2, "rope_theta": 200.0}
    | {"rope_local_base_freq": 20.0, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "gpt2": {"model_type": "gpt2", "vocab_size": 32, "n_positions": 32, "n_embd": 16, "n_layer": 3}
    | {"n_head": 2, "n_inner": 24, "bos_token_id": 0, "eos_token_id": 0},
}
TARGETS = {"qwen2": ["q_proj", "v_proj", "down_proj"], "gpt2": ["c_attn", "c_fc"]}


def tiny_model(name):
    folder = TINY / name
    folder.mkdir(parents=True)
    text = json.dumps(CONFIGS[name], indent=2) + "\n"
    (folder / "config.json").write_text(text)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
        weight.data = weight.data.bfloat16()
    model.save_pretrained(folder, max_shard_size="8KB" if name == "llama3" else "1GB")
    (folder / "config.json").write_text(text)
    (folder / "generation_config.json").unlink()
    return load(folder)


def load(source):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(source, **options).eval()


def greedy(model, prompt, count):
    """With no cache, and no end."""
    for _ in range(count):
        token = model(prompt[None], use_cache=False).logits[0, -1].argmax()
        prompt = torch.cat([prompt, token[None]])
    return prompt


def lora_steps(name, model, tokens):
    """Saves new adapters, then gives the losses of five steps and the logits after them."""
    options = {"r": 2, "lora_alpha": 6, "fan_in_fan_out": name == "gpt2"}
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=TARGETS[name], **options)
    model = peft.get_peft_model(model, config).eval()
    model.peft_config["default"].base_model_name_or_path = name
    model.save_pretrained(TINY / f"{name}_lora", save_embedding_layers=False)
    (TINY / f"{name}_lora" / "README.md").unlink()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, weight_decay=0.1)
    losses = []
    for _ in range(5):
        with torch.enable_grad():
            loss = model(tokens, labels=tokens).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    model.save_pretrained(TINY / f"{name}_lora_trained", save_embedding_layers=False)
    (TINY / f"{name}_lora_trained" / "README.md").unlink()
    return {f"{name}_lora_losses": losses, f"{name}_lora_logits": model(tokens).logits}


def chat_loss(tokenizer, model):
    """The mean over each answer's tokens and the marker that ends it, one chat at a time."""
    records, total, count = [], 0.0, 0
    for question, answer in zip(QUESTIONS, ANSWERS, strict=True):
        chat = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        tokens = torch.tensor([tokenizer.apply_chat_template(chat)["input_ids"]])
        labels = tokens.clone()
        labels[0, : len(prompt)] = labels[0, -1] = -100  # The last is a line break.
        size = int((labels >= 0).sum())
        total, count = total + size * model(tokens, labels=labels).loss.item(), count + size
        records.append({"messages": chat})
    return {"smollm2_chats": json.dumps(records), "smollm2_chat_loss": total / count}


def smollm2():
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(SMOLLM2), load(SMOLLM2)
    values = chat_loss(tokenizer, model)
    for index, question in enumerate(QUESTIONS):
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**inputs, max_new_tokens=16, do_sample=False)[0]
        values[f"smollm2_prompt_{index}"] = inputs["input_ids"][0]
        values[f"smollm2_greedy_{index}"] = tokens
    logits = model(tokens[None]).logits[0]
    return values | {
        "smollm2_every_197th_logit": logits[:, ::197],
        "smollm2_logsumexp": logits.logsumexp(-1),
    }


if __name__ == "__main__":
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    shutil.rmtree(TINY, ignore_errors=True)
    values = {"tokens": (tokens := torch.randint(32, (2, 20)))}
    for name in CONFIGS:
        model = tiny_model(name)
        values[f"{name}_logits"] = model(tokens).logits
        values[f"{name}_greedy_0"] = greedy(model, tokens[0, :3], 10)
        values[f"{name}_greedy_1"] = greedy(model, tokens[1, :8], 10)
        if name in TARGETS:
            values |= lora_steps(name, model, tokens)
    np.savez_compressed(HERE / "transformers_decoders.npz", **values | smollm2())
