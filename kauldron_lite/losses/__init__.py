"""Losses: masked, weighted means that merge exactly across batches."""

from kauldron_lite._errors import explain_missing_names
from kauldron_lite.losses._builtin import (
    L1,
    L2,
    AbsoluteValue,
    Huber,
    KLDivergence,
    NegativeCosineSimilarity,
    Perplexity,
    SigmoidBinaryCrossEntropy,
    SoftmaxCrossEntropy,
    SoftmaxCrossEntropyWithIntLabels,
    Value,
)
from kauldron_lite.losses._chunked import ChunkedSoftmaxCrossEntropy, token_log_probs
from kauldron_lite.losses._loss import Loss, compute_losses
from kauldron_lite.losses._loss import states_of as states_of
from kauldron_lite.losses._loss import total_loss as total_loss

__all__ = [
    "L1",
    "L2",
    "AbsoluteValue",
    "ChunkedSoftmaxCrossEntropy",
    "Huber",
    "KLDivergence",
    "Loss",
    "NegativeCosineSimilarity",
    "Perplexity",
    "SigmoidBinaryCrossEntropy",
    "SoftmaxCrossEntropy",
    "SoftmaxCrossEntropyWithIntLabels",
    "Value",
    "compute_losses",
    "token_log_probs",
]

__getattr__ = explain_missing_names(__name__)
