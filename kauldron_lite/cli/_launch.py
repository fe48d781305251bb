"""The `launch` command."""

import argparse

from kauldron_lite._errors import UserError, require_count
from kauldron_lite.cli._config_flags import add_config_flags, import_the_trainer, resolve_trainer

_NEEDS = {
    "trials": "search",
    "min": "search",
    "max": "search",
    "no_pruning": "search",
    "points_per_job": "slurm",
}


def add_launch_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `launch`."""
    add_config_flags(parser, takes_point=False)
    add = parser.add_argument
    add(
        "--sweep",
        action="append",
        default=[],
        nargs="?",
        const="",
        metavar="A,B|PATH=[X,Y]",
        help="the config's sweep_A() and sweep_B(), or a list of values; alone, its sweep(). "
        "Several give every combination",
    )
    add(
        "--workers",
        type=int,
        metavar="N",
        help="processes that train point after point (default: one for each GPU, or one). "
        "With 0, each point has a process of its own",
    )
    add("--num_processes", type=int, default=1, metavar="N", help="trainers on each machine")
    add("--slurm", action="store_true", help="submit a job for each run")
    add("--slurm_logs", default="runs/slurm", metavar="FOLDER", help="default: runs/slurm")
    add("--points_per_job", type=int, metavar="N", help="on Slurm (default: 1)")
    add("--dry_run", action="store_true", help="print the plan, and start nothing")
    add = parser.add_argument_group("a search instead of a sweep").add_argument
    add(
        "--search",
        action="append",
        default=[],
        metavar="PATH=RANGE",
        help="uniform(0, 0.5), log(1e-4, 1), int(1, 8), logint(16, 1024), or a list of choices",
    )
    add("--trials", type=int, metavar="N", help="how many points to try, over all launches")
    add("--min", metavar="METRIC", help="what to minimise, such as eval/losses/total")
    add("--max", metavar="METRIC", help="or what to maximise")
    add("--no_pruning", action="store_true", help="do not stop poor points early")


def launch(args: argparse.Namespace) -> int | None:
    """Train a run, a sweep or a search, with its standalone evaluators, here or on Slurm."""
    _require_sense(args)
    import_the_trainer()
    import jax

    from kauldron_lite import launch

    jax.config.update("jax_platforms", "cpu")  # Leaves the accelerators to the children.
    processes, workers = args.num_processes, args.workers
    if args.search:
        prune = not args.no_pruning
        goal = launch.Goal(trials=args.trials, minimize=args.min, maximize=args.max, prune=prune)
        planner = launch.Planner(args.cfg, args.overrides, resolve_trainer)
        return launch.search_here(
            planner, args.search, goal, processes, workers, dry_run=args.dry_run
        )
    runs = launch.plan(args.cfg, args.overrides, args.sweep, resolve_trainer)
    launch.require_workers(runs, processes, workers)
    if args.slurm:
        options = {"points_per_job": args.points_per_job or 1, "workers": workers}
        launch.submit(runs, processes, args.slurm_logs, dry_run=args.dry_run, **options)
    elif args.dry_run:
        print(f"{len(runs)} run(s) here, each in {processes} process(es):", *runs, sep="\n")
    else:
        return launch.run_here(runs, processes, workers)
    return None


def _require_sense(args: argparse.Namespace) -> None:
    for flag, least in {"num_processes": 1, "workers": 0, "points_per_job": 1, "trials": 1}.items():
        if (count := getattr(args, flag)) is not None:
            require_count(f"--{flag}", count, least=least)
    for flag, other in _NEEDS.items():
        if getattr(args, flag) and not getattr(args, other):
            raise UserError(f"--{flag} has no effect without --{other}.")
    if args.slurm and (args.workers or 1) > (args.points_per_job or 1):
        raise UserError("On Slurm, --workers is for each job. Give --points_per_job as many.")
    if args.search and args.sweep:
        raise UserError("Give --search or --sweep, not both. A search takes lists of choices too.")
    if args.search and args.slurm:
        raise UserError("A search runs on one machine. Use sbatch to run it, without --slurm.")
    if args.search and not (args.trials and bool(args.min) != bool(args.max)):
        raise UserError("A search needs --trials=N, and either --min=METRIC or --max=METRIC.")
