"""The models and data that every arm trains. Nothing here imports JAX, so PyTorch can share it."""

import dataclasses

import numpy as np

RATE = 1e-3


@dataclasses.dataclass(frozen=True)
class Workload:
    """`steps` is the length of one round on the CPU and on a GPU, or None where it does not run."""

    title: str
    batch_size: int
    steps: tuple[int | None, int | None]
    widths: tuple[int, ...] = ()  # The dense layers before the last.
    filters: tuple[int, ...] = ()
    gpt: dict[str, int] | None = None
    is_streamed: bool = False
    is_augmented: bool = False
    precision: str = "float32"
    rounds: int = 15

    def arrays(self):
        """Random data with something to learn, so that an arm can show that its loss falls."""
        rng = np.random.default_rng(0)
        if self.gpt:
            tokens = rng.zipf(1.5, (2048, self.gpt["max_length"] + 1)) % self.gpt["vocab_size"]
            return {"x": tokens[:, :-1].astype(np.int32), "y": tokens[:, 1:].astype(np.int32)}
        shape = (8, 8, 1) if self.widths == (32,) else (28, 28, 1)
        labels = rng.integers(10, size=60_000, dtype=np.int32)
        signal = 128 if self.filters else 32  # The CNN has few steps in which to learn.
        patterns = rng.integers(signal, size=(10, *shape), dtype=np.uint8)
        if self.is_augmented:  # A crop would destroy a pattern, and keeps a brightness.
            patterns[:] = 3 * np.arange(10).reshape(-1, 1, 1, 1)
        noise = rng.integers(256 - signal, size=(len(labels), *shape), dtype=np.uint8)
        return {"x": patterns[labels] + noise, "y": labels}


def shuffled_batches(arrays, size):
    rng = np.random.default_rng(0)
    while True:
        order = rng.permutation(len(arrays["y"]))
        for rows in order[: len(order) // size * size].reshape(-1, size):
            yield {"x": arrays["x"][rows], "y": arrays["y"][rows]}


def _gpt(vocab_size, max_length, hidden_size, num_layers, num_heads):
    return locals()


_CNN = Workload("CNN", 256, (16, 3000), widths=(256,), filters=(32, 64))
_GPT2 = _gpt(50304, 1024, 768, 12, 12)

WORKLOADS = {
    "tiny": Workload("Tiny MLP", 32, (15_000, 15_000), widths=(32,)),
    "mlp": Workload("MLP", 256, (700, 15_000), widths=(256, 256)),
    "tiny_styles": Workload("Tiny MLP, by style", 32, (4000, 4000), widths=(32,), rounds=9),
    "styles": Workload("MLP, by style", 256, (300, 15_000), widths=(256, 256)),
    "watched": Workload("MLP, watched", 256, (300, 15_000), widths=(256, 256), rounds=60),
    "guarded": Workload("MLP, guarded", 256, (1000, 15_000), widths=(256, 256), rounds=15),
    "streamed": Workload("MLP, streamed", 256, (700, 15_000), widths=(256, 256), is_streamed=True),
    "augmented": Workload(
        "MLP, cropped and flipped", 256, (150, 1000), widths=(256, 256), is_augmented=True, rounds=9
    ),
    "cnn": _CNN,
    "cnn_bfloat16": dataclasses.replace(
        _CNN, title="CNN, bfloat16", precision="bfloat16", rounds=9
    ),
    "gpt": Workload("Small GPT", 8, (40, None), gpt=_gpt(512, 64, 128, 2, 4), rounds=45),
    "gpt2": Workload("GPT-2 124M", 32, (None, 50), gpt=_GPT2, precision="bfloat16", rounds=7),
}


def flops_per_token(gpt):
    """6 × (block and output weights) + 12 × layers × width × sequence."""
    layers, width = gpt["num_layers"], gpt["hidden_size"]
    weights = 12 * layers * width**2 + gpt["vocab_size"] * width
    return 6 * weights + 12 * layers * width * gpt["max_length"]
