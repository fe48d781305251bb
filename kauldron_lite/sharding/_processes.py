"""Starting several processes, and what they tell each other."""

import ipaddress
import os
import socket
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from kauldron_lite._errors import UserError

_PREFIX = "KAULDRON_LITE_"
# How long the others wait for a process that is silent, or that is late for the exit.
_PATIENCE_SECONDS = 30


def initialize_from_environment() -> None:
    """Joins the other processes if `KAULDRON_LITE_*` says so. Call it before using a device."""
    coordinator = os.environ.get(f"{_PREFIX}COORDINATOR")
    required = ("COORDINATOR", "NUM_PROCESSES", "PROCESS_ID")
    missing = [_PREFIX + name for name in required if not os.environ.get(_PREFIX + name)]
    if len(missing) == len(required) or jax.distributed.is_initialized():
        return
    options: dict[str, Any] = {"local_device_ids": _read_numbers("LOCAL_DEVICE_IDS") or None}
    if coordinator != "auto":
        if missing or not coordinator:
            raise UserError(f"To run several processes, also set {' and '.join(missing)}.")
        options |= _explicit_cluster(coordinator, on_cpu=not options["local_device_ids"])
    if cpu_devices := _read_numbers("CPU_DEVICES"):
        jax.config.update("jax_num_cpu_devices", cpu_devices[0])
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.distributed.initialize(
        heartbeat_timeout_seconds=_PATIENCE_SECONDS,
        shutdown_timeout_seconds=_PATIENCE_SECONDS,
        **options,
    )
    _exit_at_once_on_errors()
    if cpu_devices:
        # CPU collectives wait only 30 s to connect. Later, loading data may part us by more.
        all_reduce_max([0])


def _explicit_cluster(coordinator: str, *, on_cpu: bool) -> dict[str, Any]:
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise UserError(f"{_PREFIX}COORDINATOR must be host:port or auto, not {coordinator!r}.")
    count, index = _read_numbers("NUM_PROCESSES")[0], _read_numbers("PROCESS_ID")[0]
    if index >= count:
        raise UserError(f"{_PREFIX}PROCESS_ID is {index}, but must be below the {count} processes.")
    if _is_loopback(host):
        _stay_on_loopback(host, on_cpu=on_cpu)
    return {
        "coordinator_address": coordinator,
        "coordinator_bind_address": coordinator if _is_loopback(host) else None,
        "num_processes": count,
        "process_id": index,
        "cluster_detection_method": "deactivate",
    }


def _stay_on_loopback(host: str, *, on_cpu: bool) -> None:
    """Keeps the coordinator's traffic from a proxy, and the CPU collectives off the network."""
    if os.environ.keys() & {"grpc_proxy", "https_proxy", "http_proxy"}:
        direct = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy")  # noqa: SIM112
        os.environ["no_grpc_proxy"] = ",".join(filter(None, [host.strip("[]"), direct]))  # noqa: SIM112
    if not on_cpu:
        jax.config.update("jax_cpu_collectives_implementation", None)
        return
    # The collectives listen at the address of the machine's name. JAX has no setting for that.
    name = socket.gethostname()
    try:
        addresses = {str(info[4][0]) for info in socket.getaddrinfo(name, None)}
    except OSError:
        addresses = {"no address"}
    if not all(map(_is_loopback, addresses)):
        raise UserError(
            f"The coordinator is on loopback, but JAX's CPU collectives would listen at {name!r} "
            f"({', '.join(sorted(addresses))}). Map that name to 127.0.0.1 in the hosts file, or "
            f"accept the network with {_PREFIX}COORDINATOR={name}:PORT."
        )


def _read_numbers(name: str) -> list[int]:
    text = os.environ.get(_PREFIX + name)
    parts = text.split(",") if text else []
    if not all(part.isdecimal() for part in parts) or (parts[1:] and not name.endswith("IDS")):
        raise UserError(f"{_PREFIX}{name} must be a whole number, not {text!r}.")
    return [int(part) for part in parts]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _exit_at_once_on_errors() -> None:
    """Skips JAX's barrier at exit, which the others, still training, would never reach."""
    report = sys.excepthook

    def report_and_exit(*error: Any) -> None:
        try:
            report(*error)
            sys.stderr.flush()
            sys.stdout.flush()
        finally:
            os._exit(1)

    sys.excepthook = report_and_exit


def is_alone() -> bool:
    """Whether this is the only process. If so, finding out touches no device."""
    return not jax.distributed.is_initialized() or jax.process_count() == 1


def is_primary() -> bool:
    """Whether this is the process that writes logs."""
    return is_alone() or jax.process_index() == 0


def all_reduce_max(values: Sequence[int]) -> list[int]:
    """The element-wise maximum of every process's values. All must call it, in the same order."""
    return _exchange(np.array(values, np.int64)).max(axis=0).tolist()


def barrier(name: str) -> None:
    """Waits until every process has reached the barrier of this name."""
    if not is_alone():
        multihost_utils.sync_global_devices(name)


def _exchange(vector: np.ndarray) -> np.ndarray:
    """Every process's vector, as rows. They travel as bytes, since JAX would narrow 64 bits."""
    if is_alone() or not vector.size:
        return vector[None]
    rows = multihost_utils.process_allgather(vector.view(np.uint8))
    return np.ascontiguousarray(rows).view(vector.dtype)


def exchange_bytes(data: bytes) -> list[bytes]:
    """Every process's bytes, whose lengths may differ."""
    sizes = _exchange(np.array([len(data)]))[:, 0]
    room = 1 << int(sizes.max()).bit_length()  # Few distinct sizes, so few compilations.
    rows = _exchange(np.frombuffer(data.ljust(room, b"\0"), np.uint8))
    return [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]
