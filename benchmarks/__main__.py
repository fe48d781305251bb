"""Runs what this machine allows, or the named parts, and prints one table: `make bench`.

A peer is found in this Python, or in the one that KAULDRON_PYTHON, KERAS_PYTHON or TORCH_PYTHON
names. BASELINE names another checkout to run beside this one. Every ratio compares two arms of
the same run.
"""

import argparse
import functools
import importlib.metadata
import json
import os
import platform
import statistics
import subprocess
import sys

from benchmarks import lora, speed, sweeps
from benchmarks.workloads import WORKLOADS, flops_per_token

# For each workload, its other arms, and the least ratio of ours to each on the CPU and on a GPU.
TORCH = {"PyTorch, eager": (None, None), "torch.compile": (None, None)}
SPEED_TARGETS = {
    "tiny": {"hand-written": (2, None), "Keras": (1.3, None), "Kauldron": (8, None), **TORCH},
    "mlp": {"hand-written": (0.97, 10), "Keras": (None, 3), "Kauldron": (None, 12), **TORCH}
    | {"torch.compile": (2, None)},
    "tiny_styles": {"nnx.jit": (3, None), "eqx.filter_jit": (3, None)},
    "styles": {"nnx.jit": (None, None), "eqx.filter_jit": (None, None)},
    "watched": {},
    "guarded": {},
    "streamed": {"hand-written": (None, 4), **TORCH},
    "augmented": {"host transforms": (4, 4)},
    "cnn": {"hand-written": (0.97, 2), **TORCH, "torch.compile": (1.1, None)},
    "cnn_bfloat16": {**TORCH, "torch.compile": (1, None)},
    "gpt": {"hand-written": (0.97, None), **TORCH, "torch.compile": (1, None)},
    "gpt2": {"torch.compile": (None, 1.05)},
}
# Our other arms of a workload, and the share of the plain one's speed that each must keep.
STYLES = {"ours, NNX": 0.9, "ours, Equinox": 0.9}
VARIANTS = {
    "watched": {"ours + callback": 0.95, "ours + armed hook": 0.95},
    "guarded": {"ours + armed guard": 0.95},
    "cnn": {"ours, microbatches": 0.9},
    "tiny_styles": STYLES,
    "styles": STYLES,
}
RIVALS = {"nnx.jit": "ours, NNX", "eqx.filter_jit": "ours, Equinox"}  # Others have "ours".
PEAK_FLOPS = {"H100": 989e12, "H200": 989e12, "A100": 312e12}

# For each other module, a title, a unit, and the bound on its first figure over each later one.
OTHERS = {
    "start": ("Start to first step", "s", ["<= 1.3", "<= 0.333"]),
    "ebm": ("Persistent contrastive divergence", "steps/s", [">= 3"]),
    "shapes": ("Batches of three widths", "µs a step", ["<= 1.5"]),
    "tiny_shapes": ("The same, with a tiny model", "µs a step", ["<= 1.5"]),
    "microbatches": ("Temporary memory of a small GPT", "MB", ["<= 0.25"]),
    "step_memory": ("The step's memory with Adam", "MB", ["<= 1.1"]),
    "step_memory.with_ema": ("The same, with an EMA", "MB", ["<= 1.1"]),
    "step_memory.with_clipping": ("The same, with clipping", "MB", ["<= 1.1"]),
    "resident": ("Peak memory to save and resume 1 GB", "MB", ["<= 1.3"]),
    "compiling": ("Compiling a step of 2,000 leaves", "s", ["<= 1.3"]),
    "long_run": ("Host time in a long run", "µs a step", ["<= 1.2"]),
    "saving": ("Stall for a save of 1 GB", "s", [""]),
    "tables": ("Loading a CSV of a million rows", "s", ["<= 2"]),
    "merging": ("Evaluating RocAuc", "s", ["<= 12"]),
    "memory": ("Peak memory by length of run", "MB", [">= 0.9"]),
    "streaming": ("Peak memory by size of source", "MB", [">= 0.9"]),
    "folder": ("Peak memory by size of folder", "MB", [">= 0.9"]),
}


def in_own_process(expression, folder=None):
    """The JSON value of an expression. This process stays off the device."""
    command = [sys.executable, "-c", f"import json; print(json.dumps({expression}))"]
    ended = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(ended.stdout.splitlines()[-1])


def judged(ratio, target):
    if not target:
        return f"{ratio:#.3g}", ""
    sign, bound = target.split()
    is_met = ratio >= float(bound) if sign == ">=" else ratio <= float(bound)
    return f"{ratio:#.3g}", f"{target}: {'met' if is_met else 'MISSED'}"


def speed_rows(name, device, quick=False, rounds=None):
    workload, on_gpu = WORKLOADS[name], device != "cpu"
    if (steps := workload.steps[on_gpu]) is None:
        yield workload.title, "", "not measured on this device"
        return
    variants = VARIANTS.get(name, {})
    arms = ["ours", *variants, *SPEED_TARGETS[name]]
    arms += ["baseline"] * bool(speed.BASELINE and (name == "cnn" or not variants))
    if quick:
        arms = [arm for arm in arms if speed.ARMS[arm][2] is None]
    results = speed.measure(name, steps, arms, rounds or (3 if quick else workload.rounds))
    for arm in arms:
        if (result := results.get(arm)) is None:
            yield workload.title, arm, "skipped: not installed"
            continue
        rate = statistics.median(result.rates)
        figure = f"{rate:,.{0 if rate >= 100 else 2}f} steps/s"
        peak = next((flops for kind, flops in PEAK_FLOPS.items() if kind in device), None)
        if workload.gpt and peak:
            tokens = rate * workload.batch_size * workload.gpt["max_length"]
            figure += f", MFU {tokens * flops_per_token(workload.gpt) / peak:.1%}"
        if workload.gpt and result.peak_bytes:
            figure += f", peak {result.peak_bytes / 1e9:.1f} GB"
        spread = f"±{(max(result.rates) - min(result.rates)) / 2 / rate:.0%}"
        ours = results[RIVALS.get(arm, "ours")].rates
        ratio = statistics.median(a / b for a, b in zip(ours, result.rates, strict=True))
        if arm in variants:
            verdict = judged(1 / ratio, f">= {variants[arm]}")
        elif arm in SPEED_TARGETS[name]:
            least = SPEED_TARGETS[name][arm][on_gpu]
            verdict = judged(ratio, least and f">= {least}")
        else:
            verdict = judged(ratio, None) if arm == "baseline" else ()
        yield workload.title, arm, figure, spread, f"{result.compile_seconds:.1f} s", *verdict


def other_rows(name, device):
    title, unit, targets = OTHERS[name]
    if name == "ebm" and device != "cpu":
        targets = [">= 10"]
    name, _, function = name.partition(".")
    call = f"__import__('importlib').import_module('benchmarks.{name}').{function or 'measure'}()"
    (arm, first), *others = in_own_process(call).items()
    yield title, arm, f"{first:.4g} {unit}"
    for (arm, figure), target in zip(others, targets, strict=False):
        yield title, arm, f"{figure:.4g} {unit}", "", "", *judged(first / figure, target)
    if len(others) < len(targets):
        yield title, "its peer", "skipped: not installed"
    if speed.BASELINE and os.path.exists(f"{speed.BASELINE}/benchmarks/{name}.py"):
        figure, *_ = in_own_process(call, speed.BASELINE).values()
        yield title, "baseline", f"{figure:.4g} {unit}", "", "", *judged(first / figure, None)


def lora_rows(_name, device):
    title, here = "LoRA on SmolLM2-135M", "cpu" if device == "cpu" else "gpu"
    results = lora.measure(here)
    for what, unit, samples, target in [
        ("", "tokens/s", lambda result: result.rates, ">= 1.2"),
        (", peak memory", "MB", lambda result: [result.peak_bytes / 1e6], "<= 1"),
        (", first start", "s", lambda result: result.starts[:1], None),
        (", later start", "s", lambda result: result.starts[1:], "<= 1"),
    ]:
        for arm, result in results.items():
            median = statistics.median(values := samples(result))
            spread = f"±{(max(values) - min(values)) / 2 / median:.0%}" * (len(values) > 1)
            ratios = (a / b for a, b in zip(samples(results["ours"]), values, strict=True))
            verdict = judged(statistics.median(ratios), target if here == "cpu" else None)
            figure = f"{median:,.{0 if median >= 100 else 1}f} {unit}"
            yield title + what, arm, figure, spread, "", *(verdict if arm != "ours" else ())
    if "PEFT" not in results:
        yield title, "PEFT", "skipped: not installed"
    if here == "cpu":
        yield f"{title}, on a GPU", "", "not measured on this device"


def sweep_rows(name, _device):
    for title, arm, figure, unit, *against in sweeps.PARTS[name](in_own_process):
        verdict = judged(against[0] / figure, against[1]) if against else ()
        yield title, arm, f"{figure:.4g} {unit}", "", "", *verdict


def main():
    parts = dict.fromkeys(WORKLOADS, speed_rows) | dict.fromkeys(OTHERS, other_rows)
    parts["lora"] = lora_rows
    parts |= dict.fromkeys(sweeps.PARTS, sweep_rows)
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--quick", action="store_true", help="time three rounds, and no peers")
    parser.add_argument("--rounds", type=int, help="of each workload, in place of its own number")
    args = parser.parse_args()
    names = args.parts or list(parts)
    timed = functools.partial(speed_rows, quick=args.quick, rounds=args.rounds)
    parts |= dict.fromkeys(WORKLOADS, timed)
    if unknown := set(names) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    device = in_own_process("__import__('jax').devices()[0].device_kind")
    versions = f"Python {platform.python_version()}, JAX {importlib.metadata.version('jax')}"
    print(f"{device}, {os.cpu_count()} cores ({platform.machine()}), {versions}\n")
    header = "Work", "Arm", "Median", "Spread", "Set-up", "Ratio", "Target"
    widths = 33, 18, 16, 6, 6, 5, 15

    def show(row):
        cells = (f"{cell:{width}}" for cell, width in zip([*row, *[""] * 7], widths, strict=False))
        print("|", " | ".join(cells), "|", flush=True)

    show(header)
    show(["-" * width for width in widths])
    for name in names:
        for row in parts[name](name, device):
            show(row)


main()
