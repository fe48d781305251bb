"""Init transforms that start a new run from another run's weights."""

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from etils import epath

from kauldron_lite import kontext
from kauldron_lite._errors import UserError, require_count, suggest
from kauldron_lite._inherit import Inheriting
from kauldron_lite.checkpoints import _hosts, _leaves, _reading
from kauldron_lite.checkpoints._errors import CheckpointError
from kauldron_lite.checkpoints._store import Store
from kauldron_lite.state import InitTransform, TrainState

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class _Chain(InitTransform, Inheriting):
    """Holds the transforms in a field, where a trainer finds those that inherit from it.

    Attributes:
        transforms: The transforms by name, in order.
    """

    transforms: Mapping[str, InitTransform]

    def transform(self, state: TrainState) -> TrainState:
        for transform in self.transforms.values():
            state = transform.transform(state)
        return state

    def transform_after_optimizer(self, state: TrainState) -> TrainState:
        for transform in self.transforms.values():
            state = transform.transform_after_optimizer(state)
        return state


class MultiTransform(_Chain):
    """Applies several init transforms, one after the other.

    Args:
        **transforms: The transforms in order, under names of your choice.
    """

    def __init__(self, **transforms: InitTransform) -> None:
        for name, transform in transforms.items():
            if not isinstance(transform, InitTransform):
                raise UserError(f"MultiTransform's {name} is not an InitTransform: {transform!r}.")
        super().__init__(transforms=transforms)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PartialKauldronLoader(InitTransform):
    """An `init_transform` that loads weights from a kauldron_lite or Kauldron checkpoint.

    Attributes:
        workdir: The other run's folder.
        new_to_old: For paths in the new state, their paths in the checkpoint. They start with
            `params`, `collections`, `opt_state` or `step`. A part of `params` brings that part of
            each collection with it, such as its batch statistics.
        step: The checkpoint to read; -1 is the latest. A loaded `step` is the one inside the saved
            state.
        ignore_model_keys: Patterns of arrays that the checkpoint may lack, which keep their initial
            values. They start below the paths of `new_to_old`, and take `*` and `**`: `head`,
            `head.*`, `**.bias`.
        ignore_restored_keys: Patterns of the checkpoint's arrays to leave out.
        lightweight_initialize: Accepted for Kauldron's configs. It has no effect.

    Examples:
        >>> init_transform = PartialKauldronLoader(
        ...     workdir="runs/pretrain", new_to_old={"params.body": "params.encoder"}
        ... )
    """

    workdir: epath.PathLike
    new_to_old: Mapping[str, str] = dataclasses.field(
        default_factory=lambda: {"params": "params", "collections": "collections"}
    )
    step: int = -1
    ignore_model_keys: Sequence[str] = ()
    ignore_restored_keys: Sequence[str] = ()
    lightweight_initialize: bool = dataclasses.field(default=False, repr=False)

    def __post_init__(self) -> None:
        require_count("PartialKauldronLoader.step", self.step, least=-1)
        if not (self.new_to_old and isinstance(self.new_to_old, Mapping)):
            raise UserError(f"new_to_old must be a dict of paths, not {self.new_to_old!r}.")
        require_pattern_lists(self)

    def transform(self, state: TrainState) -> TrainState:
        # Both halves must read one checkpoint, although the other run may still be saving.
        vars(self).pop("_checkpoint", None)
        return self._load(state, optimizer=False)

    def transform_after_optimizer(self, state: TrainState) -> TrainState:
        return state if state.opt_state is None else self._load(state, optimizer=True)

    def close(self) -> None:
        """Does nothing: no file stays open."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @functools.cached_property
    def _checkpoint(self) -> _reading.Checkpoint | _reading.KauldronCheckpoint:
        store = Store(self.workdir)
        step = _hosts.on_primary(lambda: _reading.find_step(store, self.step))
        kind = _reading.KauldronCheckpoint if store.is_kauldrons(step) else _reading.Checkpoint
        checkpoint = _hosts.on_all(lambda: kind(store, step))
        _hosts.on_all(checkpoint.verify)
        saved = [
            _below(old, checkpoint.leaves, checkpoint.path) for old in self.new_to_old.values()
        ]
        for old in self.new_to_old.values():
            saved.append({k[1:]: x for k, x in _variables_beside(old, checkpoint.leaves).items()})
        for pattern in self.ignore_restored_keys:
            if not any(matching(paths, [pattern]) for paths in saved):
                _log.warning("ignore_restored_keys has %r, which matches nothing.", pattern)
        return checkpoint

    def _load(self, state: TrainState, *, optimizer: bool) -> TrainState:
        pairs = [x for x in self.new_to_old.items() if x[0].startswith("opt_state") == optimizer]
        if not pairs:
            return state
        checkpoint, leaves, sources = self._checkpoint, _leaves.by_name(state), {}
        for new, old in pairs:
            sources.update(self._match(leaves, new, old))
        for new, old in pairs:
            sources = self._statistics(leaves, new, old) | sources
        loaded = _reading.load(checkpoint, {name: leaves[name] for name in sources}, sources)
        _log.info("Loaded %d arrays from %s.", len(loaded), checkpoint.path)
        return _leaves.with_leaves(state, loaded)

    def _match(self, leaves: Mapping[str, Any], new: str, old: str) -> dict[str, str]:
        """For each leaf to load below the path `new`, the saved leaf below `old`."""
        checkpoint = self._checkpoint
        ours = _below(new, leaves, "the new state")
        theirs = _below(old, checkpoint.leaves, checkpoint.path)
        for rest in matching(theirs, self.ignore_restored_keys):
            del theirs[rest]
        for rest in matching(ours, self.ignore_model_keys) - theirs.keys():
            del ours[rest]
        sources = {ours[rest]: name for rest, name in theirs.items() if rest in ours}
        _leaves.require_fit(
            {ours.get(rest, name): checkpoint.leaves[name] for rest, name in theirs.items()},
            {name: leaves[name] for name in ours.values()},
            f"Cannot load {new} from {old} of {checkpoint.path}. To skip some arrays, use "
            "ignore_model_keys and ignore_restored_keys.",
        )
        return sources

    def _statistics(self, leaves: Mapping[str, Any], new: str, old: str) -> dict[str, str]:
        """The other variables of a part of the model that `new_to_old` names only in `params`."""
        ours, theirs = (
            _variables_beside(new, leaves),
            _variables_beside(old, self._checkpoint.leaves),
        )
        sources, fresh = {}, []
        ignored = [*self.ignore_model_keys, *self.ignore_restored_keys]
        for key, name in ours.items():
            if any(_parts(name)[: len(path)] == path for path in map(_parts, self.new_to_old)):
                continue
            saved = self._checkpoint.leaves[theirs[key]] if key in theirs else None
            fits = saved and saved[:2] == _leaves.spec_of(name, leaves[name])[:2]
            is_wanted = (new, old) != ("params", "params")  # Which leaves `collections` out.
            if fits and is_wanted and not matching([key[1:]], self.ignore_restored_keys):
                sources[name] = theirs[key]
            elif not matching([key[1:]], ignored):
                fresh.append(name)
        if fresh:
            _log.warning(
                "%s is loaded without %s, which stay as initialised. Name their paths below "
                "`collections` in new_to_old, or list them in ignore_model_keys.",
                *(new, f"`{fresh[0]}`" + f" and {len(fresh) - 1} more" * (len(fresh) > 1)),
            )
        return sources


def saved_names(workdir: epath.PathLike) -> list[str]:
    """The names of the leaves in the latest checkpoint, if there is one that can be read."""
    with contextlib.suppress(CheckpointError):
        store = Store(workdir)
        return list(_reading.Checkpoint(store, _reading.find_step(store, -1)).leaves)
    return []


def require_pattern_lists(loader: Any) -> None:
    """Refuses one pattern in place of a list."""
    for name in ("ignore_model_keys", "ignore_restored_keys"):
        if isinstance(patterns := getattr(loader, name), str):
            raise UserError(f"{name} is a list of patterns: write [{patterns!r}].")


def _parts(path: str) -> tuple[Any, ...]:
    """The parts of a path as text, so that `opt_state.0` and `opt_state[0]` are the same."""
    parts = kontext.Path.from_str(path).parts
    return tuple(str(part) if isinstance(part, int) else part for part in parts)


def _below(path: str, names: Iterable[str], where: object) -> dict[tuple[Any, ...], str]:
    """The leaves below `path`, by the rest of their path."""
    start, parts = _parts(path), {name: _parts(name) for name in names}
    found = {p[len(start) :]: name for name, p in parts.items() if p[: len(start)] == start}
    if not found and path != "collections":  # Most models have none.
        known = {".".join(p[: len(start)]) for p in parts.values()}
        raise UserError(f"new_to_old names {path!r}, which {where} lacks. {suggest(path, known)}")
    return found


def _variables_beside(path: str, names: Iterable[str]) -> dict[tuple[Any, ...], str]:
    """For a module below `params`, its leaves in `collections`, by collection and inner path."""
    root, *module = _parts(path)
    found = {}
    for name in names:
        top, *rest = _parts(name)
        if (
            (root, top) == ("params", "collections")
            and rest
            and rest[1 : 1 + len(module)] == module
        ):
            found[rest[0], *rest[1 + len(module) :]] = name
    return found


def matching(paths: Iterable[tuple[Any, ...]], patterns: Iterable[str]) -> set[tuple[Any, ...]]:
    """The paths that a pattern matches, or that lie below a match."""
    found = set()
    for path, pattern in itertools.product(paths, patterns):
        branch: dict[Any, Any] = {}
        for part in reversed(path):
            branch = {part: branch}
        with contextlib.suppress(kontext.MissingPathError):
            kontext.find_paths(branch, _parts(pattern))
            found.add(path)
    return found
