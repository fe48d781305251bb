"""Trains shipped configs to their end under a `SpikeGuard`, which should never fire.

python -m benchmarks.false_alarms --seeds=3 digits gan table:path=penguins.csv,label=species
"""

import argparse
import contextlib
import json
import pathlib
import sys
import tempfile

from kauldron_lite import kd, konfig

SELF_CONTAINED = (
    *("digits", "autoencoder", "nnx_digits", "pinn", "gan", "streamed"),
    *("ebm_score_matching", "ebm_moons", "vit", "ebm_digits", "flow_matching"),
)


def alarms(config, seed, changes):
    """The reasons for each refusal and rewind."""
    name, colon, arguments = config.partition(":")
    cfg = konfig.ConfigFile(f"configs/{name}.py{colon}{arguments}").build(changes)
    with tempfile.TemporaryDirectory() as workdir:
        cfg.workdir, cfg.seed = workdir, seed
        trainer = konfig.resolve(cfg)
        callbacks = {**trainer.callbacks, "guard": kd.callbacks.SpikeGuard()}
        with contextlib.redirect_stdout(sys.stderr):
            trainer.replace(callbacks=callbacks).train()
        if not (file := pathlib.Path(workdir, "recovery.json")).exists():
            return []
        record = json.loads(file.read_text())
        return [x["reason"] for x in record["refusals"] + record["rewinds"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("configs", nargs="*", default=SELF_CONTAINED)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--changes", type=json.loads, default={}, help='like {"aux.length": 32}')
    args, total = parser.parse_args(), 0
    for config in args.configs:
        for seed in range(args.seeds):
            total += len(reasons := alarms(config, seed, args.changes))
            print(f"{config}, seed {seed}: {len(reasons)} alarms", *reasons[:3], flush=True)
    sys.exit(total > 0)


if __name__ == "__main__":
    main()
