"""Pipelines that yield batches, loaders that read data sets, and transforms of examples."""

from kauldron_lite._errors import explain_missing_names
from kauldron_lite.data import _transforms, augment, loaders, py
from kauldron_lite.data import tf as tf
from kauldron_lite.data._arrays import batch_size_of as batch_size_of
from kauldron_lite.data._arrays import without_text as without_text
from kauldron_lite.data._batch_transforms import KeyedChain as KeyedChain
from kauldron_lite.data._classes import Classes as Classes
from kauldron_lite.data._classes import check_classes as check_classes
from kauldron_lite.data._classes import classes_of as classes_of
from kauldron_lite.data._classes import is_read as is_read
from kauldron_lite.data._classes import keys_of as keys_of
from kauldron_lite.data._cursor import Cursor as Cursor
from kauldron_lite.data._dataset import IterableDataset
from kauldron_lite.data._dataset import known_length as known_length
from kauldron_lite.data._in_memory import InMemoryPipeline
from kauldron_lite.data._iterable import IterablePipeline
from kauldron_lite.data._kept import KeptData as KeptData
from kauldron_lite.data._on_policy import OnPolicyPipeline
from kauldron_lite.data._on_policy import drawn_spec as drawn_spec
from kauldron_lite.data._pipeline import Pipeline
from kauldron_lite.data._pipeline import chain_of as chain_of
from kauldron_lite.data._pipeline import keyed_chain_of as keyed_chain_of
from kauldron_lite.data._pipeline import require_batch_size as require_batch_size
from kauldron_lite.data._pipeline import set_chain as set_chain
from kauldron_lite.data._pipeline import untransformed as untransformed
from kauldron_lite.data._prefetcher import Prefetcher as Prefetcher
from kauldron_lite.data._skipping import batches_skipped as batches_skipped
from kauldron_lite.data._stream import Stream as Stream
from kauldron_lite.data._stream import require_a_batch as require_a_batch
from kauldron_lite.data._transforms import *  # noqa: F403

__all__ = [
    "InMemoryPipeline",
    "IterableDataset",
    "IterablePipeline",
    "OnPolicyPipeline",
    "Pipeline",
    "augment",
    "loaders",
    "py",
]
__all__ += _transforms.__all__

__getattr__ = explain_missing_names(__name__)
