"""Steps a second of several arms on one workload, in alternating rounds."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile

# An arm's module, its options, and the peer package that it needs.
ARMS = {
    "ours": ("ours", (), None),
    "ours + callback": ("ours", ("callback",), None),
    "ours + armed hook": ("ours", ("hook",), None),
    "ours, NNX": ("ours", ("nnx",), None),
    "ours, Equinox": ("ours", ("equinox",), None),
    "nnx.jit": ("by_hand_instances", ("nnx",), None),
    "eqx.filter_jit": ("by_hand_instances", ("equinox",), None),
    "ours + armed guard": ("ours", ("guard",), None),
    "ours, microbatches": ("ours", ("microbatches",), None),
    "host transforms": ("ours", ("on_host",), None),
    "baseline": ("ours", (), None),
    "hand-written": ("by_hand", (), None),
    "Keras": ("with_keras", (), "keras"),
    "Kauldron": ("with_kauldron", (), "kauldron"),
    "PyTorch, eager": ("with_torch", ("eager",), "torch"),
    "torch.compile": ("with_torch", ("compiled",), "torch"),
}
BASELINE = os.environ.get("BASELINE")  # Another checkout, whose own arm "ours" runs beside this.


@dataclasses.dataclass
class Result:
    compile_seconds: float
    rates: list[float] = dataclasses.field(default_factory=list)
    peak_bytes: int | None = None


def python_with(package, beside=None):
    """The Python in `<BESIDE or PACKAGE>_PYTHON`, or this one. None if it lacks the package."""
    if package is None:
        return sys.executable
    python = os.environ.get(f"{(beside or package).upper()}_PYTHON", sys.executable)
    probe = f"import importlib.util as u, sys; sys.exit(u.find_spec({package!r}) is None)"
    return None if subprocess.run([python, "-c", probe]).returncode else python


def measure(workload: str, steps: int, arms: list[str], rounds: int) -> dict[str, Result]:
    """The result of each arm that is installed. One whose loss does not fall is an error."""
    with contextlib.ExitStack() as stack:
        asks, results = {}, {}
        for arm in arms:
            module, options, package = ARMS[arm]
            if python := python_with(package):
                command = [
                    python,
                    "-m",
                    f"benchmarks.arms.{module}",
                    workload,
                    str(steps),
                    *options,
                ]
                folder = BASELINE if arm == "baseline" else None
                asks[arm] = stack.enter_context(worker(command, folder))
                results[arm] = Result(asks[arm](is_first=True)["compile"])
        for _ in range(rounds):
            for arm, ask in asks.items():
                answer = ask()
                before, after = answer["losses"]
                if not after < before:
                    raise RuntimeError(f"The loss of {arm} went from {before} to {after}.")
                results[arm].rates.append(answer["rate"])
                results[arm].peak_bytes = answer["peak"]
    return results


@contextlib.contextmanager
def worker(command, folder, **variables):
    """Starts an arm. Gives a function that asks it for a round."""
    # The arms share the GPU, so none may reserve it.
    env = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | variables
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, cwd=folder, env=env, stderr=log, **pipes) as process,
    ):

        def ask(is_first=False):
            if not is_first:
                print(file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                log.seek(0)
                raise RuntimeError(f"{' '.join(command)} failed:\n{log.read()[-3000:]}")
            return json.loads(line)

        yield ask
