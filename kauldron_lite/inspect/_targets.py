"""Devices to compile for, which need not be in this machine."""

import contextlib
import dataclasses
import importlib.util
import math
import os
import re
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import topologies

from kauldron_lite._errors import UserError, import_extra
from kauldron_lite.inspect._gpus import GPUS
from kauldron_lite.sharding import ShardingStrategy

# The GiB of a chip that a program may use, libtpu's name for it, and the axes of a slice.
_TPUS = {
    "v4": (30.75, "v4", 3),
    "v5e": (15.75, "v5e", 2),
    "v5p": (95.74, "v5", 3),
    "v6e": (31.25, "v6e", 2),
}
# Without these, libtpu asks a cloud's metadata server about this host, and sends it reports.
# They describe the host, which is never used, and not the slice to compile for.
_TPU_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
}
_GPU_SHARE = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


@dataclasses.dataclass(frozen=True)
class Target:
    """Devices of one kind, and the bytes that a program may use on each if they are not here."""

    name: str
    devices: Sequence[Any]
    capacity: int | None = None

    def adapt(self, strategy: ShardingStrategy) -> ShardingStrategy:
        """The same layout on these devices. A number of devices takes the first so many."""
        wanted, platform = strategy.devices, self.devices[0].platform
        if wanted is None or wanted == platform or (wanted, platform) == ("cuda", "gpu"):
            wanted = len(self.devices)
        if not isinstance(wanted, int) or isinstance(strategy.mesh, jax.sharding.Mesh):
            raise UserError(
                f"The config's sharding names devices of this machine, and not of {self.name}. "
                "Leave `devices` out or make it a number, and give `mesh` as sizes."
            )
        if not 0 < wanted <= len(self.devices):
            raise UserError(
                f"The config's sharding asks for {wanted} devices, and {self.name} has "
                f"{len(self.devices)}."
            )
        return dataclasses.replace(strategy, devices=self.devices[:wanted])


def find_target(name: str) -> Target:
    """The devices of a name such as "v5e:2x2", "h100:8" or "cpu:4".

    It keeps JAX off this machine's accelerators, so call it before anything uses a device.
    """
    match = re.fullmatch(r"(\w+)(?::([1-9][0-9]*(?:x[1-9][0-9]*)*))?", name.lower())
    kind, sizes = (match[1], [int(x) for x in (match[2] or "1").split("x")]) if match else ("", [])
    is_tpu = kind in _TPUS and len(sizes) == _TPUS[kind][2]
    if not (is_tpu or (kind in (*GPUS, "cpu") and len(sizes) == 1)):
        tpus = (f"{x}:{'x'.join('221'[:axes])}" for x, (_, _, axes) in _TPUS.items())
        raise UserError(
            f"There is no target {name!r}. The known ones are:\n"
            f"  a slice of TPUs, by its shape: {', '.join(tpus)}, and larger\n"
            f"  NVIDIA GPUs: {', '.join(GPUS)}, or several as in h100:8\n"
            "  CPU devices, as in cpu:4\n"
            "With no target, --compile takes this machine."
        )
    jax.config.update("jax_platforms", "cpu")
    if is_tpu:
        return Target(name, _tpus(kind, sizes), int(_TPUS[kind][0] * 2**30))
    if kind == "cpu":
        return Target(name, _cpus(*sizes))
    return Target(name, _gpus(kind, *sizes), int(GPUS[kind].memory * _gpu_share()))


def _cpus(count: int) -> Sequence[Any]:
    if jax.config.values["jax_num_cpu_devices"] < count:
        with contextlib.suppress(RuntimeError):  # JAX has started, and may have enough already.
            jax.config.update("jax_num_cpu_devices", count)
    if jax.device_count() < count:
        raise UserError(f"JAX has already started, with only {jax.device_count()} CPU device(s).")
    return jax.devices()[:count]


def _tpus(kind: str, sizes: Sequence[int]) -> Sequence[Any]:
    os.environ.update(_TPU_OFFLINE)
    if "TPU_LIBRARY_PATH" not in os.environ:
        import_extra("libtpu", extra="tpu")
    options: dict[str, Any] = {}
    if len(sizes) == 3:  # Their chips have two cores, which JAX drives as one device.
        options["chip_config_name"] = "megacore"
    if math.prod(sizes) == 1:  # A host has four chips unless told otherwise.
        options["chips_per_host_bounds"] = (1, 1, 1)
    shape = "x".join(map(str, sizes))
    try:
        return topologies.get_topology_desc(f"{_TPUS[kind][1]}:{shape}", "tpu", **options).devices
    except jax.errors.JaxRuntimeError as error:
        raise UserError(f"libtpu could not describe {kind}:{shape}: {error}") from None


def _gpus(kind: str, count: int) -> Sequence[Any]:
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # It asks for a driver.
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        import_extra("jax_cuda12_plugin", extra="cuda")
    options = {"target_config": GPUS[kind].target_config(), "topology": f"1x1x{count}"}
    return topologies.get_topology_desc(kind, "cuda", **options).devices


def _gpu_share() -> float:
    """The part of a GPU's memory that JAX takes."""
    name = next((name for name in _GPU_SHARE if os.environ.get(name)), None)
    if name is None:
        return 0.75
    with contextlib.suppress(ValueError):
        if (share := float(os.environ[name])) > 0:
            return min(share, 1)
    raise UserError(f"{name} must be a fraction such as 0.9, not {os.environ[name]!r}.")
