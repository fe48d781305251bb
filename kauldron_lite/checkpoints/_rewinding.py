"""Going back to an earlier checkpoint. The later ones are set aside, not deleted."""

import functools
from collections.abc import Callable
from typing import Any

from etils import epath

from kauldron_lite.checkpoints import _hosts, _reading
from kauldron_lite.checkpoints._base import BaseCheckpointer, with_frozen_weights
from kauldron_lite.checkpoints._checkpointer import Checkpointer
from kauldron_lite.checkpoints._errors import (
    DamagedCheckpointError,
    FrozenWeightsError,
    MissingCheckpointError,
)
from kauldron_lite.checkpoints._store import Store, token


def usable_step(
    checkpointer: BaseCheckpointer, step: int, get_state: Callable[[], Any], *, or_earlier: bool
) -> int:
    """`step`, or for -1 the latest, if its files pass their checksums. Else it lists the steps."""
    store = _store_of(checkpointer)
    steps, damage = _hosts.on_primary(store.steps), ""
    wanted = [x for x in steps if step in (x, -1) or (or_earlier and x < step)]
    for candidate in reversed(wanted):
        verify = functools.partial(_hosts.on_all, functools.partial(_verify, store, candidate))
        try:
            with_frozen_weights(verify, checkpointer, get_state)
            return candidate
        except FrozenWeightsError:
            raise
        except (DamagedCheckpointError, MissingCheckpointError) as error:
            steps.remove(candidate)
            damage += f" {error}"
    which = "" if step == -1 else f" {'up to' if or_earlier else 'of'} step {step}"
    others = f"There are steps {', '.join(map(str, steps))}." if steps else "There is none at all."
    raise MissingCheckpointError(f"{store.root} has no usable checkpoint{which}.{damage} {others}")


def prepare_abandoned_folder(checkpointer: BaseCheckpointer, number: int) -> epath.Path:
    """Where rewind `number` is to put what it takes away. An older run's gets another name."""
    folder = _abandoned_folder(checkpointer, number)
    if Store(folder).folders():
        folder.rename(folder.parent / f"{folder.name}_{token()}")
    return folder


def discard_after(checkpointer: BaseCheckpointer, step: int, number: int) -> None:
    """Moves every later checkpoint to `abandoned_folder`. After a kill, call it again."""
    store, target = _store_of(checkpointer), Store(_abandoned_folder(checkpointer, number))
    _hosts.on_primary(lambda: store.move_after(step, target))


def _abandoned_folder(checkpointer: BaseCheckpointer, number: int) -> epath.Path:
    return _store_of(checkpointer).root / f"abandoned_{number}"


def _verify(store: Store, step: int) -> None:
    _reading.Checkpoint(store, step).verify()


def _store_of(checkpointer: BaseCheckpointer) -> Store:
    assert isinstance(checkpointer, Checkpointer)
    checkpointer.wait_until_finished()
    return checkpointer._store
