"""Settings of a run as a whole."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from kauldron_lite._errors import require_positive


@dataclasses.dataclass(frozen=True, kw_only=True)
class TqdmInfo:
    """`desc` names the progress bar. `log_xm` has no effect."""

    desc: str = "train"
    log_xm: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setup:
    """How a run is carried out.

    Attributes:
        deterministic: Compiles the initialisation, the train loop and the evaluators with only
            those GPU operations that give the same bits each time, which may be slower. The CPU
            needs no such setting.
        tags: Labels for the run, kept in `status.json`. A string is split at its commas.
        tqdm_info: The progress bar.
        eval_only: Set by `Trainer.eval_only()`.
        stall_warning_secs: The least time without progress that counts as a stall. By default two
            minutes. A run whose steps, data or saves are slow gets more.
        stall_limit_secs: Ends the process with status 75 once a stall has lasted this long.
    """

    deterministic: bool = False
    tags: str | Sequence[str] = ()
    tqdm_info: TqdmInfo = TqdmInfo()
    eval_only: bool = False
    stall_warning_secs: float | None = dataclasses.field(default=None, repr=False)
    stall_limit_secs: float | None = dataclasses.field(default=None, repr=False)
    # Kauldron's settings that have no effect here.
    note_template: str = dataclasses.field(default="", repr=False)
    preemptable_eval: bool = dataclasses.field(default=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("stall_warning_secs", "stall_limit_secs"):
            if (seconds := getattr(self, name)) is not None:
                require_positive(f"Setup.{name}", seconds)
        if isinstance(self.tags, str):
            object.__setattr__(self, "tags", tuple(filter(None, self.tags.split(","))))

    def run(self, trainer: Any) -> None:
        """Called first in each launch. A subclass can prepare the machine here."""
