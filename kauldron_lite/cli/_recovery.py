"""The commands that go back in a run."""

import argparse

from kauldron_lite.cli._config_flags import add_config_flags, load_trainer


def add_rewind_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `rewind`."""
    add_config_flags(parser)
    add = parser.add_argument
    add("--step", type=int, required=True, metavar="N", help="the checkpoint to go back to")
    add("--skip_batches", type=int, default=0, metavar="N", help="how many to pass over there")


def rewind(args: argparse.Namespace) -> None:
    """Take a run back to a checkpoint. The next `train` goes on from there."""
    load_trainer(args).rewind(args.step, args.skip_batches)
