"""Writes transformers_gpt2.npz and tiny_gpt2/. Run it with a Python that has `transformers`."""

import pathlib

import numpy as np

HERE, NAME = pathlib.Path(__file__).parent, "distilbert/distilgpt2"
TEXT = "It was the best of times, it was the worst of times… naïve\n"

if __name__ == "__main__":
    import torch
    import transformers

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME).eval()
    logits = model(tokens).logits[0]
    values = {
        "text": TEXT,
        "tokens": tokens,
        "every_97th_logit": logits[:, ::97],
        "logsumexp": logits.logsumexp(-1),
    }

    sizes = {"vocab_size": 32, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)
    tiny = transformers.GPT2LMHeadModel(config).eval()
    for weight in tiny.parameters():
        weight.normal_(0, 0.4)
    tiny.save_pretrained(HERE / "tiny_gpt2", max_shard_size="20KB")
    (HERE / "tiny_gpt2" / "generation_config.json").unlink()
    values["tiny_tokens"] = torch.randint(32, (2, 8))
    values["tiny_logits"] = tiny(values["tiny_tokens"]).logits
    np.savez_compressed(HERE / "transformers_gpt2.npz", **values)
