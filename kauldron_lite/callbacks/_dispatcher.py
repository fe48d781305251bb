"""Calls the callbacks of a run."""

import contextlib
import json
import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from kauldron_lite import _tagged_json, kontext
from kauldron_lite._errors import UserError, located
from kauldron_lite._inherit import fill
from kauldron_lite._types import Batch, Json
from kauldron_lite.callbacks._callback import EVENTS, Callback, RunInfo, overrides
from kauldron_lite.callbacks._context import Controls, Event, Metrics, StepContext, memory_in_use
from kauldron_lite.callbacks._guards import NanGuard
from kauldron_lite.callbacks._history import History
from kauldron_lite.sharding import is_primary
from kauldron_lite.state import Context
from kauldron_lite.step import NonFiniteError

_log = logging.getLogger(__name__)


def prepare_callback(
    callback: Callback, info: RunInfo, context_specs: Callable[[], Context]
) -> None:
    """Shows a callback the run that is to come, and refuses one that does not fit it."""
    callback._prepare(info)
    fill(callback.when, info)
    for key in callback.needs:
        if kontext.get_by_path(context_specs(), key) is None:
            raise UserError(f"`needs` lists {key!r}, which this run's step does not produce.")
    try:
        json.dumps(_tagged_json.encode(callback.state_dict()))
    except TypeError as error:
        raise UserError(f"state_dict() must hold numbers, text and arrays. {error}") from None
    wants_epochs = overrides(callback, "on_epoch_begin") or overrides(callback, "on_epoch_end")
    if wants_epochs and info.steps_per_epoch is None and type(callback) is not History:
        raise UserError("Epoch events need a train_ds that knows its steps_per_epoch.")


class Dispatcher:
    """The callbacks of one launch.

    Attributes:
        listeners: For each event, the names of the callbacks that override it.
        triggers: The `when` of each callback that has a step event, in steps of this launch.
    """

    def __init__(self, callbacks: Mapping[str, Callback], info: RunInfo) -> None:
        self._callbacks = callbacks
        self._history = next((c for c in callbacks.values() if isinstance(c, History)), None)
        self._device = next(iter(info.trainstep.sharding.replicated.addressable_devices))
        self.listeners = {
            event: [name for name, callback in callbacks.items() if overrides(callback, event)]
            for event in (*EVENTS, "_before_update")
        }
        self._first_states = self.state_dicts()
        stepping = self.listeners["on_step_begin"] + self.listeners["on_step_end"]
        self.triggers = {
            name: info.timeline.bind(fill(callbacks[name].when, info))
            for name in callbacks
            if name in stepping
        }

    def needs(self, names: Iterable[str]) -> tuple[str, ...]:
        """The context keys that these callbacks need."""
        return tuple(sorted({key for name in names for key in self._callbacks[name].needs}))

    def call(
        self,
        event: str,
        names: Collection[str],
        controls: Controls,
        *,
        metrics: dict[str, float] | None = None,
        batch: Callable[[], Batch] = lambda: None,
        values: Mapping[str, Any] | None = None,
        has_state: bool = True,
        **fields: Any,
    ) -> None:
        """Calls `event` on the named callbacks. `fields` go into their `StepContext`."""
        behind = Event(controls, has_state, batch, values, self.needs(names))
        context = StepContext(
            **fields,
            is_primary=is_primary(),
            memory_mb=memory_in_use(self._device),
            metrics=None if metrics is None else Metrics(metrics),
            history=self._history,
            _event=behind,
        )

        def call_one(name: str) -> None:
            with located(f"callbacks.{name}.{event}"), controls.speaking(name):
                getattr(self._callbacks[name], event)(context)

        with contextlib.ExitStack() as whatever_happens:
            whatever_happens.callback(setattr, behind, "controls", None)
            if event == "on_train_end":  # Each hears of the end, even if another fails at it.
                for name in reversed([*names]):
                    whatever_happens.callback(call_one, name)
            else:
                for name in names:
                    call_one(name)

    def on_non_finite(self, step: int, problem: str, *, is_refused: bool) -> None:
        """Raises for an update that is not finite, unless a guard has it skipped."""
        guards = [guard for guard in self._callbacks.values() if isinstance(guard, NanGuard)]
        if not (guards or is_refused):
            raise NonFiniteError(problem, step)
        for guard in guards:
            guard._on_non_finite(step, problem)

    def state_dicts(self, among: Collection[str] | None = None) -> dict[str, Json]:
        """The progress of the callbacks that are named, or of all."""
        states = {}
        for name, callback in self._callbacks.items():
            if overrides(callback, "state_dict") and (among is None or name in among):
                with located(f"callbacks.{name}.state_dict"):
                    states[name] = _tagged_json.encode(callback.state_dict())
        return states

    def load_state_dicts(self, states: Mapping[str, Json], *, is_rewind: bool) -> None:
        """Hands each callback what it saved. A rewind resets one that had saved nothing by then."""
        for name, state in ({**self._first_states, **states} if is_rewind else states).items():
            if name not in self._callbacks:
                _log.warning("The checkpoint has the state of a removed callback, %r.", name)
                continue
            with located(f"callbacks.{name}.load_state_dict"):
                self._callbacks[name].load_state_dict(_tagged_json.decode(state))
