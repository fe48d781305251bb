"""The commands that go back in a run."""

import argparse

from kauldron_lite._errors import require_count
from kauldron_lite.cli._config_flags import add_config_flags, load_trainer


def add_rewind_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `rewind`."""
    add_config_flags(parser)
    add = parser.add_argument
    add("--step", type=int, required=True, metavar="N", help="the checkpoint to rewind to")
    add("--skip_batches", type=int, default=0, metavar="N", help="batches to skip from there")


def rewind(args: argparse.Namespace) -> None:
    """Take a run back to a checkpoint. The next `train` resumes from there."""
    load_trainer(args).rewind(args.step, args.skip_batches)


def add_replay_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `replay`."""
    add_config_flags(parser)
    add = parser.add_argument
    add("--step", type=int, required=True, metavar="N", help="the step to recompute")
    add("--top", type=int, default=5, metavar="N", help="examples and layers to list (default: 5)")


def replay(args: argparse.Namespace) -> None:
    """Recompute a past update, and show its worst examples and its largest gradients."""
    require_count("--top", args.top)
    trainer = load_trainer(args)
    # Imported here so that `--help` does not wait for JAX.
    from kauldron_lite.inspect import report_update
    from kauldron_lite.loop import printing_messages

    with printing_messages():
        print(report_update(trainer, args.step, args.top))
