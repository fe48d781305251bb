import os
import pathlib
import shlex

import pytest

from kauldron_lite import cli, kd, launch
from kauldron_lite._errors import UserError
from kauldron_lite.cli._config_flags import resolve_trainer
from kauldron_lite.comparison import Comparison
from kauldron_lite.launch._points import Outcome
from kauldron_lite.launch._ranges import read_flags
from kauldron_lite.launch._search import Search
from tests.launch.points import CFG, results, saves

pytest.importorskip("optuna")
LOSS = "eval/losses/total"


@pytest.mark.skipif(os.name != "posix", reason="Windows has no workers.")
def test_a_search_prunes_and_prints_the_command_of_its_best_point(capfd, monkeypatch):
    monkeypatch.setattr("kauldron_lite.cli._config_flags._cache_compilations", lambda: None)
    flags = [f"--cfg={CFG}", "--search=aux.lr=log(1e-3, 0.5)", f"--min={LOSS}", "--trials=7"]
    assert cli.main(["launch", *flags]) == 0
    command = capfd.readouterr().out.splitlines()[-1].removeprefix("To train it: kauldron-lite ")
    best, *others = (row.runs[0] for row in Comparison(["runs/line"], sort=LOSS).rows)
    assert {(run.status, run.step) for run in others} == {("finished", 4), ("pruned", 2)}
    assert cli.main(shlex.split(command)) == 0
    assert results(f"runs/line_best/{best.name}") == results(best.workdir)

    count = len(saves())  # The same study, from Python, with one more trial.
    table = kd.launch.search(CFG, {"aux.lr": "log(1e-3, 0.5)"}, trials=8, minimize=LOSS)
    assert len(table) == 8 and len({name for _, name, _ in saves()[count:]}) == 1
    finished = table[table["status"] == "finished"]
    assert table[LOSS][0] == finished[LOSS].min() and 1e-3 <= table["aux.lr"][0] <= 0.5


def search(*ranges, trials, **overrides):
    planner = launch.Planner(CFG, overrides, resolve_trainer)
    return Search(planner, read_flags(ranges), launch.Goal(trials=trials, minimize=LOSS))


def drive(found, dies_at=None):
    """Tells each point's result in closed form. Above a rate of 0.3 it diverges, from far below."""
    names = []
    with found.opened():
        for run in found:
            names.append(run.workdir.name)
            if len(names) == dies_at:
                break
            lr = float(run.point["aux.lr"])
            status, loss = ("failed", -1.0) if lr > 0.3 else ("finished", abs(lr - 0.1))
            found.conclude(Outcome(run, status, finals={LOSS: loss}))
    return names


def test_a_killed_search_makes_the_choices_of_a_whole_one():
    ranges = "aux.lr=uniform(0, 1)", "seed=logint(1, 9)", "aux.tag=[a, 'b c']"
    expected = drive(whole := search(*ranges, trials=8, workdir="whole"))
    assert "failed" in {x.status for x in whole.outcomes}
    assert float(whole.report().run.point["aux.lr"]) <= 0.3

    assert drive(search(*ranges, trials=8), dies_at=7) == expected[:7]
    with open("runs/line/study.jsonl", "a") as file:
        file.write('{"op_code":')
    assert drive(search(*ranges, trials=8)) == expected


def test_a_study_is_for_one_launcher_and_one_search():
    first = "aux.lr=uniform(0, 0.2)"
    drive(search("aux.lr=uniform(0.5, 1)", trials=1))  # With no result, it is not in the way.
    drive(search(first, trials=1))
    journal = pathlib.Path("runs/line/study.jsonl").read_bytes()
    with search(first, trials=2).opened(), pytest.raises(UserError, match="Another launch"):
        drive(search(first, trials=2))
    with pytest.raises(UserError, match=r"uniform\(0.0, 0.2\)' -> 'uniform\(0.0, 0.3\)"):
        drive(search("aux.lr=uniform(0, 0.3)", trials=2))
    with pytest.raises(UserError, match="num_train_steps: 4 -> 5"):
        drive(search(first, trials=2, num_train_steps="5"))
    assert pathlib.Path("runs/line/study.jsonl").read_bytes().startswith(journal)


def test_a_narrow_range_keeps_enough_digits():
    names = drive(search("aux.lr=uniform(0.2999, 0.29999)", trials=4))
    assert len(set(names)) == 4 and all(len(name) <= len("aux-lr=0.2999123") for name in names)


def test_a_pair_of_numbers_is_neither_a_range_nor_choices():
    with pytest.raises(UserError, match=r"'log\(0.1, 1\)', or the list \[0.1, 1\]"):
        kd.launch.search(CFG, {"aux.lr": (0.1, 1)}, trials=2, minimize=LOSS)
