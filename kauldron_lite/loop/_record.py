"""`recovery.json`: a run's refused updates and rewinds. Writing a rewind into it commits that."""

import dataclasses
import json
from typing import Self

from kauldron_lite._errors import UserError
from kauldron_lite.callbacks import Refusal, Rewind
from kauldron_lite.loop._workdir import Workdir

_FILE = "recovery.json"


@dataclasses.dataclass(frozen=True)
class Record:
    """Where a run has left its straight path.

    Attributes:
        is_rewinding: Whether the last rewind may still have later checkpoints to set aside.
    """

    refusals: tuple[Refusal, ...] = ()
    rewinds: tuple[Rewind, ...] = ()
    is_rewinding: bool = False

    @property
    def skips(self) -> dict[int, int]:
        """For each step at which the run passes over batches, how many."""
        skips: dict[int, int] = {}
        for rewind in self.rewinds:
            skips = {step: n for step, n in skips.items() if step < rewind.step}
            skips |= {rewind.step: rewind.skip_batches} if rewind.skip_batches else {}
        return skips

    @property
    def earliest_step(self) -> int:
        """The guard never goes back beyond this."""
        return self.rewinds[-1].earliest_step if self.rewinds else 0

    def up_to(self, step: int) -> Self:
        """For a resume, which will meet the refusals after `step` again."""
        kept = (x for x in self.refusals if x.step <= step or x.is_abandoned)
        return dataclasses.replace(self, refusals=tuple(kept))

    def forked_at(self, step: int) -> Self:
        """For a fork, which keeps the later skips. Its guard has used up no try on those."""
        refusals = (x for x in self.refusals if x.step <= step)
        rewinds = (
            x._replace(by_guard=False, earliest_step=0, reason=f"In the forked run: {x.reason}")
            if x.step >= step
            else x
            for x in self.rewinds
        )
        return type(self)(tuple(refusals), tuple(rewinds))

    def with_refusal(self, refusal: Refusal) -> Self:
        """With one more."""
        return dataclasses.replace(self, refusals=(*self.refusals, refusal))

    def with_rewind(self, rewind: Rewind) -> Self:
        """With one more, which has yet to be carried out."""
        refusals = (
            x._replace(is_abandoned=True) if x.step > rewind.step else x for x in self.refusals
        )
        return type(self)(tuple(refusals), (*self.rewinds, rewind), is_rewinding=True)

    @classmethod
    def read(cls, workdir: Workdir) -> Self:
        """What `write` wrote. Most runs have no such file."""
        if (saved := workdir.read_json(_FILE)) is None:
            return cls()
        try:
            refusals = tuple(Refusal(**x) for x in saved["refusals"])
            return cls(
                refusals, tuple(Rewind(**x) for x in saved["rewinds"]), saved["is_rewinding"]
            )
        except (KeyError, TypeError) as error:
            raise UserError(f"{workdir.path}/{_FILE} is damaged: {error!r}.") from None

    def write(self, workdir: Workdir) -> None:
        """Replaces the file in one move."""
        if self == Record():
            workdir.remove(_FILE)
            return
        saved = {
            "refusals": [x._asdict() for x in self.refusals],
            "rewinds": [x._asdict() for x in self.rewinds],
            "is_rewinding": self.is_rewinding,
        }
        workdir.write(_FILE, json.dumps(saved, indent=2))
