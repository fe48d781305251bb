import pathlib
import shlex

import pytest

from kauldron_lite import cli, konfig, launch
from kauldron_lite.cli._config_flags import resolve_trainer
from kauldron_lite.launch._sweep import name_of

SEARCH = ["--trials=2", "--min=train/losses/total"]


def plan(*sweeps, **overrides):
    return launch.plan("line.py", overrides, sweeps, resolve_trainer)


def names(*sweeps):
    return [run.workdir.name for run in plan(*sweeps)]


def test_without_a_sweep_the_run_is_that_of_train():
    (run,) = plan(seed="3")
    assert (run.workdir.parts, run.watch) == (("runs", "line"), None)
    assert run.train[3:] == ["--cfg=line.py", "--cfg.seed=3"]


def test_functions_and_lists_combine():
    assert names("") == ["aux-lr=0.5", "aux-lr=0.25"]
    assert names("seed=[1, 2]", "aux.tag=[big]") == ["aux-tag=big,seed=1", "aux-tag=big,seed=2"]
    assert names("*") == names(",optimizer") == names("optimizer", "")
    assert len(set(names("*", "seed=[1, 2, 3]"))) == 6


def test_a_flag_that_undoes_a_sweep_is_warned_of(caplog):
    plan("", "__args__.noisy=[0, 1]"), plan("seed=[1, 11]")
    assert not caplog.text
    plan("", **{"**.lr": "0.1"})
    assert "The points aux-lr=0.5 and aux-lr=0.25 have the same config" in caplog.text


def test_a_name_depends_on_its_point_alone():
    assert names("aux.lr=[1, 0.25, 0.5]")[:0:-1] == names("")
    assert name_of({"a": 1, "b": "x y"}) == name_of({"b": "x y", "a": 1})


def test_names_neither_escape_nor_collide():
    values = [1, 1.0, "1", True, "true", "True", None, "none", "a", "A", "a.", "a b", "a_b", "é"]
    values += ["", "..", "../..", "/", "\\", "\n", "1,b=2", [1], (1,), "x" * 300, "x" * 301]
    points = [{}, {"..": ".."}, {"a": 1, "b": 2}, *({"a": value} for value in values)]
    points += [{"aux.lr": 1}, {"NUL.a": 1}, {"com1.a": 1}]
    found = [name_of(point) for point in points]
    assert len({name.lower() for name in found}) == len(points)
    for name in found:
        assert pathlib.PureWindowsPath(name).name == name
        assert name.partition(".")[0].lower() not in ("aux", "nul", "com1")  # Windows' devices.
        assert name.isascii() and name.isprintable() and len(name) < 120 and name[-1] != "."


def test_the_printed_command_builds_the_point(capsys, monkeypatch):
    flags = ["--sweep=optimizer", "--sweep=num_train_steps=[1e1]", "--cfg.optimizer.b1=0.75"]
    flags += ["--cfg.workdir=my $work", "--cfg.xm_job.priority=200", "--dry_run"]
    assert cli.main(["launch", "--cfg=line.py", *flags]) == 0
    _, workdir, train, watch, idle = capsys.readouterr().out.splitlines()
    assert watch.endswith("--eval_names=late --timeout=inf")
    assert idle == "  no effect: xm_job.priority"
    assert not pathlib.Path("my $work").exists()

    trained = []
    monkeypatch.setattr("kauldron_lite.train.Trainer.train", lambda self: trained.append(self))
    assert cli.main(["train", *shlex.split(train)[4:]]) == 0
    (trainer,) = trained
    assert (str(trainer.workdir), trainer.workdir.parent.name) == (workdir, "my $work")
    assert (repr(trainer.num_train_steps), list(trainer.evals)) == ("10", ["late"])
    assert repr(konfig.ConfigDict(trainer.raw_cfg.optimizer)) == (
        "optax.adam(learning_rate=0.5, b1=0.75)"
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sweep=optimiser"], "Did you mean 'sweep_optimizer'"),
        (["--sweep=seed=[0, -1]"], "The point seed=-1: "),
        (["--sweep=aux.lrr=[1]"], "Did you mean 'cfg.aux.lr'?"),
        (["--sweep=seed=1,2"], "Write a list"),
        (["--sweep=seed=[]"], "has no points"),
        (["--sweep=seed=[1, 1]"], "the point seed=1 twice"),
        (["--sweep", "--sweep=aux.lr=[1]"], "Two of the sweeps set aux.lr"),
        (["--sweep", "--cfg.aux.lr=1"], "cannot set aux.lr"),
        (["--sweep=workdir=[a]"], "cannot set workdir"),
        (["--sweep=endless"], "more than 10000 points"),
        (["--sweep=bare"], "yields dicts"),
        (["--sweep=code"], "cannot be lambdas"),
        (["--cfg.workdir=None"], "needs a workdir"),
        (["--cfg.xm_job.minutes=1"], "xm_job.minutes must be"),
        (["--sweep", "--workers=2", "--num_processes=2"], "one process each"),
        (["--sweep=optimizer", "--workers=2", "--slurm", "--points_per_job=2"], "one process each"),
        (["--sweep", "--workers=2", "--slurm"], "Give --points_per_job as many"),
        (["--points_per_job=2"], "no effect without --slurm"),
        (["--slurm", "--points_per_job=2", "--cfg.xm_job.nodes=2"], "jobs of one node"),
        (["--trials=2"], "no effect without --search"),
        (["--search=aux.lr=log(0.1, 1)", "--trials=2"], "either --min"),
        ([*SEARCH, "--search=aux.lr=log(0.1, 1)", "--sweep"], "not both"),
        (
            [*SEARCH, "--search=aux.lr=log(0.1, 1)", "--min=train/losses/totl"],
            "mean 'train/losses/total",
        ),
        ([*SEARCH, "--search=aux.lrr=log(0.1, 1)"], "Did you mean 'cfg.aux.lr'?"),
        ([*SEARCH, "--search=aux.lr=log(1, 1)"], "is empty"),
        ([*SEARCH, "--search=aux.lr=[]"], "is empty"),
        ([*SEARCH, "--search=aux.lr=log(0, 1)"], "above 0"),
        ([*SEARCH, "--search=aux.lr=uniform(0, 1e999)"], "Cannot read the range"),
        ([*SEARCH, "--search=seed=int(0.5, 2)"], "Cannot read the range"),
        ([*SEARCH, "--search=seed=int(-1, 2)"], "The point seed=-1: "),
        (["--num_processes=0"], "--num_processes must be"),
        (["--slurm", "--cfg.xm_job.platform=jf=2x2"], "xm_job.platform is like"),
        (["--slurm", "--cfg.xm_job.partition=a\nb"], "one line of text"),
        (["--slurm", "--cfg.xm_job.sbatch={'job_name': 'a'}"], "cannot set job-name"),
        (["--slurm", "--slurm_logs=50%"], "would misread"),
    ],
)
def test_a_mistake_shows_before_anything_starts(flags, message, capsys, monkeypatch):
    with open("line.py", "a") as file:
        file.write("import itertools\n")
        file.write("def sweep_endless(): return ({'seed': n} for n in itertools.count())\n")
        file.write("def sweep_bare(): yield 1\n")
        file.write("def sweep_code(): yield {'aux.tag': lambda: 1}\n")
    monkeypatch.delattr("subprocess.Popen")
    assert cli.main(["launch", "--cfg=line.py", *flags]) == 1
    assert message in capsys.readouterr().err
    assert not pathlib.Path("runs").exists()
