"""The `export` command."""

import argparse
import os
import sys

from kauldron_lite._errors import UserError
from kauldron_lite.cli._config_flags import add_compat_flag, names, resolve_trainer

_FROM_CONFIG = ("model", "optimizer", "checkpointer", "rng_streams", "precision", "sharding")


def add_export_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `export`."""
    add = parser.add_argument
    add("workdir", metavar="RUN", help="the run's workdir")
    add("--out", required=True, metavar="DIR", help="the folder to write")
    add("--step", default="latest", metavar="latest|best|N", help="default: latest")
    add("--ema", action="store_true", help="take the moving average of the weights")
    add("--layout", metavar="NAME", help="write the model's files for another library")
    add("--platforms", type=names, metavar="A,B", help="where it can run (default: cpu,cuda,tpu)")
    add("--overwrite", action="store_true", help="replace files that exist")
    add_compat_flag(parser)
    add(
        "--cfg",
        default=argparse.SUPPRESS,
        metavar="FILE[:ARGS]",
        help="take the model from this config, if the run's config.json cannot rebuild it",
    )


def export(args: argparse.Namespace) -> None:
    """Write a run's weights as safetensors, and its forward pass for jax.export."""
    # Imported here so that `--help` does not wait for JAX.
    from kauldron_lite import konfig
    from kauldron_lite.export import load

    sys.path.insert(0, os.getcwd())  # Training could import the model from here.
    fields = {}
    if "cfg" in args:
        trainer = resolve_trainer(konfig.ConfigFile(args.cfg), "{}", args.overrides)
        fields = {name: getattr(trainer, name) for name in _FROM_CONFIG}
    step = int(args.step) if args.step.isdecimal() else args.step
    try:
        trained = load(args.workdir, step=step, ema=args.ema, **fields)
    except UserError as error:
        if "Pass " in str(error):
            error.add_note("On the command line, give it in a config with --cfg=FILE.")
        raise
    options = {} if args.platforms is None else {"platforms": args.platforms}
    paths = trained.export(args.out, layout=args.layout, overwrite=args.overwrite, **options)
    print(f"Exported step {int(trained.state.step)}:", *paths, sep="\n  ")
