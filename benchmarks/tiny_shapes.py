"""Alternating widths for a model whose step takes less time than a dispatch."""

from benchmarks import shapes


def measure() -> dict[str, float]:
    return shapes.measure(hidden_size=8, batch_size=4, steps=3000)
