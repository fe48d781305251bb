"""Starting a new run as a copy of another at one of its checkpoints."""

import dataclasses
import functools
import logging
from typing import NamedTuple

from etils import epath

from kauldron_lite._errors import require_count, require_kind
from kauldron_lite._types import Json
from kauldron_lite.checkpoints import _hosts, _leaves, _reading
from kauldron_lite.checkpoints._store import Store
from kauldron_lite.state import InitTransform, TrainState, with_progress


class Forked(NamedTuple):
    """What a forked state carries for the loop: the other run, and its checkpoint's `progress`."""

    workdir: epath.Path
    progress: Json


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fork(InitTransform):
    """An `init_transform` that continues another run from one of its checkpoints.

    It takes the state, the step, the position in the data and the callbacks' states. With the same
    config, the new run matches the other bit for bit. The other run is only read.

    Attributes:
        workdir: The other run's folder.
        step: The checkpoint to start from; -1 is the latest.

    Examples:
        >>> init_transform = Fork(workdir="runs/base", step=20_000)
    """

    workdir: epath.PathLike
    step: int = -1

    def __post_init__(self) -> None:
        require_kind("Fork.workdir", self.workdir, epath.PathLikeCls, "the folder of a run")
        require_count("Fork.step", self.step, least=-1)

    def transform(self, state: TrainState) -> TrainState:
        vars(self).pop("_checkpoint", None)  # The other run may have saved since.
        return self._load(state, optimizer=False)

    def transform_after_optimizer(self, state: TrainState) -> TrainState:
        if state.opt_state is not None:
            state = self._load(state, optimizer=True)
        logging.getLogger(__name__).info("Forked from %s.", self._checkpoint.path)
        workdir = Store(self.workdir).root.parent
        return with_progress(state, Forked(workdir, self._checkpoint.manifest.progress))

    @functools.cached_property
    def _checkpoint(self) -> _reading.Checkpoint:
        store = Store(self.workdir)
        step = _hosts.on_primary(lambda: _reading.find_step(store, self.step))
        checkpoint = _hosts.on_all(lambda: _reading.Checkpoint(store, step))
        _hosts.on_all(checkpoint.verify)
        return checkpoint

    def _load(self, state: TrainState, *, optimizer: bool) -> TrainState:
        checkpoint = self._checkpoint
        saved, targets = (
            {name: x for name, x in leaves.items() if name.startswith("opt_state") == optimizer}
            for leaves in (checkpoint.leaves, _leaves.by_name(state))
        )
        advice = "To take only some of it, use kd.ckpts.PartialKauldronLoader."
        _leaves.require_fit(saved, targets, f"Cannot fork from {checkpoint.path}. {advice}")
        loaded = _reading.load(checkpoint, targets, {x: x for x in targets}) if targets else {}
        return _leaves.with_leaves(state, loaded)
