"""Image augmentation on the device, for a pipeline's `batch_transforms`.

Each is a function of a batch and a key. Every example gets its own draws, and keeps its type.
"""

from kauldron_lite._errors import explain_missing_names
from kauldron_lite.data.augment._colors import ColorJitter, Normalize
from kauldron_lite.data.augment._geometry import (
    RandomCrop,
    RandomErasing,
    RandomFlipLeftRight,
    RandomFlipUpDown,
    RandomResizedCrop,
)
from kauldron_lite.data.augment._mixing import CutMix, MixUp
from kauldron_lite.data.augment._rand_augment import RandAugment

__all__ = [
    "ColorJitter",
    "CutMix",
    "MixUp",
    "Normalize",
    "RandAugment",
    "RandomCrop",
    "RandomErasing",
    "RandomFlipLeftRight",
    "RandomFlipUpDown",
    "RandomResizedCrop",
]

__getattr__ = explain_missing_names(__name__)
