"""The callback that runs layer hooks."""

import collections
import dataclasses
import logging
import re
import time
from collections.abc import Mapping
from typing import Any

from kauldron_lite._errors import UserError, located, require_folder_name, suggest
from kauldron_lite._inherit import fill
from kauldron_lite._triggers import AnyOf, HaltBounds, Trigger, ValueTrigger
from kauldron_lite.callbacks import Callback, RunInfo, StepContext, memory_in_use, peek_state
from kauldron_lite.external import explain_layers
from kauldron_lite.hooks._actions import HookContext, Snapshot
from kauldron_lite.hooks._conditions import GradNorm, Loss, Memory, Metadata
from kauldron_lite.hooks._hook import Hook
from kauldron_lite.sharding import all_reduce_max
from kauldron_lite.step import Probe

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class HookResult:
    """What one action returned for one tensor.

    Attributes:
        step: The step that the update made.
        layer_name: The layer's dotted path.
        is_forward: Whether the tensor was the layer's output, or else the gradient at that output.
        action: The action's name.
        value: What it returned.
    """

    step: int
    layer_name: str
    is_forward: bool
    action: str
    value: Any


@dataclasses.dataclass
class HookReport:
    """What a hook has done.

    Attributes:
        enabled: Whether it may fire.
        executions: In how many steps it fired. Checkpoints keep this.
        seconds: The time that it took, compilation included.
        results: Whatever its actions returned, other than None.
    """

    enabled: bool = True
    executions: int = 0
    seconds: float = 0.0
    results: list[HookResult] = dataclasses.field(default_factory=list, repr=False)


class HookManager(Callback):
    """A callback that runs hooks on the layers of an unchanged model.

    Args:
        hooks: The hooks by name.
        metadata: Values of your own, for `kd.hooks.Metadata` conditions and `HookContext.metadata`.

    Attributes:
        reports: A `kd.hooks.HookReport` for each hook.

    Examples:
        >>> manager = HookManager({"spike": Hook(layers="encoder.*", when=Loss(above=10))})
        >>> manager.disable("spike")
        >>> manager.reports["spike"]
        HookReport(enabled=False, executions=0, seconds=0.0)
    """

    def __init__(
        self, hooks: Mapping[str, Hook], metadata: Mapping[str, Any] | None = None
    ) -> None:
        if not (isinstance(hooks, Mapping) and all(isinstance(h, Hook) for h in hooks.values())):
            raise UserError(f"hooks must be a dict of kd.hooks.Hook by name, not {hooks!r}.")
        for name in hooks:
            require_folder_name("a hook", name)
        self.hooks, self.metadata = dict(hooks), dict(metadata or {})
        self.reports = {name: HookReport(enabled=hook.enabled) for name, hook in hooks.items()}
        self._running: list[_Running] = []

    def __repr__(self) -> str:
        return f"HookManager(hooks={self.hooks!r})"

    def enable(self, name: str) -> None:
        """Lets a hook fire from the next step on.

        Args:
            name: The hook's key in `hooks`.
        """
        self._report(name).enabled = True

    def disable(self, name: str) -> None:
        """Keeps a hook from firing.

        Args:
            name: The hook's key in `hooks`.
        """
        self._report(name).enabled = False

    def _report(self, name: str) -> HookReport:
        if name not in self.reports:
            raise UserError(f"There is no hook {name!r}. {suggest(name, self.reports)}")
        return self.reports[name]

    def _prepare(self, info: RunInfo) -> None:
        self._running = []
        for name in self.hooks:
            with located(f"hooks.{name}"):
                self._running.append(_Running(self, name, info))
        self.when = AnyOf(self._running)

    def on_train_begin(self, ctx: StepContext) -> None:
        if ctx.step == 0:  # A new run, although this object may have served another.
            if any(report.results for report in self.reports.values()):
                _log.warning(
                    "This HookManager held another run's results, and drops them. Copies of a "
                    "trainer share their callbacks: to keep both, give each a manager of its own."
                )
            self.reports = {name: HookReport(old.enabled) for name, old in self.reports.items()}

    def _before_update(self, ctx: StepContext) -> None:
        for hook in self._running:
            hook.capture(ctx)

    def on_step_end(self, ctx: StepContext) -> None:
        for hook in self._running:
            with located(f"hooks.{hook.name}"):
                hook.act(ctx)

    def state_dict(self) -> dict[str, Any]:
        return {name: report.executions for name, report in self.reports.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, report in self.reports.items():
            report.executions = state.get(name, 0)


class _Running(ValueTrigger):
    """One hook in one run.

    The host knows in advance when a hook on steps, memory or metadata fires. For one on the loss
    or the gradient norm it sets bounds, and the device halts before a step that exceeds them.
    """

    def __init__(self, manager: HookManager, name: str, info: RunInfo) -> None:
        self.name, self._manager = name, manager
        self._hook = hook = manager.hooks[name]
        triggers = [fill(c, info) for c in hook._conditions if isinstance(c, Trigger)]
        self._triggers = [info.timeline.bind(trigger) for trigger in triggers]
        self._on_device = [c for c in hook._conditions if isinstance(c, Loss | GradNorm)]
        self._device = next(iter(info.trainstep.sharding.replicated.addressable_devices))
        self._tensors: dict[bool, Any] = {}
        directions = {"forward": [True], "backward": [False], "both": [True, False]}[hook.direction]
        self._probes = {is_forward: _probe(hook, is_forward, info) for is_forward in directions}
        if info.workdir is None and Snapshot() in hook.actions:
            raise UserError("Snapshot needs a workdir, or a folder of its own.")

    def fires_at(self, step: int) -> bool:
        return not self._on_device and self._may_fire(step)

    def next_step(self, after: int) -> int | None:
        if not self._is_armed() or (self._on_device and self._may_fire(after)):
            return None
        steps: list[Any] = [trigger.next_step(after) for trigger in self._triggers]
        return None if None in steps else max(steps, default=after + 1)

    def bounds(self, step: int) -> HaltBounds:
        # All conditions must hold, so any one of them will do to halt.
        is_set = self._on_device and self._may_fire(step + 1)
        return self._on_device[0]._halt_bounds() if is_set else HaltBounds()

    def fires_on(self, step: int, loss: float | None, grad_norm: float | None) -> bool:
        holds = (c._holds(loss if isinstance(c, Loss) else grad_norm) for c in self._on_device)
        return all(holds) and self._may_fire(step)

    def capture(self, ctx: StepContext) -> None:
        """Fetches the tensors of the coming update, if the hook fires at it."""
        start = time.perf_counter()
        if not self._tensors and self.fires_on(ctx.step, ctx.loss, ctx.grad_norm):
            state = peek_state(ctx)
            self._tensors = {key: probe(state, ctx.batch) for key, probe in self._probes.items()}
            self._manager.reports[self.name].seconds += time.perf_counter() - start

    def act(self, ctx: StepContext) -> None:
        """Hands those tensors to the actions, now that the update is made."""
        tensors, self._tensors, start = self._tensors, {}, time.perf_counter()
        if not tensors:
            return
        report = self._manager.reports[self.name]
        report.executions += 1
        for is_forward, layers in tensors.items():
            seen: collections.Counter[str] = collections.Counter()
            for layer, tensor in layers:
                context = HookContext(
                    hook_name=self.name,
                    step=ctx.step,
                    layer_name=layer,
                    index=seen[layer],
                    tensor_shape=tensor.shape,
                    is_forward=is_forward,
                    metadata=dict(self._manager.metadata),
                    loss=ctx.loss,
                    grad_norm=ctx.grad_norm,
                    memory_mb=ctx.memory_mb,
                    _step_context=ctx,
                )
                seen[layer] += 1
                for action in self._hook.actions:
                    if (value := action(context, tensor)) is not None:
                        label = getattr(action, "__name__", type(action).__name__)
                        report.results.append(HookResult(ctx.step, layer, is_forward, label, value))
        report.seconds += time.perf_counter() - start

    def _may_fire(self, step: int) -> bool:
        return all(trigger.fires_at(step) for trigger in self._triggers) and self._is_armed()

    def _is_armed(self) -> bool:
        report, limit = self._manager.reports[self.name], self._hook.max_executions
        if not report.enabled or (limit is not None and report.executions >= limit):
            return False
        for condition in self._hook._conditions:
            if isinstance(condition, Metadata) and not condition._holds(self._manager.metadata):
                return False
        limits = [c for c in self._hook._conditions if isinstance(c, Memory)]
        return all(all_reduce_max([c._holds(memory_in_use(self._device))])[0] for c in limits)


def _probe(hook: Hook, is_forward: bool, info: RunInfo) -> Probe:
    """A probe for the hook's layers, traced to make sure that each gives a tensor."""
    selects = re.compile(hook.layers).fullmatch
    probe = Probe(info.trainstep, selects, is_forward=is_forward)
    probe.program.eval_shape(info.state_specs, info.batch_spec)
    if not (selected := set(filter(selects, probe.layers))):
        hint = explain_layers(info.trainstep.model) or suggest(hook.layers, probe.layers)
        raise UserError(f"{hook.layers!r} matches no layer. {hint}")
    if silent := sorted(selected - probe.yielding):
        why = "returns no array" if is_forward else "lies on no path from a parameter to the loss"
        raise UserError(f"The layer {silent[0]!r} {why}. Leave it out of {hook.layers!r}.")
    return probe
