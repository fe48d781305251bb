"""Choosing devices, arranging them in a mesh, and the mesh that is in use."""

import contextlib
import contextvars
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from kauldron_lite._errors import UserError, require_count, suggest

# Flax refuses partitioning metadata that names an axis which the mesh lacks. The idle axis lets
# a model written for tensor parallelism run unchanged.
_DEFAULT_AXES = {"data": -1, "model": 1}
_in_use: contextvars.ContextVar[Mesh | None] = contextvars.ContextVar("mesh", default=None)
_is_portable = contextvars.ContextVar("is_portable", default=False)


def make_mesh(devices: Any = None, axes: Mapping[str, int] | Mesh | None = None) -> Mesh:
    """A mesh with Auto axes. The axis `data` comes first, so that it is the one across hosts."""
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise UserError("On several hosts, set KAULDRON_LITE_COORDINATOR before starting.")
    if isinstance(axes, Mesh):
        return Mesh(axes.devices, axes.axis_names)
    chosen = sorted(_choose_devices(devices), key=lambda device: device.process_index)
    sizes = dict(sorted((axes or _DEFAULT_AXES).items(), key=lambda axis: axis[0] != "data"))
    try:
        grid = np.array(chosen).reshape(list(sizes.values()))
    except ValueError:
        raise UserError(
            f"The mesh {sizes} does not fit {len(chosen)} device(s). Its sizes must multiply to "
            "that number, and one may be -1. To use fewer devices, set ShardingStrategy.devices."
        ) from None
    return Mesh(grid, tuple(sizes))


def _choose_devices(devices: Any) -> Sequence[Any]:
    if devices is None or isinstance(devices, str):
        try:
            return jax.devices(devices)
        except RuntimeError as error:
            raise UserError(f"ShardingStrategy(devices={devices!r}) found none: {error}") from None
    if isinstance(devices, Sequence):
        if not devices or len({d for d in devices if isinstance(d, jax.Device)}) < len(devices):
            raise UserError(f"ShardingStrategy.devices must list distinct devices, not {devices}.")
        return devices
    require_count("ShardingStrategy.devices", devices)
    each, rest = divmod(devices, hosts := jax.process_count())
    if rest or devices > jax.device_count():
        raise UserError(
            f"ShardingStrategy(devices={devices}) cannot be taken evenly from "
            f"{jax.device_count()} {jax.default_backend()} device(s) in {hosts} process(es)."
        )
    return [device for host in range(hosts) for device in jax.local_devices(host)[:each]]


def data_axis(mesh: Mesh) -> str | None:
    """The axis that splits a batch: `data`, or else the first that is not `model`."""
    if "data" in mesh.axis_names:
        return "data"
    return next((name for name in mesh.axis_names if name != "model"), None)


def count_shards(mesh: Mesh, axes: Any, place: str) -> int:
    """Into how many parts one entry of a PartitionSpec splits a dimension."""
    if axes is None or axes is jax.P.UNCONSTRAINED:
        return 1
    names = axes if isinstance(axes, tuple) else (axes,)
    for name in names:
        if name not in mesh.shape:
            raise UserError(f"{place}: the mesh has no axis {name!r}. {suggest(name, mesh.shape)}")
    return math.prod(mesh.shape[name] for name in names)


def current_mesh() -> Mesh:
    """The mesh of the strategy in use, or else the default one."""
    mesh = _in_use.get()
    return make_mesh() if mesh is None else mesh


def target_device() -> Any:
    """A device that the code being traced will run on, or None if it must run on any."""
    return None if _is_portable.get() else current_mesh().devices.flat[0]


@contextlib.contextmanager
def for_any_device() -> Iterator[None]:
    """Traces code that will run on devices not yet known, as an exported model does."""
    token = _is_portable.set(True)
    try:
        yield
    finally:
        _is_portable.reset(token)


@contextlib.contextmanager
def use_mesh(mesh: Mesh) -> Iterator[None]:
    """Makes `mesh` the current one, for this package and for JAX."""
    with contextlib.ExitStack() as stack:
        stack.callback(_in_use.reset, _in_use.set(mesh))
        try:
            stack.enter_context(jax.set_mesh(mesh))
        except ValueError:  # While tracing, JAX takes the axes but not the devices.
            stack.enter_context(jax.sharding.use_abstract_mesh(mesh.abstract_mesh))
        try:
            yield
        except ValueError as error:
            if "not found in mesh" not in str(error):
                raise
            raise UserError(
                f"{str(error).splitlines()[0]} Correct the name in the model, or add the axis to "
                "ShardingStrategy.mesh, where a size of 1 splits nothing."
            ) from error
