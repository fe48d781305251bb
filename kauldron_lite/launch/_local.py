"""Runs trainers and their watchers as child processes, and sees each to its end."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from kauldron_lite._errors import UserError
from kauldron_lite._tpus import count_tpu_chips, takes_tpu
from kauldron_lite.launch._plan import Run

_POLL_SECONDS = 0.1
_COUNT_DEVICES = "import jax; print(jax.default_backend(), jax.local_device_count())"


@contextlib.contextmanager
def noting_signals() -> Iterator[list[int]]:
    """A list that gains each Ctrl-C and SIGTERM. Closing the terminal counts as a SIGTERM."""
    meanings: dict[int, int] = {signal.SIGINT: signal.SIGINT, signal.SIGTERM: signal.SIGTERM}
    if os.name == "posix" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As by nohup.
        meanings[signal.SIGHUP] = signal.SIGTERM
    signals: list[int] = []
    with contextlib.ExitStack() as stack:
        for number in meanings:
            previous = signal.signal(number, lambda number, _: signals.append(meanings[number]))
            stack.callback(signal.signal, number, previous)
        yield signals


def supervise(
    run: Run, num_processes: int, signals: list[int], *, node: int = 0, coordinator: str = ""
) -> bool:
    """Runs this machine's processes of a run, and passes `signals` on. True if all succeed.

    With a `coordinator`, the machine is number `node` of the job's nodes.
    """
    env = run.env
    shares = _shares(env, num_processes, node, run.job.nodes if coordinator else 1, coordinator)
    marker, children = run.workdir / "train_complete.txt", Children(signals)
    trainers = [children.start(run.train, env | share) for share in shares]

    def has_failed() -> bool:
        return any(trainer.poll() for trainer in trainers)

    def has_ended() -> bool:
        return has_failed() or all(trainer.poll() == 0 for trainer in trainers)

    def is_complete() -> bool:
        with contextlib.suppress(OSError):  # The trainer reports a workdir that it cannot reach.
            return marker.exists()
        return False

    is_whole, judged = True, children.all
    if run.watch and node == 0:
        # A marker is that of an earlier launch, until the trainer has removed it or has ended.
        children.wait_until(lambda: has_ended() or not is_complete())
        if is_whole := not (signals or has_failed()):
            children.start(run.watch, _beside_the_trainer(env))
    children.wait_until(has_ended)
    if not signals and (has_failed() or not is_complete()):
        children.send(signal.SIGTERM)
        judged = trainers  # After a `TimeLimit` they have done well, and the watcher must go.
    children.wait_until(lambda: all(child.poll() is not None for child in children.all))
    return is_whole and not any(child.returncode for child in judged)


class Children:
    """Processes that get each of `signals` once."""

    def __init__(self, signals: list[int]) -> None:
        self.all: list[subprocess.Popen[bytes]] = []
        self._signals, self._num_sent = signals, 0

    def start(
        self, command: list[str], env: dict[str, str], pass_fds: Sequence[int] = ()
    ) -> subprocess.Popen[bytes]:
        # In a session of its own, a child does not also get the terminal's Ctrl-C.
        self.all.append(
            subprocess.Popen(command, env=env, start_new_session=True, pass_fds=pass_fds)
        )
        return self.all[-1]

    def send(self, number: int) -> None:
        if os.name == "posix" or number != signal.SIGINT:  # Windows has already told them.
            for child in self.all:
                child.send_signal(number)

    def wait_until(
        self, holds: Callable[[], bool], pause: Callable[[float], object] = time.sleep
    ) -> None:
        while not holds():
            for number in self._signals[self._num_sent :]:
                self.send(number)
                self._num_sent += 1
            pause(_POLL_SECONDS)


def _beside_the_trainer(env: dict[str, str]) -> dict[str, str]:
    """The variables of a watcher, which must leave the trainer its accelerator."""
    if not takes_tpu(env):  # By default JAX would claim most of a GPU's memory.
        return {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | env
    print("Only one process can use a TPU, so the evaluation job runs on the CPU.", flush=True)
    as_many = {"JAX_NUM_CPU_DEVICES": str(count_tpu_chips() or 1)}  # For the config's mesh.
    return as_many | env | {"JAX_PLATFORMS": "cpu"}


def _shares(
    env: dict[str, str], count: int, node: int, nodes: int, coordinator: str
) -> list[dict[str, str]]:
    """The variables that give each of this machine's trainers its place and its devices."""
    if count * nodes == 1:
        return [{}]
    devices = _share_devices(env, count)
    if not coordinator:
        with socket.create_server(("127.0.0.1", 0)) as free:
            coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    shares = []
    for index, own in enumerate(devices, start=count * node):
        share = {"COORDINATOR": coordinator, "NUM_PROCESSES": count * nodes, "PROCESS_ID": index}
        shares.append({f"KAULDRON_LITE_{name}": str(x) for name, x in (share | own).items()})
    return shares


def count_devices(env: dict[str, str]) -> tuple[str, int]:
    """The platform that JAX chooses under these variables, and how many devices it has."""
    command = [sys.executable, "-c", _COUNT_DEVICES]
    probe = subprocess.run(command, env=env, capture_output=True, text=True, start_new_session=True)
    if probe.returncode:
        raise UserError(f"JAX cannot count the devices:\n{probe.stderr.strip()}")
    platform, found = probe.stdout.split()[-2:]
    return platform, int(found)


def _share_devices(env: dict[str, str], count: int) -> list[dict[str, str]]:
    """Divides this machine's devices between `count` trainers."""
    if takes_tpu(env):
        if count > 1:
            raise UserError(
                f"{count} processes cannot share a TPU: one process drives all the chips of a "
                "machine. Leave out --num_processes, or set JAX_PLATFORMS=cpu."
            )
        return [{}]
    platform, found = count_devices(env)
    each, rest = divmod(max(found, count if platform == "cpu" else 0), count)
    if rest:
        raise UserError(f"{count} processes cannot share {found} {platform} device(s) evenly.")
    if platform == "cpu":
        return [{"CPU_DEVICES": str(each)}] * count
    ids = (range(index * each, (index + 1) * each) for index in range(count))
    return [{"LOCAL_DEVICE_IDS": ",".join(map(str, own))} for own in ids]
