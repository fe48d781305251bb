"""What a hook does with a tensor. An action is any function of a `HookContext` and the tensor."""

import dataclasses
import io
import logging
import urllib.parse
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from kauldron_lite._paths import as_path
from kauldron_lite.callbacks import StepContext

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class HookContext:
    """Where a tensor comes from. The last three values are None when unknown.

    Attributes:
        hook_name: The hook's key in its manager.
        step: The step that the update made.
        layer_name: The layer's dotted path.
        index: Which of the layer's tensors in this step and direction, from 0.
        tensor_shape: The tensor's shape.
        is_forward: Whether it is the layer's output, or else the gradient at that output.
        metadata: The manager's metadata.
        loss: The step's total loss.
        grad_norm: The norm of the step's gradients.
        memory_mb: The memory in use, in MiB.
    """

    hook_name: str
    step: int
    layer_name: str
    index: int
    tensor_shape: tuple[int, ...]
    is_forward: bool
    metadata: Mapping[str, Any]
    loss: float | None
    grad_norm: float | None
    memory_mb: float | None
    _step_context: StepContext = dataclasses.field(repr=False)

    def __str__(self) -> str:
        kind = "output" if self.is_forward else "gradient"
        return f"Hook {self.hook_name!r}, step {self.step}, {kind} of {self.layer_name!r}"


@dataclasses.dataclass(frozen=True)
class Inspect:
    """Prints and returns a tensor's shape, statistics, and fractions of zero and non-finite values.

    The mean, standard deviation and range cover the finite values.
    """

    def __call__(self, ctx: HookContext, tensor: np.ndarray) -> dict[str, Any]:
        """Runs the action on one tensor.

        Args:
            ctx: Where the tensor comes from.
            tensor: A layer's output, or the gradient at it.
        """
        values = tensor.astype(np.float64)
        finite = values[np.isfinite(values)]
        reducers: dict[str, Any] = {"mean": np.mean, "std": np.std, "min": np.min, "max": np.max}
        numbers = {
            k: float(reduce(finite)) if finite.size else np.nan for k, reduce in reducers.items()
        }
        numbers["zero_fraction"] = int((values == 0).sum()) / max(values.size, 1)
        numbers["non_finite_fraction"] = (values.size - finite.size) / max(values.size, 1)
        shown = ", ".join(f"{name} {number:.4g}" for name, number in numbers.items())
        _log.info("%s: shape %s, %s", ctx, list(tensor.shape), shown)
        return {"shape": tensor.shape, **numbers}


@dataclasses.dataclass(frozen=True)
class TrackGradients:
    """Returns the norm of each gradient, and logs it as `hooks/<hook>/<layer>/grad_norm`."""

    def __call__(self, ctx: HookContext, tensor: np.ndarray) -> float | None:
        """Runs the action on one tensor.

        Args:
            ctx: Where the tensor comes from.
            tensor: A layer's output, or the gradient at it.
        """
        if ctx.is_forward:
            return None
        norm = float(np.linalg.norm(tensor.astype(np.float64).ravel()))
        layer = f"{ctx.layer_name}[{ctx.index}]" if ctx.index else ctx.layer_name
        ctx._step_context.log({f"hooks/{ctx.hook_name}/{layer}/grad_norm": norm})
        return norm


@dataclasses.dataclass(frozen=True)
class RecordActivations:
    """Keeps each layer output in the manager's results."""

    def __call__(self, ctx: HookContext, tensor: np.ndarray) -> np.ndarray | None:
        """Runs the action on one tensor.

        Args:
            ctx: Where the tensor comes from.
            tensor: A layer's output, or the gradient at it.
        """
        return tensor if ctx.is_forward else None


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """Saves each tensor, as `tensor` in an `.npz` file, and returns the path.

    The files are `<folder>/<hook>/step_<step>/<layer>.<direction>.<index>.npz`.

    Attributes:
        folder: Where to write. None takes `<workdir>/snapshots`.
    """

    folder: epath.PathLike | None = None

    def __call__(self, ctx: HookContext, tensor: np.ndarray) -> epath.Path:
        """Runs the action on one tensor.

        Args:
            ctx: Where the tensor comes from.
            tensor: A layer's output, or the gradient at it.
        """
        workdir = ctx._step_context.workdir
        root = as_path(self.folder) if self.folder else workdir and workdir / "snapshots"
        assert root is not None
        layer = urllib.parse.quote(ctx.layer_name, safe="")
        direction = "forward" if ctx.is_forward else "backward"
        path = root / ctx.hook_name / f"step_{ctx.step}" / f"{layer}.{direction}.{ctx.index}.npz"
        buffer = io.BytesIO()
        # NumPy cannot read bfloat16 back, and float32 holds it exactly.
        np.savez(buffer, tensor=tensor.astype(np.float32) if tensor.dtype.kind == "V" else tensor)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(buffer.getvalue())
        return path


@dataclasses.dataclass(frozen=True)
class Alert:
    """Prints a warning and returns its text.

    Attributes:
        message: The text after the hook's name, the step and the layer.
    """

    message: str = "its condition was met"

    def __call__(self, ctx: HookContext, tensor: np.ndarray) -> str:
        """Runs the action on one tensor.

        Args:
            ctx: Where the tensor comes from.
            tensor: A layer's output, or the gradient at it.
        """
        text = f"{ctx}: {self.message}"
        _log.warning("%s", text)
        return text


@dataclasses.dataclass(frozen=True)
class Pause:
    """Saves and stops after this step. The next `train()` resumes."""

    def __call__(self, ctx: HookContext, tensor: np.ndarray) -> None:
        """Runs the action on one tensor.

        Args:
            ctx: Where the tensor comes from.
            tensor: A layer's output, or the gradient at it.
        """
        ctx._step_context.request_stop(f"hook {ctx.hook_name!r} paused the run")
