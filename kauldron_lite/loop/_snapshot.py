"""All that a run needs to go on from a step."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np

from kauldron_lite._timeline import Timeline
from kauldron_lite._types import Json
from kauldron_lite.data import Cursor
from kauldron_lite.loop._record import Record
from kauldron_lite.state import TrainState


@dataclasses.dataclass(frozen=True)
class EpochLoss:
    """The losses of the current epoch so far.

    Attributes:
        steps: The steps that were seen.
        finite: Those of them with a finite loss.
        total: The sum of those losses.
    """

    steps: int = 0
    finite: int = 0
    total: float = 0.0

    def add(self, losses: np.ndarray) -> "EpochLoss":
        """With the losses of the next steps."""
        finite = losses[np.isfinite(losses)].tolist()
        # One at a time, so that the sum does not depend on where the chunks were cut.
        total = float(np.cumsum([self.total, *finite])[-1])
        return EpochLoss(self.steps + len(losses), self.finite + len(finite), total)

    def mean(self, steps_per_epoch: int | None) -> float | None:
        """The mean loss, if the whole epoch was seen."""
        return self.total / self.finite if self.steps == steps_per_epoch and self.finite else None


@dataclasses.dataclass
class Progress:
    """What the host knows of a run up to `step`. What cannot be known is None.

    Attributes:
        cursor: The next unseen batch, before any that `record` passes over at this step.
        num_examples: The length of the data, so that a resume can refuse another.
        tokens_seen: A Python integer, and so exact.
        evaluated: The evaluators that have run at this step.
        epochs_begun: How many epochs have had their `on_epoch_begin`.
        saved_steps: Every step that was saved, so that a watching job can name what it missed.
        callbacks: Each callback's encoded `state_dict`, by name, as of the last save.
        hyperparams: The optimizer's injected settings as the config gave them, by path.
        data_kind: The `Stream.kind` that `cursor` belongs to.
        record: The refusals and rewinds. They have a file of their own.
    """

    step: int
    cursor: Cursor
    num_examples: int | None = None
    tokens_seen: int | None = None
    evaluated: tuple[str, ...] = ()
    epochs_begun: int = 0
    epoch_loss: EpochLoss = EpochLoss()
    saved_steps: tuple[int, ...] = ()
    callbacks: dict[str, Json] = dataclasses.field(default_factory=dict)
    hyperparams: dict[str, Json] = dataclasses.field(default_factory=dict)
    data_kind: str | None = None
    record: Record = dataclasses.field(default_factory=Record)

    @classmethod
    def at(cls, step: int) -> Self:
        """The progress of a run of which only the step is known."""
        return cls(step, Cursor(batches=step))

    def add(
        self, losses: np.ndarray, tokens: np.ndarray | None, cursor: Cursor, timeline: Timeline
    ) -> None:
        """Counts the next updates, which have moved the data on to `cursor`."""
        self.step, self.cursor, self.evaluated = self.step + len(losses), cursor, ()
        if self.tokens_seen is not None and tokens is not None:
            self.tokens_seen += int(tokens.sum(dtype=np.uint64))
        if place := timeline.place_of(self.step):
            in_epoch = place[1] + 1
            so_far = EpochLoss() if in_epoch <= len(losses) else self.epoch_loss
            self.epoch_loss = so_far.add(losses[-in_epoch:])

    def to_json(self) -> Json:
        """A checkpoint's `progress`. These keys are its format, whatever the fields are called."""
        cursor, epoch = self.cursor, self.epoch_loss
        return {
            "loop": {
                "step": self.step,
                "data_batches": cursor.batches,
                "data_batch_size": cursor.batch_size,
                "data_sizes_vary": cursor.sizes_vary,
                "data_examples": cursor.examples,
                "data_position": cursor.state,
                "data_kind": self.data_kind,
                "num_examples": self.num_examples,
                "tokens_seen": self.tokens_seen,
                "evaluated": list(self.evaluated),
                "epochs_begun": self.epochs_begun,
                "epoch_steps": epoch.steps,
                "epoch_count": epoch.finite,
                "epoch_loss": epoch.total,
                "saved_steps": list(self.saved_steps),
                "callbacks": self.callbacks,
                "hyperparams": self.hyperparams,
            }
        }

    @classmethod
    def from_json(cls, step: int, saved: Json, *, format_1_batch_size: int | None = None) -> Self:
        """What `to_json` wrote, in any format. A checkpoint that a user saved may hold none."""
        if not (isinstance(saved, dict) and "loop" in saved):
            return cls.at(step)
        x = saved["loop"]
        if is_format_1(saved):
            x = x | {"data_batches": step, "data_batch_size": format_1_batch_size}
        return cls(
            step=step,
            cursor=Cursor(
                batches=x["data_batches"],
                batch_size=x["data_batch_size"],
                examples=x.get("data_examples"),
                state=x["data_position"],
                sizes_vary=x.get("data_sizes_vary", True),  # Format 1 does not tell.
            ),
            num_examples=x["num_examples"],
            tokens_seen=x["tokens_seen"],
            evaluated=tuple(x["evaluated"]),
            epochs_begun=x["epochs_begun"],
            epoch_loss=EpochLoss(x["epoch_steps"], x["epoch_count"], x["epoch_loss"]),
            saved_steps=tuple(x["saved_steps"]),
            callbacks=x["callbacks"],
            hyperparams=x.get("hyperparams", {}),
            data_kind=x.get("data_kind"),
        )


def is_format_1(saved: Json) -> bool:
    """Whether a checkpoint's `progress` takes the step for the cursor, and has no batch size."""
    return isinstance(saved, dict) and "loop" in saved and "data_batches" not in saved["loop"]


class Snapshot(NamedTuple):
    """A run at one step.

    Attributes:
        state: It will be donated.
        is_saved: Whether a checkpoint holds this step.
        is_format_1: Whether that checkpoint relies on `element_spec.json` for its batch size.
        is_initial: Whether `state` is what `init_state` gives, so that it can be made again.
        is_fork: Whether it is another run's.
    """

    state: TrainState
    progress: Progress
    is_saved: bool = False
    is_format_1: bool = False
    is_initial: bool = False
    is_fork: bool = False

    @property
    def is_new(self) -> bool:
        """Whether nothing has happened yet."""
        return self.progress.step == 0 and not self.is_saved
