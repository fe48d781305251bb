"""Callbacks that measure a run: its speed, its layers, and a profile of it."""

import dataclasses
import logging
from typing import Any

import jax
import jax.numpy as jnp

from kauldron_lite import kontext
from kauldron_lite._errors import UserError, require_count
from kauldron_lite._triggers import EveryNSteps, Trigger
from kauldron_lite.callbacks._callback import Callback, RunInfo
from kauldron_lite.callbacks._context import StepContext

_log = logging.getLogger(__name__)


@dataclasses.dataclass(kw_only=True, eq=False)
class Throughput(Callback):
    """Logs tokens a second, with `Trainer.tokens`, and model FLOPs utilisation (MFU).

    The tags are `perf_stats/tokens_per_sec` and `perf_stats/mfu`. Compilation, evaluation and
    saving are left out of the time.

    Attributes:
        when: The steps to log at.
        flops_per_token: The model's operations for one token, forward and backward. By default
            those of the step's matrix products and convolutions are counted for each shape of
            batch, without recomputation. A `while_loop` in the model counts once.
        peak_flops: The operations a second of one device, such as 989e12 for an H100 SXM in
            bfloat16. MFU needs it.
    """

    when: Trigger = EveryNSteps(100)
    flops_per_token: float | None = None
    peak_flops: float | None = None

    def __post_init__(self) -> None:
        given = [x for x in (self.flops_per_token, self.peak_flops) if x is not None]
        if (given and self.peak_flops is None) or not all(x > 0 for x in given):
            raise UserError(
                "For MFU, Throughput needs a positive peak_flops, and any flops_per_token positive."
            )

    def _prepare(self, info: RunInfo) -> None:
        if info.trainstep.tokens is None and not self._counts_flops:
            raise UserError("Set Trainer.tokens, as in kd.train.TokenCount(key='batch.tokens').")
        self._devices = info.trainstep.sharding.device_mesh.size

    def on_train_begin(self, ctx: StepContext) -> None:
        self._last, self._rewinds = self._reading(ctx), ctx.rewinds

    def on_step_end(self, ctx: StepContext) -> None:
        (tokens, flops, start), self._last = self._last, self._reading(ctx)
        has_rewound, self._rewinds = ctx.rewinds != self._rewinds, ctx.rewinds
        if has_rewound:
            return
        flops, seconds = self._last[1] - flops, self._last[2] - start
        if ctx.tokens_seen is not None and tokens is not None:
            rate = (ctx.tokens_seen - tokens) / seconds
            ctx.log({"perf_stats/tokens_per_sec": rate, "perf_stats/tokens_seen": ctx.tokens_seen})
            flops += (ctx.tokens_seen - tokens) * (self.flops_per_token or 0)
        elif self.flops_per_token:
            return
        if self.peak_flops:
            ctx.log({"perf_stats/mfu": flops / seconds / (self.peak_flops * self._devices)})

    @property
    def _counts_flops(self) -> bool:
        return self.peak_flops is not None and self.flops_per_token is None

    def _reading(self, ctx: StepContext) -> tuple[int | None, float, float]:
        run = ctx._controls("log")
        return ctx.tokens_seen, run.train_flops() if self._counts_flops else 0, run.train_seconds()


@dataclasses.dataclass(kw_only=True, eq=False)
class LayerStats(Callback):
    """Logs statistics of each parameter and its gradient: `norm`, `mean`, `std` and `max_abs`.

    The tags are like `layers/grads.head.kernel/norm`. Parameters are those before the update.

    Attributes:
        when: The steps to log at.
    """

    when: Trigger = EveryNSteps(100)
    needs = ("params", "grads")

    def on_step_end(self, ctx: StepContext) -> None:
        arrays = kontext.flatten_with_path({key: ctx.get(key) for key in self.needs})
        ctx.log(jax.device_get(_statistics({key: x for key, x in arrays.items() if x.size})))


@jax.jit
def _statistics(arrays: dict[str, jax.Array]) -> dict[str, Any]:
    reducers: dict[str, Any] = {"norm": jnp.linalg.norm, "mean": jnp.mean, "std": jnp.std}
    reducers["max_abs"] = lambda x: jnp.abs(x).max()
    return {
        f"layers/{key}/{name}": reduce(array.astype(jnp.float32).ravel())
        for key, array in arrays.items()
        for name, reduce in reducers.items()
    }


@dataclasses.dataclass(kw_only=True, eq=False)
class Profiler(Callback):
    """Writes a trace for Perfetto and XProf into `<workdir>/profile`. It is `Trainer.profiler`.

    Attributes:
        first_profile: The step after which the trace starts.
        num_profile_steps: How many updates it covers.
        every_steps: Traces again every so many steps. None traces once.
        all_host: Whether every process traces, or only the first.
        profile_duration_ms: Accepted for Kauldron's configs. It has no effect.
        every_secs: Accepted for Kauldron's configs. It has no effect.
        on_colab: Accepted for Kauldron's configs. It has no effect.
    """

    first_profile: int = 10
    num_profile_steps: int = 5
    every_steps: int | None = None
    all_host: bool = False
    profile_duration_ms: int | None = dataclasses.field(default=None, repr=False)
    every_secs: float | None = dataclasses.field(default=None, repr=False)
    on_colab: bool = dataclasses.field(default=True, repr=False)

    def __post_init__(self) -> None:
        require_count("Profiler.first_profile", self.first_profile, least=0)
        require_count("Profiler.num_profile_steps", self.num_profile_steps)
        if self.every_steps is not None:
            require_count("Profiler.every_steps", self.every_steps, least=self.num_profile_steps)
        self.when = _Edges(self)
        self._folder: Any = None

    def _prepare(self, info: RunInfo) -> None:
        if info.workdir is None:
            raise UserError("The profiler needs a workdir to write to.")

    def _position(self, step: int) -> int:
        """Which update of a trace makes `step`, from 1. Other values lie outside."""
        done = step - self.first_profile - 1
        return (done % self.every_steps if self.every_steps and done > 0 else done) + 1

    def on_step_begin(self, ctx: StepContext) -> None:
        if self._position(ctx.step) == 1 and ctx.workdir and (ctx.is_primary or self.all_host):
            self.on_train_end(ctx)  # A rewind may have left a trace running.
            self._folder = ctx.workdir / "profile" / f"step_{ctx.step}"
            jax.profiler.start_trace(self._folder, create_perfetto_trace=True)

    def on_step_end(self, ctx: StepContext) -> None:
        if self._position(ctx.step) == self.num_profile_steps:
            self.on_train_end(ctx)

    def on_train_end(self, ctx: StepContext) -> None:
        if self._folder is not None:
            folder, self._folder = self._folder, None
            jax.profiler.stop_trace()
            _log.info("Wrote a profile to %s. Open it in Perfetto or XProf.", folder)


@dataclasses.dataclass(frozen=True)
class _Edges(Trigger):
    """The first and the last step of each trace."""

    profiler: Profiler = dataclasses.field(repr=False)

    def fires_at(self, step: int) -> bool:
        return self.profiler._position(step) in (1, self.profiler.num_profile_steps)
