"""The `compare` command."""

import argparse
import os
import pathlib

from kauldron_lite._errors import UserError
from kauldron_lite.cli._config_flags import names


def add_compare_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `compare`."""
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="a workdir, or a folder of them such as a sweep's")
    add("--csv", type=_file, metavar="FILE", help="write the table, with values in full")
    add("--html", type=_file, metavar="FILE", help="write a page with the table and curves")
    for flag, meaning in [
        ("--metrics", "show only these metrics"),
        ("--min", "for these metrics, lower is better"),
        ("--max", "for these metrics, higher is better"),
    ]:
        add(flag, action="extend", type=names, default=[], metavar="A,B", help=meaning)
    add("--sort", metavar="METRIC[:best]", help="best first, by its final or its best value")
    add("--top", type=int, metavar="N", help="show only the best N rows")
    add(
        "--over",
        action="extend",
        type=names,
        default=[],
        metavar="A,B",
        help="average the runs that differ only in these config values, such as seed",
    )
    parser.epilog = "A metric is named like eval/losses/total, or by a pattern like 'eval/*'."


def compare(args: argparse.Namespace) -> None:
    """Show how runs differ: their status, config values, and final and best metrics."""
    # Imported here so that `--help` need not wait for it.
    from kauldron_lite.comparison import Comparison, print_tables, printable, to_csv, to_html

    try:
        comparison = Comparison(
            args.runs,
            args.metrics,
            args.min,
            args.max,
            sort=args.sort,
            top=args.top,
            over=args.over,
        )
        files = {args.csv: (to_csv, "utf-8-sig"), args.html: (to_html, "utf-8")}
        files.pop(None, None)
        if args.csv and args.html and args.csv.resolve() == args.html.resolve():
            raise UserError(f"--csv and --html are both {args.csv}.")
        for path in files:
            for run in comparison.runs:
                if path.resolve().is_relative_to(pathlib.Path(run.workdir).resolve()):
                    raise UserError(f"{path} is inside the run {run.name}. Write it elsewhere.")
        for path, (render, encoding) in files.items():
            path.write_text(render(comparison), encoding=encoding)
    except (UserError, OSError) as error:
        raise UserError(printable(error)) from None
    print_tables(comparison)
    for path in files:
        print(f"Wrote {path}.")


def _file(text: str) -> pathlib.Path:
    return pathlib.Path(os.path.expanduser(text))
