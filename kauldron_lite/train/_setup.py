"""Settings of a run as a whole."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from kauldron_lite._errors import require_positive


@dataclasses.dataclass(frozen=True, kw_only=True)
class TqdmInfo:
    """Settings of the progress bar.

    Attributes:
        desc: The bar's label.
        log_xm: Accepted for Kauldron's configs. It has no effect.
    """

    desc: str = "train"
    log_xm: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setup:
    """Settings of a run as a whole, for `Trainer.setup`.

    Attributes:
        deterministic: Compiles the initialisation, the train loop and the evaluators with only
            deterministic GPU operations, which may be slower. The CPU needs no such setting.
        tags: Labels for the run, kept in `status.json`. A string is split at its commas.
        tqdm_info: The progress bar.
        eval_only: Set by `Trainer.eval_only()`.
        stall_warning_secs: Warns after this long without progress. None is two minutes. A run whose
            steps, data or saves are slow gets longer.
        stall_limit_secs: Ends the process with status 75 once a stall has lasted this long.
        note_template: Accepted for Kauldron's configs. It has no effect.
        preemptable_eval: Accepted for Kauldron's configs. It has no effect.
    """

    deterministic: bool = False
    tags: str | Sequence[str] = ()
    tqdm_info: TqdmInfo = TqdmInfo()
    eval_only: bool = False
    stall_warning_secs: float | None = dataclasses.field(default=None, repr=False)
    stall_limit_secs: float | None = dataclasses.field(default=None, repr=False)
    note_template: str = dataclasses.field(default="", repr=False)
    preemptable_eval: bool = dataclasses.field(default=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("stall_warning_secs", "stall_limit_secs"):
            if (seconds := getattr(self, name)) is not None:
                require_positive(f"Setup.{name}", seconds)
        if isinstance(self.tags, str):
            object.__setattr__(self, "tags", tuple(filter(None, self.tags.split(","))))

    def run(self, trainer: Any) -> None:
        """Called first in `train()` and `continuous_eval()`. Override it to prepare the host.

        Args:
            trainer: The trainer that is about to run.
        """
