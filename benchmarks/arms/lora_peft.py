"""LoRA with PEFT and `transformers`, in a plain eager loop with SDPA."""

import sys
import time

import peft
import torch
import transformers

from benchmarks import lora

work, device = lora.WORK[sys.argv[1]], {"cpu": "cpu", "gpu": "cuda"}[sys.argv[1]]
sys.stdout = sys.stderr
dtype = getattr(torch, work.precision)
base = transformers.AutoModelForCausalLM.from_pretrained(lora.MODEL, dtype=dtype).to(device)
config = peft.LoraConfig(r=lora.RANK, lora_alpha=lora.ALPHA, target_modules=list(lora.LAYERS))
model = peft.get_peft_model(base, config).train()
optimizer = torch.optim.AdamW(
    [x for x in model.parameters() if x.requires_grad], lora.LEARNING_RATE
)
tokens, steps = torch.from_numpy(work.tokens()).to(device), 1

while True:
    start = time.perf_counter()
    for _ in range(steps):
        with torch.autocast(device, dtype, enabled=device == "cuda"):
            logits = model(tokens[:, :-1], use_cache=False).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        del logits
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else None
    if not lora.report(loss.item(), time.perf_counter() - start, peak):
        break
    steps = work.steps
