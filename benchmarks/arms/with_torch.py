"""PyTorch, eager or compiled, at its best: data on the device, channels last, SDPA, fused Adam."""

import time

import torch
from torch import nn
from torch.nn import functional

from benchmarks.arms import serve
from benchmarks.workloads import RATE

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        wide = nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *wide)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, vocab_size, max_length, hidden_size, num_layers, num_heads):
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(vocab_size, hidden_size))
        self.places = nn.Parameter(0.02 * torch.randn(max_length, hidden_size))
        blocks = (Block(hidden_size, num_heads) for _ in range(num_layers))
        self.body = nn.Sequential(*blocks, nn.LayerNorm(hidden_size))

    def forward(self, tokens, targets):
        x = self.body(functional.embedding(tokens, self.words) + self.places)
        logits = functional.linear(x, self.words)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Classifier(nn.Module):
    def __init__(self, filters, widths):
        super().__init__()
        layers = []
        for features in filters:
            layers += nn.LazyConv2d(features, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2)
        self.convolutions, layers = nn.Sequential(*layers), []
        for width in widths:
            layers += nn.LazyLinear(width), nn.ReLU()
        self.dense = nn.Sequential(*layers, nn.LazyLinear(10))

    def forward(self, images, labels):
        x = self.convolutions(images.permute(0, 3, 1, 2) / 255).permute(0, 2, 3, 1)
        return functional.cross_entropy(self.dense(x.flatten(1)), labels)


def build(workload, _steps, mode):
    x, y = (torch.from_numpy(array) for array in workload.arrays().values())
    x, y = (array.to("cpu" if workload.is_streamed else DEVICE) for array in (x, y.long()))
    model = Gpt(**workload.gpt) if workload.gpt else Classifier(workload.filters, workload.widths)
    model(x[:1].cpu(), y[:1].cpu())  # Lazy layers take their sizes.
    for layer in () if workload.gpt else model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):  # As in Flax, so that the loss falls as soon.
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
            nn.init.zeros_(layer.bias)
    model = model.to(DEVICE, memory_format=torch.channels_last)
    model = torch.compile(model) if mode == "compiled" else model
    decay = 1e-4 if workload.gpt else 0
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=decay, fused=True)

    def train(steps):
        start, losses = time.perf_counter(), []
        for _ in range(steps):
            rows = torch.randint(len(x), (workload.batch_size,), device=x.device)
            with torch.autocast(DEVICE, torch.bfloat16, enabled=workload.precision == "bfloat16"):
                loss = model(x[rows].to(DEVICE), y[rows].to(DEVICE))
            optimizer.zero_grad()
            loss.backward()
            if workload.gpt:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            losses.append(loss.detach())
        last = losses[-1].item()
        return time.perf_counter() - start, losses[0].item(), last

    return train


serve(build, lambda: torch.cuda.max_memory_allocated() if DEVICE == "cuda" else None)
