"""Which checkpoints are kept."""

import bisect
import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from kauldron_lite.checkpoints._manifest import Manifest
from kauldron_lite.checkpoints._reading import readable_manifests
from kauldron_lite.checkpoints._store import Store


class Policy(NamedTuple):
    """A `Checkpointer`'s settings, and the step that a guard may rewind to."""

    max_to_keep: int
    rank: Callable[[Manifest], Any]
    period: int | None
    seconds: float | None
    way_back_to: int | None


class Rotation:
    """Remembers the manifests, so that a save does not read every one that is kept."""

    def __init__(self) -> None:
        self._known: dict[int, Manifest] = {}

    def forget(self, step: int) -> None:
        """For a step that is saved anew."""
        self._known.pop(step, None)

    def expendable(self, store: Store, policy: Policy, just_saved: int) -> list[int]:
        """The steps to delete. One whose manifest cannot be read is neither ranked nor deleted."""
        steps = store.folders()
        latest = next(filter(store.has_manifest, reversed(steps)), just_saved)
        known = {step: self._known[step] for step in steps if step in self._known}
        self._known = known | _read(store, set(steps) - known.keys())
        while True:
            manifests = [self._known[step] for step in sorted(self._known)]
            kept = _best(manifests, policy)
            spare = _not_periodic(manifests, policy) - kept - {just_saved, latest}
            if not spare:
                return []
            # What is deleted, and what stays in its place, may have been damaged or replaced since.
            fresh = _read(store, kept | spare)
            stale = [step for step in kept | spare if fresh.get(step) != self._known[step]]
            if not stale:
                return sorted(spare)
            self._known = {s: x for s, x in self._known.items() if s not in stale} | fresh


def _read(store: Store, steps: Iterable[int]) -> dict[int, Manifest]:
    """The manifests that can be read, without their large parts."""
    return {
        manifest.step: dataclasses.replace(manifest, leaves={}, progress=None, files={}, frozen={})
        for manifest in readable_manifests(store, steps)
    }


def _best(manifests: list[Manifest], policy: Policy) -> set[int]:
    kept = {manifest.step for manifest in sorted(manifests, key=policy.rank)[-policy.max_to_keep :]}
    if policy.way_back_to is not None:  # The one after it will be the next way back.
        steps = [manifest.step for manifest in manifests]
        place = bisect.bisect(steps, policy.way_back_to)
        kept |= set(steps[max(place - 1, 0) : place + 1])
    return kept


def _not_periodic(manifests: list[Manifest], policy: Policy) -> set[int]:
    steps, last_kept = set(), -math.inf
    for manifest in manifests:
        if policy.seconds is not None and manifest.time - last_kept >= policy.seconds:
            last_kept = manifest.time
        elif not (policy.period and manifest.step % policy.period == 0):
            steps.add(manifest.step)
    return steps
