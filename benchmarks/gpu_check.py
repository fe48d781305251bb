"""Checks this package on the machine's first GPU, and prints one table: `make gpu-check`.

With JAX_PLATFORMS=cpu it rehearses on the CPU. A speed that misses its target fails nothing.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

SECONDS = 570  # What is not done by then fails, so that the whole stays under ten minutes.

_EXACT, _GPU = "tests/train/test_exactness.py::", "tests/gpu/checks.py::"
# Each of these takes one device, and downloads nothing.
TESTS = {
    "exactness": [
        f"{_EXACT}test_matches_a_hand_written_loop",
        f"{_EXACT}test_the_public_step_is_the_loops_step",
        f"{_EXACT}test_more_steps_than_one_block_holds",
        f"{_GPU}test_the_length_of_a_chunk_changes_no_bit",
        "tests/step/test_non_finite.py::test_nan_guard_skips_up_to_its_limit_across_a_resume",
        "tests/step/test_precision.py::test_an_overflow_skips_the_update_and_halves_the_scale",
    ],
    "resume": [
        f"{_EXACT}test_two_resumes_change_no_bit",
        f"{_EXACT}test_carrying_on_from_a_state_in_hand",
        f"{_GPU}test_a_deterministic_run_resumes_in_a_new_process_to_the_same_bits",
    ],
    "fast-paths": [
        f"{_GPU}test_cuda_graphs_agree_with_plain_launches",
        f"{_GPU}test_data_on_the_device_agrees_with_data_from_the_host",
        f"{_GPU}test_microbatches_agree_with_the_whole_batch",
        "tests/evals/test_fused.py::test_each_batch_has_its_own_data_and_random_numbers[1]",
        "tests/losses/test_cross_entropy.py::test_every_derivative_is_that_of_the_plain_loss",
        "tests/models/test_gpt2.py::test_cudnn_agrees_with_the_plain_attention",
        "tests/models/test_decoder.py::test_cudnn_keeps_segments_apart",
        "tests/models/test_gpt2.py::test_remat_recomputes_the_same_gradient",
        "tests/models/test_gpt2.py::"
        "test_greedy_sampling_with_the_cache_follows_the_whole_forward_pass",
    ],
    "export": [
        f"{_GPU}test_an_export_predicts_here_and_on_the_cpu",
        "tests/models/test_gpt2_devices.py::test_a_half_precision_export_runs_anywhere",
    ],
}
SPEEDS = ["mlp", "streamed", "cnn", "gpt2"]


class Row(NamedTuple):
    check: str
    result: str
    detail: str


def run(arguments, env, deadline):
    """The exit status and the output of a Python. The status is None if time ran out."""
    with tempfile.TemporaryFile("w+") as log:  # A pipe would wait for the children of one killed.
        try:
            streams = {"stdout": log, "stderr": subprocess.STDOUT}
            timeout = deadline - time.monotonic()
            done = subprocess.run([sys.executable, *arguments], env=env, timeout=timeout, **streams)
        except subprocess.TimeoutExpired:
            done = None
        log.seek(0)
        return done and done.returncode, log.read()


def environment():
    """One device, with memory left for the processes that a test starts."""
    is_rehearsal = os.environ.get("JAX_PLATFORMS") == "cpu"
    return os.environ | {
        "JAX_PLATFORMS": "cpu" if is_rehearsal else "cuda,cpu",
        "JAX_NUM_CPU_DEVICES": "1",
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


def run_tests(name, env, deadline):
    env = env | {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}  # The tolerances are not for TF32.
    env |= {"PYTEST_ADDOPTS": ""}  # The output is read below.
    flags = ["-q", "-rfEs", "--tb=short", "--color=no"]
    status, output = run(["-m", "pytest", *flags, *TESTS[name]], env, deadline)
    counts = re.findall(r"^(\d+ \w+.*) in [\d.]+s", output, re.MULTILINE)
    if status != 0:
        return [failed(name, status, counts[-1] if counts else "see below")], output
    reasons = re.findall(r"^SKIPPED .*?: (.*)", output, re.MULTILINE)
    return [Row(name, "ok", "; ".join([counts[-1], *reasons]))], ""


def run_speed(name, env, deadline):
    status, output = run(["-m", "benchmarks", "--quick", name], env, deadline)
    if status and "RESOURCE_EXHAUSTED" in output:
        return [Row(name, "skipped", "it needs more memory than this GPU has")], ""
    if status != 0:
        return [failed(name, status, "see below")], output
    rows = []
    for line in re.findall(r"^\|(.*)\|$", output, re.MULTILINE)[2:]:
        work, arm, figure, spread, _, ratio, target = (cell.strip() for cell in line.split("|"))
        detail = " ".join(filter(None, [figure, spread, ratio and f"(ours is {ratio}x)", target]))
        rows.append(Row(f"{work}: {arm}", "ok", detail) if arm else Row(work, "skipped", detail))
    return rows, ""


def failed(name, status, detail):
    return Row(name, "FAILED", "out of time" if status is None else detail)


def show(check, result, seconds, detail):
    print(f"| {check:28} | {result:7} | {seconds:>7} | {detail} |", flush=True)


def main(argv=None):
    parts = dict.fromkeys(TESTS, run_tests) | dict.fromkeys(SPEEDS, run_speed)
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    names = parser.parse_args(argv).parts or list(parts)
    if unknown := set(names) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    env, deadline = environment(), time.monotonic() + SECONDS
    device = "import jax; print(f'{jax.devices()[0].device_kind}, JAX {jax.__version__}')"
    status, output = run(["-c", device], env, deadline)
    last_line = output.strip().rpartition("\n")[2]
    if status != 0 or (last_line.startswith("cpu") and env["JAX_PLATFORMS"] != "cpu"):
        sys.exit(
            f"JAX finds no NVIDIA GPU: {last_line}\nBeside one, run: pip install --editable "
            "'.[cuda]'. To rehearse without one, set JAX_PLATFORMS=cpu."
        )
    print(f"{last_line}\n")
    show("Check", "Result", "Seconds", "Detail")
    show("-" * 28, "-" * 7, "-" * 7, "-" * 6)
    failures = {}
    for name in names:
        start = time.monotonic()
        rows, output = parts[name](name, env, deadline)
        for row in rows:
            seconds = f"{time.monotonic() - start:.0f}" if row is rows[0] else ""
            show(row.check, row.result, seconds, row.detail)
        if rows[0].result == "FAILED":
            failures[name] = output
    for name, output in failures.items():
        print(f"\n--- {name} ---\n{output[-6000:]}")
    if failures:
        sys.exit(f"Failed. To repeat only those: {parser.prog} {' '.join(failures)}")


if __name__ == "__main__":
    main()
