import csv
import html
import json
import math
import os
import pathlib
import re
import shutil
import socket
import subprocess
import sys
import time

import pytest

from kauldron_lite import cli, konfig
from kauldron_lite.comparison._run import Curve
from tests import toys
from tests.inspect.test_runs import log

with konfig.imports():
    import optax

    from kauldron_lite import kd

MARKUP = "</script><img src=x onerror=alert(1)><!--[bold]:smile:$DATA"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.delenv("FORCE_COLOR", raising=False)


def make_run(path, metrics=None, status=None, **fields):
    """`metrics` holds each tag's values for `eval`, at steps 10, 20 and so on."""
    workdir, rows = pathlib.Path(path), {}
    workdir.mkdir(parents=True)
    for tag, values in (metrics or {}).items():
        for index, value in enumerate(values, start=1):
            rows.setdefault(10 * index, {})[tag] = value
    log(workdir, "eval", rows)
    config = kd.train.Trainer(workdir=path, **fields).to_json()
    facts = {"state": "finished", "step": max(rows, default=0), "host": "node7", "pid": 1}
    facts |= {"updated": time.time(), **(status or {})}
    (workdir / "config.json").write_text(config, encoding="utf-8")
    (workdir / "status.json").write_text(json.dumps(facts, indent=2), encoding="utf-8")
    return workdir


def compare(*args):
    """The columns of the CSV, by title."""
    assert cli.main(["compare", *args, "--csv=out.csv"]) == 0
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        rows = csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)
        return {title: values for title, *values in zip(*rows, strict=True)}


def settings(table):
    return {title: values for title, values in table.items() if title.startswith("cfg.")}


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in pathlib.Path(folder).rglob("*")}


def test_real_runs_built_in_python(capsys):
    for name, lr in ("a", 0.1), ("b", -0.5):
        fields = {"workdir": f"runs/{name}", "num_train_steps": 2, "aux": {"lr": lr}}
        toys.scalar_trainer([1.0, 2.0], **fields).train()
    before = snapshot("runs")
    table = compare("runs", "--html=out.html")
    assert snapshot("runs") == before
    assert (table["run"], table["status"], table["step"]) == (["a", "b"], ["finished"] * 2, [2, 2])
    assert settings(table) == {"cfg.aux.lr": [0.1, -0.5]}
    last = toys.rows(pathlib.Path("runs/a"), "train")[-1]
    assert table["train/losses/total:final"][0] == last["losses/total"]
    assert "Built in Python, so some differences do not show" in capsys.readouterr().out


def test_finding_runs():
    for path in "runs/d", "runs/d/lr=0.1", "runs/d/lr=1e-05", "runs/s10", "runs/s2":
        make_run(path)
    for path in "runs/d/late/evaluated.json", "runs/d/late/.lock_holder", "runs/new/.lock_holder":
        pathlib.Path(path).parent.mkdir(exist_ok=True)
        pathlib.Path(path).touch()
    assert compare("runs")["run"] == ["d", "d/lr=1e-05", "d/lr=0.1", "new", "s2", "s10"]
    assert compare("runs/s10", "runs/s2/", "./runs/s10")["run"] == ["s10", "s2"]


def test_only_settings_that_differ():
    steps = {"clip": optax.clip(1.0), "adam": optax.scale_by_adam()}
    chains = [optax.named_chain(**steps), optax.named_chain(**dict(reversed(steps.items())))]
    make_run("a", seed=1, optimizer=optax.adam(0.1), aux={"x": None, "y": [1], "z": chains[0]})
    make_run("b", seed=1, optimizer=optax.sgd(0.1, momentum=0.9), aux={"x": "None", "y": [1, 2]})
    make_run("c", seed=1, optimizer=optax.adam(0.2), aux={"x": None, "y": [1], "z": chains[1]})
    found = settings(compare("a", "b", "c"))
    assert found.pop("cfg.aux.z") == [
        "optax.named_chain(clip, adam)",
        "",
        "optax.named_chain(adam, clip)",
    ]
    assert {title: x for title, x in found.items() if "aux.z" not in title} == {
        "cfg.aux.x": ["None", "'None'", "None"],
        "cfg.aux.y": ["[1]", "[1, 2]", "[1]"],
        "cfg.optimizer": ["optax.adam", "optax.sgd", "optax.adam"],
        "cfg.optimizer.momentum": ["", 0.9, ""],
        "cfg.optimizer[0]": [0.1, 0.1, 0.2],
    }


def test_long_values_show_where_they_differ(capsys):
    for name in "left", "right":
        make_run(name[0], aux={"path": f"{'data/' * 30}{name}{'/more' * 30}"})
    assert compare("l", "r")["cfg.aux.path"][0] == f"{'data/' * 30}left{'/more' * 30}"
    assert re.search(r"data/left/.*\n.*data/right/", capsys.readouterr().out)


def test_final_and_best_of_runs_in_progress(capsys):
    make_run("a", {"losses/total": [3, -1.5, -1.5, -math.inf, math.nan], "metrics/own": [7]})
    torn = make_run("b", {"losses/total": [math.inf]}, {"state": "running", "step": 0})
    with (torn / "eval/metrics.jsonl").open("ab") as file:
        file.write(b'{"step": 20, "losses/total": 0.')
    make_run("c")
    table = compare(".")
    assert table["step"] == [50, 10, 0]
    assert repr(table["eval/losses/total:final"]) == "[nan, inf, '']"
    assert table["eval/losses/total:min"] == [-1.5, "", ""]
    assert table["eval/losses/total:min_step"] == [20, "", ""]
    assert table["eval/metrics/own:final"] == [7, "", ""]
    out = capsys.readouterr().out
    assert re.search(r"\na +failed +50 +nan +-1.5 @20 +7 @10", out)
    assert "a: It diverged: eval/losses/total ended as nan." in out
    assert "Nothing in a metrics.jsonl yet: c." in out


def test_statuses(capsys):
    here = {"state": "running", "host": socket.gethostname(), "pid": os.getpid()}
    statuses = {
        "running": here,
        "killed": here | {"updated": 1},  # Written before this process, which reuses the number.
        "silent": {"state": "running", "updated": time.time() - 3600},
        "failed": {"state": "error", "error": "ValueError: no data"},
        "stopped": {"state": "stopped"},
        "interrupted": {"state": "interrupted"},
    }
    for name, status in statuses.items():
        make_run(name, status=status)
    for name in "unknown", "eval-only":
        (make_run(name, {"a": [1]}) / "status.json").unlink()
    pathlib.Path("eval-only/source.txt").write_text("/runs/x", encoding="utf-8")
    make_run("elsewhere", status={"state": "running", "updated": time.time() + 3600})
    table = compare(".")
    assert table["status"] == [name.replace("elsewhere", "running") for name in table["run"]]
    assert len(table["run"]) == 9
    assert "failed: ValueError: no data" in capsys.readouterr().out


ACCURACY = {"train_metrics": {"accuracy": kd.metrics.Accuracy()}}
NAME = "eval/metrics/accuracy"
KEEPS_LOWEST = {"checkpointer": kd.ckpts.Checkpointer(best_metric_path=NAME, best_mode="min")}


@pytest.mark.parametrize(
    ("fields", "flags", "best"),
    [
        ({}, [], {}),  # A name alone decides nothing.
        (ACCURACY, [], {"max": 3}),
        *(
            ({"train_metrics": {"accuracy": getattr(kd.metrics, name)()}}, [], {"max": 3})
            for name in ("TopKAccuracy", "F1", "Precision", "Recall")
        ),
        (ACCURACY | {"evals": {"eval": {"metrics": {"accuracy": kd.metrics.Norm()}}}}, [], {}),
        (KEEPS_LOWEST, [], {"min": 1}),
        ({"checkpointer": kd.ckpts.Checkpointer(best_metric_path=NAME)}, [], {"max": 3}),
        ({"callbacks": {"stop": kd.callbacks.EarlyStopping(metric=NAME)}}, [], {"min": 1}),
        (ACCURACY | KEEPS_LOWEST, [], {}),
        (ACCURACY, ["--min=*/accuracy"], {"min": 1}),
        ({}, [f"--max={NAME}"], {"max": 3}),
    ],
)
def test_best_needs_a_direction(fields, flags, best, capsys):
    make_run("a", {"metrics/accuracy": [1, 3, 2]}, **fields)
    table = compare("a", *flags)
    assert {k: table[f"{NAME}:{k}"][0] for k in ("min", "max") if f"{NAME}:{k}" in table} == best
    assert (f"Give --min or --max for: {NAME}" in capsys.readouterr().out) == (not best)


def test_a_narrow_terminal_loses_nothing(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    make_run("a", {f"metrics/m{i}": [1000.5 + i] for i in range(12)} | {"hidden": [1]})
    compare("a", "--metrics=eval/metrics/*")
    tables = capsys.readouterr().out.partition("No best")[0]
    assert max(map(len, tables.splitlines())) <= 40
    assert sorted(re.findall(r"\d+\.5", tables)) == [str(1000.5 + i) for i in range(12)]
    assert "hidden" not in tables


def make_sweep():
    """Rate 3 has the lowest losses, but a seed of it has failed. Rate 4 was pruned."""
    losses = {
        1: [[9, 4], [9, 6], [1, 8]],
        2: [[9, 3], [9, 2], [9, 4]],
        3: [[9, 1], [0]],
        4: [[1.5]],
    }
    ends = {(3, 1): {"state": "error", "error": "NaN"}, (4, 0): {"state": "stopped"}}
    for lr, curves in losses.items():
        for seed, curve in enumerate(curves):
            metrics = {"losses/total": curve} | {f"metrics/m{i}": [i] for i in range(20)}
            fields = {
                "seed": seed,
                "aux": {"lr": lr, "data_seed": seed},
                "optimizer": optax.sgd(lr),
            }
            make_run(f"s/lr={lr},seed={seed}", metrics, ends.get((lr, seed)), **fields)
    pathlib.Path("s/lr=4,seed=0/pruned.txt").touch()


def test_one_row_a_run_with_the_best_first(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    make_sweep()
    table = compare("s", "--sort=eval/losses/total")
    assert table["eval/losses/total:final"] == [1, 2, 3, 4, 4, 6, 8, 1.5, 0]
    assert table["status"] == ["finished"] * 7 + ["pruned", "failed"]
    printed, notes = capsys.readouterr().out.split("\n\n")
    assert len(printed.partition("─\n")[2].splitlines()) == 9
    assert "optimizer" not in printed and "The same as cfg.aux.lr in every run: cfg.opt" in notes
    assert "7 finished, 1 failed, 1 pruned" in notes and "The best is s/lr=3,seed=0" in notes
    top = compare("s", "--sort=*/total:best", "--top=2")
    assert top["run"] == ["lr=1,seed=2", "lr=3,seed=0"]
    assert compare("s", "--max=*/total", "--top=1")["eval/losses/total:final"] == [8]
    assert "The best is s/lr=1,seed=2" in capsys.readouterr().out.splitlines()[-2]


def test_two_sweeps_of_one_config_keep_their_names(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    for name in "before", "after":
        for lr in 1, 2:
            make_run(f"{name}/aux-lr={lr},seed=0", {"losses/total": [lr]}, aux={"lr": lr})
    compare("before", "after")
    assert "\nafter/aux-lr=2,seed=0" in capsys.readouterr().out


def test_the_mean_deviation_and_count_over_seeds(capsys):
    make_sweep()
    table = compare("s", "--over=seed", "--sort=eval/losses/total")
    assert settings(table) == {"cfg.aux.lr": [2, 1, 4, 3], "cfg.optimizer[0]": [2, 1, 4, 3]}
    assert table["status"] == ["finished", "finished", "pruned", "'1 finished, 1 failed"]
    assert [table[f"eval/losses/total:final_{x}"] for x in ("mean", "std", "count")] == [
        [3, 6, "", 1],
        [1, 2, "", ""],
        [3, 3, 0, 1],
    ]
    out = capsys.readouterr().out
    assert re.search(r"\nfinished +20 +3 +2 +3 ±1 ", out) and "The best is aux.lr=2" in out


def test_it_does_not_import_jax(request):
    make_sweep()
    rewind = {"step": 1, "from_step": 2, "skip_batches": 0, "reason": "Asked."}
    record = {"refusals": [], "rewinds": [rewind], "is_rewinding": False}
    pathlib.Path("s/lr=1,seed=0/recovery.json").write_text(json.dumps(record))
    code = "import sys; sys.modules['jax'] = None; from kauldron_lite import cli; exit(cli.main())"
    command = [sys.executable, "-c", code, "compare", "s", "--html=a.html", "--csv=a.csv"]
    env = os.environ | {"PYTHONPATH": str(request.config.rootpath)}
    assert b"Rewound from step 2" in subprocess.check_output(command, env=env)


def test_text_stays_text(capsys):
    make_run("=1+1", {"[red]\x1b[2J": [-2.5]}, {"state": "error", "error": "[/b]\a"}, aux=MARKUP)
    make_run("007", aux="-1")
    make_run("@é", aux=-1)
    table = compare("=1+1", "007", "@é")
    assert table["run"] == ["'=1+1", "'007", "'@é"]
    assert table["cfg.aux"] == [repr(MARKUP), "'-1'", -1]
    assert table[r"eval/[red]\x1b[2J:final"] == [-2.5, "", ""]
    out = capsys.readouterr().out
    assert all(text in out for text in (r"[red]\x1b[2J", r"[/b]\x07", MARKUP[:45]))
    assert not {"\x1b", "\a"} & set(out)


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        (["runs/b"], "no folder runs.b. Did you mean"),
        (["runs/a/eval"], "is not a run"),
        (["runs", "--max=eval/losses/totl"], "matches no metric. Did you mean 'eval/losses/total'"),
        (["runs", "--max=*", "--min=eval/*"], "Both --min and --max"),
        (["runs", "--sort=eval/losses/totl"], "matches no metric"),
        (["runs", "--sort=*"], "matches several"),
        (["runs", "--sort=*/own"], "Add --min=eval/own or --max"),
        (["runs", "--top=0"], "--top must be"),
        (["runs", "--over=sead"], "Did you mean 'seed'"),
        (["runs", "--csv=runs/a/config.json"], "inside the run a"),
        (["runs", "--html=no/out.html"], "No such file.*out.html"),
        (["runs", "--html=out", "--csv=./out"], "both out"),
    ],
)
def test_mistakes(args, complaint, capsys):
    make_run("runs/a", {"losses/total": [1], "own": [1]})
    before = snapshot(".")
    assert cli.main(["compare", *args]) == 1
    assert re.search(complaint, capsys.readouterr().err)
    assert snapshot(".") == before


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("config.json", b'{\n"a": ', "config.json: .*line 2"),
        ("status.json", b'{\n"a": ', "status.json is not JSON.*line 2"),
        ("status.json", b"{}", "status.json lacks"),
        ("eval/metrics.jsonl", b'{"step": 1}\n\0\0\n', "Line 2 of .*metrics.jsonl"),
    ],
)
def test_damaged_files(name, content, complaint, capsys):
    (make_run("a", {"x": [1]}) / name).write_bytes(content)
    assert cli.main(["compare", "a"]) == 1
    assert re.search(complaint, capsys.readouterr().err)


@pytest.mark.parametrize("length", [1, 2, 3, 300, 301, 10_000])
def test_a_long_curve_keeps_its_ends_and_its_line(length):
    line = [(step, 2.0 * step) for step in range(length)]
    points = Curve(line).points
    assert points == line if length <= 300 else len(points) <= 302
    assert (points[0], points[-1]) == (line[0], line[-1])
    assert all(abs(value - 2 * step) <= 1 + 1e-9 for step, value in points)


# Runs after the page's own script: notes what is there, clicks, and notes it again.
VISIT = """<script>
const all = (css, read = (x) => x.textContent) => [...document.querySelectorAll(css)].map(read);
const look = () => ({
  rows: all("tbody tr", (row) => [...row.cells].map((cell) => cell.textContent)),
  best: all(".bold"), titles: all("#charts b"), notes: all("li"), images: all("img"),
  paths: all("#charts figure:first-child path", (path) => path.getAttribute("d")),
  effects: all("#effects figure:first-child path", (path) => path.getAttribute("d")),
  bands: all("#charts figure:first-child polygon", (band) => band.getAttribute("points")),
});
const seen = look();
document.querySelectorAll("th")[6].click();
document.querySelector("label[data-run] input").click();
const pre = document.body.appendChild(document.createElement("pre"));
const clicked = look();
document.querySelector("#over").click();
pre.textContent = JSON.stringify([seen, clicked, look()]);
</script>"""


def test_the_page_in_a_browser(tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed.")
    make_run(
        "a",
        {"losses/total": [5, 3, math.nan]},
        {"state": "error", "error": MARKUP},
        aux="<b>",
        seed=0,
    )
    make_run("b&lt;", {"losses/total": [4, 1, 2], MARKUP: [-1]}, aux=-1, seed=0)
    make_run("c", {"losses/total": [4, 2, 4]}, aux=-1, seed=1)
    compare("a", "b&lt;", "c", "--html=page.html", "--metrics=*/total,eval/<*")
    with open("page.html", "a", encoding="utf-8") as page:
        page.write(VISIT)
    command = [
        *(chromium, "--headless", "--dump-dom", "--disable-gpu", "--no-first-run"),
        *("--disable-background-networking", "--disable-component-update"),
        *("--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"),
        *(["--no-sandbox"] if sys.platform == "linux" and os.geteuid() == 0 else []),
        (tmp_path / "page.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, check=True, encoding="utf-8", timeout=300)
    first, second, averaged = json.loads(html.unescape(re.search("<pre>(.*)</pre>", dom.stdout)[1]))

    assert first["rows"] == [
        ["a", "failed", "30", "'<b>'", "0", "nan", "3 @20", ""],
        ["b&lt;", "finished", "30", "-1", "0", "2", "1 @20", "-1 @10"],
        ["c", "finished", "30", "-1", "1", "4", "2 @20", ""],
    ]
    assert (first["best"], first["images"]) == (["2", "1"], [])
    assert first["titles"] == ["eval/losses/total", f"eval/{MARKUP}"]
    assert first["notes"][0] == f"a: {MARKUP}"
    # Steps 10 to 30 span x from 58 to 420, and losses 5 to 1 span y from 10 to 220.
    assert first["paths"][:2] == [
        "M58,10L239,115M416,6l8,8m0,-8l-8,8",
        "M58,62.5L239,220L420,167.5",
    ]
    # Against `aux`: the failed run is a cross on the worse edge, and 2 and 4 span the axis.
    starts = [path.partition("M")[2].partition("M")[0] for path in first["effects"]]
    assert starts == ["317.5,2l8,8m0,-8l-8,8", "156.5,220V220", "156.5,10V10"]
    assert second["rows"] == [*first["rows"][1:], first["rows"][0]]
    assert second["paths"][0] == "M58,10L239,220L420,150"
    assert averaged["rows"][1][:7] == ["aux=-1", "finished", "30", "2", "-1", "3 ±1.4", "1.5 ±0.71"]
    assert averaged["bands"] == ["58,10 239,220 420,150 420,10 239,150 58,10"]
