"""The guard against loss spikes: when to refuse an update, accept a new level, rewind or give up.

The device only compares each update with two limits, and halts before one that reaches them. The
limits are worked out at fixed steps, the reviews, and take effect one review later, so that the
next chunk can be queued before the last is read. Everything else is decided at a halt.
"""

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from kauldron_lite._errors import UserError, require_count, require_positive
from kauldron_lite._triggers import HaltBounds
from kauldron_lite.callbacks._callback import Callback
from kauldron_lite.callbacks._levels import drift_limit, is_nearer, median, spike_limit
from kauldron_lite.callbacks._recovery import Guard, Past, Rewind
from kauldron_lite.data import Cursor
from kauldron_lite.step import NonFiniteError

_log = logging.getLogger(__name__)
_NAMES = ("loss", "gradient norm")
_MARGINS = (1.0, 5.0)  # For each of those, see `spike_limit`.
_NO_LIMITS = (math.inf, math.inf)
_WINDOW = 100
_EARLY_STEPS, _EARLY_PERIOD, _PERIOD = 400, 25, 100  # Early on, levels move fast.
_MILD = 10  # A spike below so many times its limit may be a kind of data.
_MARKS = 4
_MOST_WARNINGS = 3
_PROBES = 9
_OPENING_STEPS, _OPENINGS = 25, 12
_SAME_TROUBLE_STEPS = 1000
_FORGETTING = 0.05  # How far the best level moves towards a higher one at each review.


@dataclasses.dataclass(kw_only=True, eq=False)
class SpikeGuard(Callback):
    """Skips updates that are loss spikes or not finite, and rewinds a run that has diverged.

    A healthy run is bit for bit the same with it. With no checkpoints, it only skips updates.

    Attributes:
        tolerance: Scales the gap between the usual values and a spike. Higher skips less.
        patience: After this many skips in twice as many steps, or a loss that stays high for this
            many steps, it rewinds if the weights have become worse. If the data has changed, it
            accepts the new level, so a longer run of bad but finite batches is trained on.
        max_rewinds: How many rewinds may come within 1,000 steps. One more is an error.

    Examples:
        >>> callbacks = {"guard": SpikeGuard()}
    """

    tolerance: float = 1.0
    patience: int = 50
    max_rewinds: int = 3

    def __post_init__(self) -> None:
        require_positive("SpikeGuard.tolerance", self.tolerance)
        require_count("SpikeGuard.patience", self.patience)
        require_count("SpikeGuard.max_rewinds", self.max_rewinds, least=0)
        self._policy = _Policy(self)

    def state_dict(self) -> dict[str, Any]:
        return self._policy.memory.to_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._policy.memory = _Memory.from_dict(state)


def guard_of(callbacks: Mapping[str, Callback]) -> Guard:
    """What the loop asks about each update."""
    guards = {name: x for name, x in callbacks.items() if isinstance(x, SpikeGuard)}
    if len(guards) > 1:
        raise UserError(f"A run takes one SpikeGuard, but callbacks has {' and '.join(guards)}.")
    return next((guard._policy for guard in guards.values()), Guard())


class _Mark(NamedTuple):
    """A review, and the median loss and gradient norm of the period that followed it."""

    step: int
    cursor: Cursor
    levels: tuple[float, ...] = ()


class _Spike(NamedTuple):
    step: int
    loss: float
    grad_norm: float
    is_mild: bool


@dataclasses.dataclass
class _Memory:
    """The checkpointed state. Pairs are of the loss and the gradient norm.

    Attributes:
        began: The step at which the guard began to watch.
        window: The pairs of the latest updates that were made. `fresh` came since the last review.
        first: The levels of the first period.
        best: The lowest median loss of late.
        high_since: The review since which the median loss has been too far above that.
        review: The last review. `marks` are those of the latest calm periods.
        opening: The first pairs since the last review, refused ones too.
        openings: For each of the latest reviews, its step and the medians of those.
    """

    step: int = 0
    began: int = 0
    window: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 2)))
    fresh: int = 0
    first: tuple[float, ...] = ()
    limits: tuple[float, ...] = _NO_LIMITS
    next_limits: tuple[float, ...] = _NO_LIMITS
    best: float = math.inf
    high_since: int | None = None
    verdict_at: int | None = None
    review: _Mark | None = None
    marks: list[_Mark] = dataclasses.field(default_factory=list)
    spikes: list[_Spike] = dataclasses.field(default_factory=list)
    opening: list[list[float]] = dataclasses.field(default_factory=list)
    openings: list[list[float]] = dataclasses.field(default_factory=list)

    def all_openings(self) -> list[list[float]]:
        """`openings`, and that of the last review so far."""
        if not (self.review and self.opening):
            return self.openings
        return [*self.openings, [self.review.step, *map(median, np.transpose(self.opening))]]

    def to_dict(self) -> dict[str, Any]:
        def plain(mark: _Mark) -> list[Any]:
            return [mark.step, mark.cursor._asdict(), mark.levels]

        return vars(self) | {
            "window": self.window.tolist(),
            "review": self.review and plain(self.review),
            "marks": [plain(mark) for mark in self.marks],
            "spikes": [list(spike) for spike in self.spikes],
        }

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "_Memory":
        def mark(plain: list[Any]) -> _Mark:
            return _Mark(plain[0], Cursor(**plain[1]), plain[2])

        rebuilt: dict[str, Any] = {
            "window": np.reshape(saved["window"], (-1, 2)),
            "review": saved["review"] and mark(saved["review"]),
            "marks": [mark(plain) for plain in saved["marks"]],
            "spikes": [_Spike(*plain) for plain in saved["spikes"]],
        }
        return cls(**saved | rebuilt)


class _Policy(Guard):
    is_active = True

    def __init__(self, settings: SpikeGuard) -> None:
        self._settings, self.memory = settings, _Memory()

    def start(self, step: int) -> None:
        if step != self.memory.step:
            self.memory = _Memory(step=step, began=step)
        self.memory.spikes = [x for x in self.memory.spikes if x.step <= step]

    def next_review(self, step: int) -> int:
        period = _EARLY_PERIOD if step < self.memory.began + _EARLY_STEPS else _PERIOD
        return (step // period + 1) * period

    def bounds(self, step: int) -> HaltBounds:
        memory = self.memory
        if step == memory.verdict_at:
            return HaltBounds(loss_above=-math.inf)
        loss, norm = memory.limits if step < self.next_review(memory.step) else memory.next_limits
        return HaltBounds(loss_above=loss, grad_norm_above=norm)

    @property
    def way_back_to(self) -> int | None:
        oldest = next(iter(self.memory.marks), self.memory.review)
        return oldest.step if oldest else None

    def observe(self, values: np.ndarray, cursor: Cursor) -> None:
        memory = self.memory
        review, memory.step = self.next_review(memory.step), memory.step + len(values)
        memory.opening = memory.opening + values[: _OPENING_STEPS - len(memory.opening)].tolist()
        if not (memory.spikes and memory.spikes[-1].step == memory.step):  # It came alone.
            memory.window = np.concatenate([memory.window, values])[-_WINDOW:]
            memory.fresh += len(values)
        if memory.step == review:
            self._review(cursor)

    def judge(
        self, step: int, values: np.ndarray, problem: str | None, past: Past
    ) -> Rewind | str | None:
        memory, patience = self.memory, self._settings.patience
        if step - 1 == memory.verdict_at and memory.high_since is not None:
            level = median(memory.window[:, 0])
            trouble = f"The loss has drifted up from {memory.best:.4g} to {level:.4g}"
            if rewind := self._verdict(step, trouble, past, column=0, level=level):
                return rewind
        over = [i for i in range(2) if values[i] >= memory.limits[i]]
        if not (problem or over):
            return None
        reason = problem or (
            f"The {_NAMES[over[0]]} is {values[over[0]]:.4g} at step {step}, far above the usual "
            f"{median(memory.window[:, over[0]]):.4g}."
        )
        recent = [x for x in memory.spikes if x.step >= step - 2 * patience]
        mild = [x for x in memory.spikes if x.is_mild and x.step >= step - 16 * patience]
        is_mild = not problem and all(values[i] < _MILD * abs(memory.limits[i]) for i in over)
        if len(recent) >= patience or (is_mild and len(mild) >= 2 * patience):
            spikes = recent if len(recent) >= patience else mild
            trouble = f"{reason} {len(spikes)} updates were refused from step {spikes[0].step} on"
            if problem:
                return self._rewind(step, trouble, past, NonFiniteError)
            refused = np.array([(x.loss, x.grad_norm) for x in spikes])
            level = median(np.append(refused[:, over[0]], values[over[0]]))
            return self._verdict(step, trouble, past, over[0], level, refused)
        if len(recent) < _MOST_WARNINGS:
            _log.warning("%s SpikeGuard refuses this update.", reason)
        elif len(recent) == _MOST_WARNINGS:
            _log.warning("SpikeGuard refuses more updates from step %d: see recovery.json.", step)
        memory.spikes = [x for x in memory.spikes if x.step >= step - 16 * patience]
        memory.spikes.append(_Spike(step, float(values[0]), float(values[1]), bool(is_mild)))
        return reason

    def _review(self, cursor: Cursor) -> None:
        memory = self.memory
        period = memory.window[max(len(memory.window) - memory.fresh, 0) :]
        if len(period):
            levels = tuple(median(column) for column in period.T)
            known = memory.first or levels  # Under float16 the first norms may all be missing.
            memory.first = tuple(
                y if math.isnan(x) else x for x, y in zip(known, levels, strict=True)
            )
            self._follow_drift(levels, len(period))
        memory.limits, memory.next_limits = memory.next_limits, self._limits()
        memory.openings = memory.all_openings()[-_OPENINGS:]
        memory.review, memory.fresh, memory.opening = _Mark(memory.step, cursor), 0, []

    def _follow_drift(self, levels: tuple[float, ...], count: int) -> None:
        memory, loss = self.memory, levels[0]
        best = memory.best = min(memory.best, loss)
        room = (drift_limit(best, memory.first[0]) - best) * self._settings.tolerance
        if loss > best + room:
            memory.high_since = memory.high_since or memory.step
            is_planned = memory.verdict_at is not None and memory.verdict_at >= memory.step
            if memory.step - memory.high_since >= self._settings.patience and not is_planned:
                memory.verdict_at = self.next_review(memory.step)
            return
        memory.high_since, memory.best = None, best + _FORGETTING * (loss - best)
        if (
            memory.review
            and loss <= best + room / 4
            and 2 * count > memory.step - memory.review.step
        ):
            memory.marks = [*memory.marks, memory.review._replace(levels=levels)][-_MARKS:]

    def _limits(self) -> tuple[float, ...]:
        """They are rounded as the device will round them, so that the host agrees with it."""
        memory = self.memory
        if not memory.first:
            return _NO_LIMITS
        widening = 2 if memory.step < memory.began + _EARLY_STEPS else 1
        limits = []
        for column, first, margin in zip(memory.window.T, memory.first, _MARGINS, strict=True):
            usual, limit = median(column), spike_limit(column, first, margin * widening)
            limit = usual + (limit - usual) * self._settings.tolerance
            limits.append(float(np.float32(limit)) if abs(limit) < 3e38 else math.inf)
        return tuple(limits)

    def _verdict(
        self,
        step: int,
        trouble: str,
        past: Past,
        column: int,
        level: float,
        refused: np.ndarray | None = None,
    ) -> Rewind | None:
        """Rewinds if the weights have become worse at batches that they were good at."""
        has_tried = past.rewinds and past.rewinds[-1].by_guard and past.earliest_step() is not None
        if not (marks := self._reachable(past) or (self.memory.marks if has_tried else [])):
            why = "There is no checkpoint to rewind to"
        elif has_tried and self._began_high(past.rewinds[-1].step, marks[-1], column, level):
            why = "The restored weights did no better on these batches"
        else:
            mark, why = marks[-1], "The weights do as well as before on earlier batches"
            again = past.measure(mark.step, mark.cursor, _PROBES)[:, column]
            if not is_nearer(median(again), mark.levels[column], level):
                return self._rewind(step, trouble, past, UserError)
        _log.warning("%s. %s, so SpikeGuard accepts this as the new level.", trouble, why)
        memory = self.memory
        if refused is not None:
            memory.window = np.concatenate([memory.window, refused[-_WINDOW // 2 :]])[-_WINDOW:]
            memory.limits = memory.next_limits = self._limits()
        memory.best, memory.high_since, memory.fresh = math.inf, None, 0
        memory.marks, memory.spikes, memory.review = [], [], None
        return None

    def _began_high(self, step: int, calm: _Mark, column: int, level: float) -> bool:
        """Whether the first values after the review at `step` were nearer `level` than `calm`."""
        medians = (x[1 + column] for x in self.memory.all_openings() if x[0] == step)
        return any(not (math.isnan(x) or is_nearer(x, calm.levels[column], level)) for x in medians)

    def _rewind(self, step: int, trouble: str, past: Past, error: type[UserError]) -> Rewind:
        """Each try goes back further. It raises when they are used up."""
        marks, tries = self._reachable(past), 0
        for earlier in past.rewinds:
            is_near = abs(step - earlier.from_step) < _SAME_TROUBLE_STEPS
            tries = tries + is_near if earlier.by_guard else 0
        if marks and tries < self._settings.max_rewinds:
            mark = marks[max(len(marks) - 1 - tries, 0)]
            return Rewind(
                step=mark.step,
                skip_batches=past.next_batch + 1 - mark.cursor.batches,
                reason=f"{trouble}.",
                by_guard=True,
                first_batch=mark.cursor.batches,
                earliest_step=marks[0].step,
            )
        if marks or tries:
            healthy = marks[-1].step if marks else past.rewinds[-1].step
            advice = (
                f"SpikeGuard has rewound {tries} time(s) for this, and gives up. The run was last "
                f"healthy at step {healthy}. Lower the learning rate or fix the data, "
                "rewind to a checkpoint before that step, and launch again."
            )
        else:
            advice = "SpikeGuard has no checkpoint from a healthy period to rewind to."
        message = f"{trouble}. {advice} trainer.replay({step}) shows the update."
        raise NonFiniteError(message, step) if error is NonFiniteError else error(message)

    def _reachable(self, past: Past) -> list[_Mark]:
        """The marks to go back to. One before the last rewind may have lost its checkpoint."""
        if (earliest := past.earliest_step()) is None:
            return []
        marks = [x for x in self.memory.marks if x.cursor.batch_size == past.cursor.batch_size]
        return [mark for mark in marks if mark.step >= earliest]
