"""The commands. Each is a function of the parsed flags, and its docstring is its help."""

import argparse
from collections.abc import Callable
from typing import Any

from kauldron_lite._errors import require_count
from kauldron_lite.cli._chat import add_chat_flags, chat
from kauldron_lite.cli._check import add_check_flags, check
from kauldron_lite.cli._compare import add_compare_flags, compare
from kauldron_lite.cli._config_flags import add_config_flags, load_trainer, names, resolve_trainer
from kauldron_lite.cli._export import add_export_flags, export
from kauldron_lite.cli._recovery import add_replay_flags, add_rewind_flags, replay, rewind


def add_commands(commands: Any) -> None:
    """Declares every command and its flags, given the result of `add_subparsers`."""

    def add(name: str, run: Callable[[argparse.Namespace], int | None]) -> argparse.ArgumentParser:
        parser = commands.add_parser(
            name, help=run.__doc__, description=run.__doc__, allow_abbrev=False
        )
        parser.set_defaults(run=run)
        return parser

    add_config_flags(add("train", _train))
    add_check_flags(add("check", check))
    add_compare_flags(add("compare", compare))
    add_export_flags(add("export", export))
    add_chat_flags(add("chat", chat))
    add_rewind_flags(add("rewind", rewind))
    add_replay_flags(add("replay", replay))

    evaluate = add("eval", _evaluate)
    add_config_flags(evaluate)
    evaluate.add_argument(
        "--eval_names",
        type=names,
        metavar="A,B",
        help="the evaluators to run (default: all standalone ones)",
    )
    evaluate.add_argument(
        "--timeout",
        type=_seconds,
        default=3600.0,
        metavar="SECONDS",
        help="how long to wait for the trainer; inf waits for ever (default: 3600)",
    )

    launch = add("launch", _launch)
    add_config_flags(launch, takes_point=False)
    launch.add_argument(
        "--sweep",
        action="append",
        default=[],
        nargs="?",
        const="",
        metavar="A,B|PATH=[X,Y]",
        help="the config's sweep_A() and sweep_B(), or a list of values; alone, its sweep(). "
        "Several give every combination",
    )
    launch.add_argument(
        "--num_processes", type=int, default=1, metavar="N", help="trainers on each machine"
    )
    launch.add_argument("--slurm", action="store_true", help="submit a job for each run")
    launch.add_argument(
        "--slurm_logs", default="runs/slurm", metavar="FOLDER", help="default: runs/slurm"
    )
    launch.add_argument("--dry_run", action="store_true", help="print the plan, and start nothing")


def _train(args: argparse.Namespace) -> None:
    """Train, or carry on from the workdir's latest checkpoint."""
    load_trainer(args).train()


def _evaluate(args: argparse.Namespace) -> None:
    """Evaluate a run's checkpoints as they appear, until its training has ended."""
    load_trainer(args).continuous_eval(args.eval_names, timeout=args.timeout)


def _launch(args: argparse.Namespace) -> int | None:
    """Train a run or a sweep, with its standalone evaluators beside it, here or on Slurm."""
    import jax

    from kauldron_lite import launch

    require_count("--num_processes", args.num_processes)
    jax.config.update("jax_platforms", "cpu")  # Leaves the accelerators to the children.
    runs = launch.plan(args.cfg, args.overrides, args.sweep, resolve_trainer)
    if args.slurm:
        launch.submit(runs, args.num_processes, args.slurm_logs, dry_run=args.dry_run)
    elif args.dry_run:
        print(
            f"{len(runs)} run(s) here, each in {args.num_processes} process(es):", *runs, sep="\n"
        )
    else:
        return launch.run_here(runs, args.num_processes)
    return None


def _seconds(text: str) -> float | None:
    try:
        if (seconds := float(text)) >= 0:
            return None if seconds == float("inf") else seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of seconds, 0 or more, not {text!r}")
