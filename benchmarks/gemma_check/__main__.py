"""Runs each example on both trainers, and fails unless they agree. See `make gemma-check`."""

import argparse
import importlib.util
import json
import os
import pathlib
import subprocess
import sys
import tempfile

EXAMPLES = ("seq2seq", "classification", "dpo", "lora", "sharding", "multimodal")
TOLERANCE = 1e-4
ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}


def train(python, example, folder, side):
    command = [python, "-m", f"{__package__}.train", example, folder]
    done = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\n{example} failed on {side}.")
    return json.loads((folder / f"{example.stem}_{side}.json").read_text())


def compare(name, ours, theirs):
    """Prints a row of the table, and returns whether the two agree."""
    sample, ours, theirs = ours["sample"], ours["written"], theirs["written"]
    losses = [key for key in theirs if "/losses/" in key]
    if not losses or ours.keys() != theirs.keys():
        sys.exit(f"{name} wrote {sorted(ours)} here, and {sorted(theirs)} on Kauldron.")
    gaps = [abs(ours[key] - theirs[key]) for key in losses]
    texts = [ours[key] == theirs[key] for key in theirs if key not in losses]
    same = "none" if not texts else "equal" if all(texts) else "differ"
    print(f"| {name} | {len(losses)} | {max(gaps):.1e} | {same} | {sample!r} |", flush=True)
    return all(gap <= TOLERANCE for gap in gaps) and all(texts) and bool(sample)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", type=pathlib.Path, help="Gemma's folder of that name")
    parser.add_argument("peer", help="a Python that has Gemma and Kauldron")
    parser.add_argument("--only", nargs="+", choices=EXAMPLES, default=EXAMPLES)
    args = parser.parse_args()
    if found := [name for name in ("kauldron", "tensorflow") if importlib.util.find_spec(name)]:
        sys.exit(f"This environment must not have {found[0]}.")
    paths = [args.examples / f"{name}.py" for name in args.only]
    if missing := [path for path in paths if not path.is_file()]:
        sys.exit(f"There is no {missing[0]}.")
    print("| Example | Losses | Largest gap | Sampled texts | Gemma's sample from the export |")
    print("| --- | --- | --- | --- | --- |")
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        for path in paths:
            ours = train(sys.executable, path, pathlib.Path(scratch), "ours")
            theirs = train(args.peer, path, pathlib.Path(scratch), "kauldron")
            if not compare(path.stem, ours, theirs):
                failed.append(path.stem)
    if failed:
        sys.exit(f"The trainers disagree on {', '.join(failed)}.")


if __name__ == "__main__":
    main()
