"""A pipeline whose batches come from the model that is being trained."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator
from typing import NoReturn

import jax
import numpy as np

from kauldron_lite import kontext
from kauldron_lite._errors import UserError, located, require_kind, require_optional_counts
from kauldron_lite._types import Batch
from kauldron_lite.data._arrays import as_batch, with_rows
from kauldron_lite.data._pipeline import Pipeline, require_batch_size
from kauldron_lite.state import TrainState


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class OnPolicyPipeline(Pipeline):
    """Batches made from the current weights, as reinforcement learning needs.

    Each is made after the callbacks of the step before. The pipeline can only be a trainer's
    `train_ds`: it cannot be iterated or evaluated on.

    Attributes:
        make_batch: `make_batch(state, key)` returns this host's shard of one batch. It runs on the
            host, so it may call jitted functions, a simulator or a reward model. Sizes may vary
            between batches, but not fields, types or ranks.
        element_spec: The shapes and types of a global batch, or one such batch. With None, the
            trainer finds them by one more call, with zeros for weights and model outputs and with
            no optimizer state.
        steps_per_epoch: Counts this many batches as an epoch, which turns epoch events on.
    """

    make_batch: Callable[[TrainState, jax.Array], Batch]
    element_spec: Batch = None
    steps_per_epoch: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_optional_counts(self, "steps_per_epoch")
        example = "a function of the state and a random key"
        require_kind("OnPolicyPipeline.make_batch", self.make_batch, Callable, example)
        if not all(hasattr(x, "dtype") for x in jax.tree.leaves(self.element_spec)):
            object.__setattr__(self, "element_spec", as_batch(self.element_spec))
        require_batch_size(self, self.element_spec)

    def __iter__(self) -> Iterator[Batch]:
        self._refuse_reading()

    def one_pass(self) -> NoReturn:
        self._refuse_reading()

    @functools.cached_property
    def endless(self) -> bool:
        return True

    def _refuse_reading(self) -> NoReturn:
        raise UserError(
            "An OnPolicyPipeline has batches only as the train_ds of a running trainer. To see "
            "one, call its make_batch(state, key)."
        )


def draw(ds: OnPolicyPipeline, state: TrainState, number: int) -> Batch:
    """Batch `number`, made from `state`."""
    key = jax.random.key(ds.seed)
    for part in zlib.crc32(b"data/on_policy"), jax.process_index(), number:
        key = jax.random.fold_in(key, np.uint32(part))
    with located("OnPolicyPipeline.make_batch"):
        return as_batch(ds.make_batch(state, key))


def drawn_spec(ds: OnPolicyPipeline, state: TrainState) -> Batch:
    """The shapes and types of the first global batch from `state`."""
    return with_rows(draw(ds, state, 0), lambda rows: rows * jax.process_count())


def require_structure(batch: Batch, spec: Batch, number: int) -> None:
    """Refuses a batch whose fields, types or ranks are not those of `spec`."""
    found, wanted = (
        {key: f"{x.ndim}-D {x.dtype}" for key, x in kontext.flatten_with_path(tree).items()}
        for tree in ({"batch": batch}, {"batch": spec})
    )
    for key in wanted | found:
        if found.get(key) != wanted.get(key):
            raise UserError(
                f"OnPolicyPipeline.make_batch changes `{key}` from {wanted.get(key, 'nothing')} to "
                f"{found.get(key, 'nothing')} in batch {number}. Only sizes may vary."
            )
