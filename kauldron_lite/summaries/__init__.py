"""Summaries: metrics whose results are images, histograms or texts."""

from kauldron_lite._errors import explain_missing_names
from kauldron_lite.summaries._confusion import ConfusionMatrix
from kauldron_lite.summaries._histogram import Histogram, HistogramSummary
from kauldron_lite.summaries._images import ShowDifferenceImages, ShowImages
from kauldron_lite.summaries._mistakes import ShowMistakes
from kauldron_lite.summaries._texts import ShowTexts

__all__ = [
    "ConfusionMatrix",
    "Histogram",
    "HistogramSummary",
    "ShowDifferenceImages",
    "ShowImages",
    "ShowMistakes",
    "ShowTexts",
]

__getattr__ = explain_missing_names(__name__)
