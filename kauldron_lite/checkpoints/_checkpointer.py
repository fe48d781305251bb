"""When to save, what to keep, and where to resume."""

import contextlib
import dataclasses
import datetime
import functools
import logging
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from etils import epath

from kauldron_lite._errors import (
    UserError,
    require_choice,
    require_count,
    require_kind,
    require_optional_counts,
    require_within,
    suggest,
)
from kauldron_lite._inherit import inherit
from kauldron_lite._triggers import AnyOf, EveryNSteps, Once, Trigger
from kauldron_lite.checkpoints import _frozen, _hosts, _leaves, _reading, _writing
from kauldron_lite.checkpoints._base import BaseCheckpointer
from kauldron_lite.checkpoints._errors import (
    CheckpointError,
    DamagedCheckpointError,
    FrozenWeightsError,
    MissingCheckpointError,
)
from kauldron_lite.checkpoints._manifest import Manifest, to_json
from kauldron_lite.checkpoints._rotation import Policy, Rotation
from kauldron_lite.checkpoints._store import Store

_log = logging.getLogger(__name__)
_State = TypeVar("_State")


@dataclasses.dataclass
class _Saves:
    """What changes in a checkpointer."""

    pending: _writing.Save | None = None
    durable: list[int] = dataclasses.field(default_factory=list)
    warned_of_metric: bool = False
    initial: _frozen.Fingerprints = dataclasses.field(default_factory=dict)  # Unchanged so far
    way_back_to: int | None = None
    keeps_everything: bool = False
    rotation: Rotation = dataclasses.field(default_factory=Rotation)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Checkpointer(BaseCheckpointer):
    """Saves checkpoints in the background, with checksums, into `<workdir>/checkpoints`.

    A trainer also saves its last step. `kd.ckpts.BaseCheckpointer` describes the methods.

    Attributes:
        workdir: The run's folder, local or `gs://`. With None, nothing is saved.
        save_interval_steps: Saves at its multiples, but not at step 0. None turns this off.
        save_interval_secs: Also saves once this long has passed without a save.
        save_on_steps: Also saves at these steps.
        max_to_keep: How many of the latest to keep, or with `best_metric_path`, of the best. None
            keeps all. The latest is always kept.
        keep_period: Also keeps the steps that are its multiples.
        keep_time_interval: Also keeps the first checkpoint, and each that comes this long after the
            last one so kept.
        best_metric_path: The metric that ranks checkpoints, as `<train or evaluator>/<tag>`, such
            as `eval/losses/total`. Kauldron's `eval.accuracy` means `eval/metrics/accuracy`.
        best_mode: Whether its "max" or its "min" is best.
        never_save_step_zero: Accepted for Kauldron's configs. It has no effect.
        lightweight_initialize: Accepted for Kauldron's configs. It has no effect.
        fast: Accepted for Kauldron's configs. It has no effect.
        create: Accepted for Kauldron's configs. It has no effect.

    Examples:
        >>> checkpointer = Checkpointer(workdir="runs/example", save_interval_steps=500)
        >>> checkpointer.should_save(1000), checkpointer.should_save(1200)
        (True, False)
    """

    workdir: epath.PathLike | None = inherit("workdir")
    save_interval_steps: int | None = 1000
    save_interval_secs: float | None = None
    save_on_steps: Sequence[int] | None = None
    max_to_keep: int | None = 3
    keep_period: int | None = None
    keep_time_interval: datetime.timedelta | None = None
    best_metric_path: str | None = None
    best_mode: str = "max"
    never_save_step_zero: bool = dataclasses.field(default=True, repr=False)
    lightweight_initialize: bool = dataclasses.field(default=False, repr=False)
    fast: bool = dataclasses.field(default=True, repr=False)
    create: bool = dataclasses.field(default=True, repr=False)

    def __post_init__(self) -> None:
        require_optional_counts(self, "save_interval_steps", "max_to_keep", "keep_period")
        for name, kind, example in (
            ("save_interval_secs", int | float, "a number of seconds"),
            ("save_on_steps", Collection, "a list of steps"),
            ("keep_time_interval", datetime.timedelta, "a datetime.timedelta"),
            ("best_metric_path", str, "a name such as 'eval/losses/total'"),
        ):
            require_kind(f"Checkpointer.{name}", getattr(self, name), kind | None, example)
        require_within("Checkpointer.save_interval_secs", self.save_interval_secs, 0)
        kept_every = self.keep_time_interval or datetime.timedelta()
        require_within("Checkpointer.keep_time_interval", kept_every.total_seconds(), 0)
        for step in self.save_on_steps or ():
            require_count("Each of Checkpointer.save_on_steps", step, least=0)
        require_choice("Checkpointer.best_mode", self.best_mode, ("max", "min"))

    @property
    def when(self) -> Trigger:
        if self.workdir is None:
            return AnyOf()
        triggers: list[Trigger] = [Once(step) for step in self.save_on_steps or () if step]
        if self.save_interval_steps is not None:
            triggers.append(EveryNSteps(self.save_interval_steps, skip_first=True))
        return AnyOf(triggers)

    def _is_overdue(self, seconds: float) -> bool:
        limit = self.save_interval_secs
        return self.workdir is not None and limit is not None and seconds >= limit

    @property
    def all_steps(self) -> list[int]:
        return [] if self.workdir is None else self._store.steps()

    @property
    def best_step(self) -> int | None:
        if self.workdir is None or self.best_metric_path is None:
            return None
        best = max(self._manifests(), key=self._rank, default=None)
        return best.step if best and self._best_metric_name(best.metrics) else None

    def path(self, step: int) -> epath.Path | None:
        return None if self.workdir is None else self._store.path(step)

    def _check_metric_names(self, names: Iterable[str]) -> None:
        names = list(names)
        if self.best_metric_path is not None and not self._best_metric_name(names):
            raise UserError(
                f"Checkpointer.best_metric_path is {self.best_metric_path!r}, but there is no such "
                f"metric. {suggest(self.best_metric_path, names)}"
            )

    def save(
        self,
        state: Any,
        *,
        step: int,
        force: bool = False,
        metrics: Mapping[str, float] | None = None,
        progress: Any = None,
    ) -> bool:
        if self.workdir is None:
            return False
        require_count("The step to save", step, least=0)
        store, step, leaves = self._store, int(step), _leaves.by_name(state)
        metrics, progress = _hosts.on_all(
            lambda: (self._usable(metrics or {}, step), to_json(progress, "progress"))
        )
        self.wait_until_finished()
        saves = self._saves
        saves.initial = _frozen.unchanged(saves.initial, leaves) if saves.initial else {}
        saves.pending = _writing.start(
            store,
            step,
            leaves,
            force=force,
            then=functools.partial(self._delete_old, step, dataclasses.replace(saves)),
            metrics=metrics,
            progress=progress,
            frozen=_frozen.share(store, saves.initial, leaves),
        )
        saves.pending.copied.wait()
        return True

    def poll(self) -> list[int]:
        saves = self._saves
        if saves.pending and all(_hosts.gather(saves.pending.finished.is_set())):
            self.wait_until_finished()
        steps, saves.durable = saves.durable, []
        return steps

    def wait_until_finished(self) -> None:
        if save := self._saves.pending:
            save.finished.wait()
            self._saves.pending = None
            self._saves.durable.append(save.result())

    def restore(
        self, state: _State, *, step: int = -1, noop_if_missing: bool = False, donate: bool = True
    ) -> _State:
        self.wait_until_finished()
        if noop_if_missing and (self.workdir is None or _hosts.on_primary(self._store.is_new)):
            return state
        found = _hosts.on_primary(lambda: _reading.find_step(self._store, step))
        return _reading.restore(self._store, state, found, donate=donate)[0]

    def read_progress(self, step: int = -1) -> Any:
        found = _reading.find_step(self._store, step)
        return _reading.Checkpoint(self._store, found).manifest.progress

    def resume(self, state_spec: _State) -> tuple[_State, Any] | None:
        if self.workdir is None:
            return None
        store = self._store
        self.wait_until_finished()
        self._saves.durable.clear()
        _writing.wait_for_saves_into(store)
        _hosts.on_primary(store.remove_leftovers)
        if _hosts.on_primary(store.is_new):
            return None
        for step in reversed(_hosts.on_primary(store.folders)):
            try:
                return _reading.restore(store, state_spec, step, donate=False)
            except FrozenWeightsError:  # The step before would fare no better.
                raise
            except DamagedCheckpointError as error:
                name = _hosts.on_primary(functools.partial(store.set_aside, step))
                _log.warning("%s It has been set aside as %s.", error, name)
        raise DamagedCheckpointError(
            f"No checkpoint in {store.root} is valid. Put a good copy back, or, to start again "
            "from step 0, move that folder away or use another workdir."
        )

    def _note_start(self, state: Any, is_new: bool) -> None:
        if self.workdir is not None:
            self._saves.initial = _frozen.at_start(self._store, _leaves.by_name(state), is_new)

    def _rebuild_frozen(self, state: Any) -> None:
        wanted = _hosts.on_primary(lambda: [manifest.frozen for manifest in self._manifests()])
        _frozen.rebuild(self._store, wanted, _leaves.by_name(state))

    def _keep(self, *, way_back_to: int | None, everything: bool) -> None:
        self._saves.way_back_to, self._saves.keeps_everything = way_back_to, everything

    def _metrics_at(self, step: int) -> dict[str, float]:
        self.wait_until_finished()
        with contextlib.suppress(CheckpointError):
            return _reading.Checkpoint(self._store, step).manifest.metrics
        return {}

    @functools.cached_property
    def _saves(self) -> _Saves:
        return _Saves()

    @property
    def _store(self) -> Store:
        self._require_filled("workdir")
        if self.workdir is None:
            raise MissingCheckpointError("There are no checkpoints, since there is no workdir.")
        return Store(self.workdir)

    def _usable(self, metrics: Mapping[str, float], step: int) -> dict[str, float]:
        """The finite metrics. The first time that the ranking one is absent, it warns."""
        if metrics and not self._saves.warned_of_metric:
            try:
                self._check_metric_names(metrics)
            except UserError as error:
                self._saves.warned_of_metric = True
                _log.warning("Step %d cannot be the best checkpoint. %s", step, error)
        return {name: float(value) for name, value in metrics.items() if math.isfinite(value)}

    def _best_metric_name(self, names: Collection[str]) -> str | None:
        # Kauldron's `eval.accuracy` is our `eval/metrics/accuracy`.
        source, _, rest = str(self.best_metric_path).partition(".")
        tag = rest.replace(".", "/")
        spellings = (self.best_metric_path, f"{source}/metrics/{tag}", f"{source}/{tag}")
        return next((name for name in spellings if name in names), None)

    def _rank(self, manifest: Manifest) -> tuple[float, int]:
        """Larger is better. Of equal metrics the earlier wins; with none, the later."""
        if self.best_metric_path and (name := self._best_metric_name(manifest.metrics)):
            return manifest.metrics[name] * (1 if self.best_mode == "max" else -1), -manifest.step
        return -math.inf, manifest.step

    def _manifests(self) -> list[Manifest]:
        return list(_reading.readable_manifests(self._store, self.all_steps))

    def _delete_old(self, just_saved: int, saves: _Saves) -> None:
        saves.rotation.forget(just_saved)
        if self.max_to_keep is None or saves.keeps_everything:
            return
        interval = self.keep_time_interval
        seconds = None if interval is None else interval.total_seconds()
        policy = Policy(self.max_to_keep, self._rank, self.keep_period, seconds, saves.way_back_to)
        for step in saves.rotation.expendable(self._store, policy, just_saved):
            try:
                self._store.delete(step)
            except OSError as error:
                _log.warning("Could not delete %s: %s", self.path(step), error)
