"""A tiny tokenizer, chat templates in the styles of some model families, and chat files."""

import json

import jax
import numpy as np
import tokenizers
from safetensors import numpy as safetensors

from kauldron_lite import kd

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|head|>", "<|/head|>", "<|eot|>"]
SPECIAL += ["<|eom|>", "[INST]", "[/INST]", "<start_of_turn>", "<end_of_turn>"]

TEMPLATES = {
    "chatml": (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    # Dated, trimmed, and with another marker after a call.
    "llama3": (
        "{{ bos_token }}<|head|>system<|/head|>\n\nDate: {{ strftime_now('%d %b %Y') }}<|eot|>"
        "{% for m in messages %}<|head|>{{ m.role }}<|/head|>\n\n"
        "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}<|eom|>"
        "{% else %}{{ m.content | trim }}<|eot|>{% endif %}{% endfor %}"
    ),
    # The assistant has no header, and a space joins its first word. A system message is lost.
    "mistral": (
        "{{ bos_token }}{% for m in messages %}"
        "{% if m.role == 'user' %}[INST] {{ m.content }}[/INST]"
        "{% elif m.role == 'assistant' %}{{ ' ' + m.content | trim + eos_token }}{% endif %}"
        "{% endfor %}"
    ),
    "gemma": (
        "{{ bos_token }}{% for m in messages %}"
        "{% if (m.role == 'user') != (loop.index0 is even) %}"
        "{{ raise_exception('Roles must alternate.') }}{% endif %}"
        "<start_of_turn>{{ m.role | replace('assistant', 'model') }}\n"
        "{{ m.content | trim }}<end_of_turn>\n{% endfor %}"
    ),
    # Only the answers to the last question keep their reasoning. The last always gets a block.
    "qwen3": (
        "{% set last = namespace(user=0) %}{% for m in messages %}"
        "{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'assistant' %}{% set parts = m.content.split('</think>') %}"
        "{% set thought = m.reasoning_content or (parts[:-1] | join).replace('<think>', '') %}"
        "{% if loop.index0 > last.user and (loop.last or thought) %}"
        "<think>\n{{ thought.strip() }}\n</think>\n\n{% endif %}{{ parts[-1].lstrip('\\n') }}"
        "{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
}


def save_tokenizer(folder, template=TEMPLATES["chatml"], vocab_size=512, **settings):
    """Of bytes. A space or line break joins a space, and a space joins Y. Offsets omit spaces."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [("Ċ", "Ġ"), ("Ġ", "Ġ"), ("Ġ", "Y")]
    vocabulary = {token: i for i, token in enumerate(alphabet + ["".join(x) for x in merges])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = tokenizers.processors.ByteLevel(trim_offsets=True)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(["<think>", "</think>"])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    settings = defaults | {"bos_token": "<s>", "eos_token": "</s>"} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"vocab_size": vocab_size}))
    return folder


def save_model(folder, **settings):
    """A Llama of one layer with random weights, and that tokenizer."""
    save_tokenizer(folder, **settings)
    config = {"model_type": "llama", "vocab_size": 273, "hidden_size": 32, "intermediate_size": 32}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "tie_word_embeddings": False}
    config |= {"attention_dropout": 0.1, "max_position_embeddings": 256, "eos_token_id": 260}
    (folder / "config.json").write_text(json.dumps(config))
    model, rng = kd.nn.from_pretrained(folder), np.random.default_rng(0)
    specs = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 1), np.int32))
    params = jax.tree.map(lambda x: np.float32(rng.normal(0, 0.3, x.shape)), specs["params"])
    params = jax.tree.map_with_path(lambda path, x: x + (path[-1].key == "scale"), params)
    tensors = jax.tree.map(np.ascontiguousarray, model.export_params(params, "huggingface"))
    safetensors.save_file(tensors, folder / "model.safetensors")
    return folder


def turns(*texts):
    """Of the user and the assistant in turn. A dict adds to its message."""
    return [
        {"role": ["user", "assistant"][i % 2]} | (x if isinstance(x, dict) else {"content": x})
        for i, x in enumerate(texts)
    ]


def record(*texts):
    return {"messages": turns(*texts)}


def write(path, *records):
    """JSON Lines. Text is written as it is."""
    lines = (x if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for x in records)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path
