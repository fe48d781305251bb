import pathlib
import signal
import subprocess

import pytest

from kauldron_lite import _tpus, cli, konfig, launch
from kauldron_lite._errors import UserError
from kauldron_lite.launch import _local
from tests import toys

AWKWARD = "a b 'c' \"d\" $HOME `e` %j \\"


def test_a_point_trains_in_two_processes_with_a_watcher_beside_them(capfd):
    flags = ["--cfg=line.py:watched=true", "--num_processes=2", f"--cfg.aux.note={AWKWARD}"]
    status = cli.main(["launch", *flags, f"--sweep=aux.tag=[{AWKWARD!r}]"])
    printed = capfd.readouterr()
    if "CPU collectives would listen" in printed.err:
        pytest.skip("This machine's name is not on loopback.")
    assert status == 0, printed
    (workdir,) = pathlib.Path("runs/line").iterdir()
    aux = konfig.ConfigDict.from_json((workdir / "config.json").read_text()).aux
    assert aux.note == aux.tag == AWKWARD
    assert (toys.steps(workdir), toys.steps(workdir, "late")) == ([1, 4], [2, 4])
    assert printed.out.count("Finished at step 4") == 1


def test_a_watcher_never_sees_the_marker_of_an_earlier_launch(scripted, notes):
    train = "time.sleep(0.5); marker.unlink(); wait_for('marker'); marker.touch()"
    run = scripted(train, "note(f'marker {marker.exists()}')")
    (run.workdir / "train_complete.txt").touch()
    assert launch.run_here([run], 1) == 0
    assert notes() == ["marker False"]


def test_a_finished_run_is_still_evaluated(scripted, notes):
    run = scripted("note('nothing to train')", "note(os.environ['LEVEL'])", env_vars={"LEVEL": 3})
    (run.workdir / "train_complete.txt").touch()
    assert launch.run_here([run], 1) == 0
    assert notes() == ["nothing to train", "3"]


def test_failures_end_their_own_run_and_not_the_sweep(scripted, notes, capsys):
    patient = "note('watching'); time.sleep(50); note('timed out')"
    runs = [
        scripted("wait_for('watching'); sys.exit(1)", patient, name="failed"),
        scripted("wait_for('blind'); marker.touch()", "note('blind'); sys.exit(1)", name="blind"),
        scripted("note('trained')", name="sound"),
        scripted("sys.exit(0)", "time.sleep(50); note('timed out')", name="at_its_time_limit"),
    ]
    assert launch.run_here(runs, 1) == 1
    assert notes() == ["watching", "blind", "trained"]
    assert (runs[1].workdir / "train_complete.txt").exists()
    summary = ["2 of 4 runs failed:", *(f"  {run.workdir}" for run in runs[:2])]
    assert capsys.readouterr().err.splitlines() == summary


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_each_child_once_and_is_waited_for(number, scripted, notes):
    listen = """
got = []
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: got.append(number))
assert os.getpgrp() != os.getpgid(os.getppid())  # Or a terminal would signal it too.
"""
    end = "\nwhile not got: time.sleep(0.01)\ntime.sleep({})\nnote(got)\nsys.exit(143)"
    train = f"{listen}wait_for('ready'); os.kill(os.getppid(), {int(number)}){end.format(0.3)}"
    run = scripted(train, f"{listen}note('ready'){end.format(0.8)}")
    before = signal.getsignal(number)
    assert launch.run_here([run, scripted("note('started')")], 1) == 128 + number
    assert notes() == ["ready", f"[{int(number)}]", f"[{int(number)}]"]
    assert signal.getsignal(number) is before


def test_processes_share_the_gpus_of_their_node(monkeypatch):
    found = subprocess.CompletedProcess([], 0, stdout="gpu 4\n")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: found)
    shares = _local._shares({}, count=2, node=1, nodes=3, coordinator="127.0.0.1:1")
    assert [list(share.values()) for share in shares] == [
        ["127.0.0.1:1", "6", "2", "0,1"],
        ["127.0.0.1:1", "6", "3", "2,3"],
    ]
    with pytest.raises(UserError, match="3 processes cannot share 4 gpu"):
        _local._shares({}, count=3, node=0, nodes=1, coordinator="")


@pytest.fixture
def tpu(tmp_path, monkeypatch):
    """A machine with four v5e chips, Google's network card, and a libtpu that must not load."""
    for slot, device in enumerate(["0x0042", *["0x0063"] * 4]):
        (folder := tmp_path / "pci" / str(slot)).mkdir(parents=True)
        (folder / "vendor").write_text("0x1ae0\n")
        (folder / "device").write_text(f"{device}\n")
    monkeypatch.setattr(_tpus, "_PCI_DEVICES", tmp_path / "pci")
    (tmp_path / "libtpu.py").write_text("raise SystemExit('libtpu was loaded')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("JAX_PLATFORMS", "JAX_NUM_CPU_DEVICES"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.usefixtures("tpu")
@pytest.mark.parametrize("platforms", ["", "tpu,cpu"])
def test_a_watcher_leaves_the_tpu_to_the_trainer(scripted, notes, capsys, platforms):
    tell = "note([os.environ.get(name) for name in ('JAX_PLATFORMS', 'JAX_NUM_CPU_DEVICES')])"
    train = f"wait_for('4'); {tell}; marker.touch()"
    assert launch.run_here([scripted(train, tell, env_vars={"JAX_PLATFORMS": platforms})], 1) == 0
    assert notes() == ["['cpu', '4']", str([platforms, None])]
    assert "the evaluation job runs on the CPU" in capsys.readouterr().out


@pytest.mark.usefixtures("tpu")
def test_a_tpu_takes_one_process_a_machine(scripted, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)  # Not even to count the devices.
    with pytest.raises(UserError, match="2 processes cannot share a TPU"):
        launch.run_here([scripted("pass")], 2)
    (share,) = _local._shares({}, count=1, node=1, nodes=2, coordinator="127.0.0.1:1")
    assert list(share.values()) == ["127.0.0.1:1", "2", "1"]


@pytest.mark.usefixtures("tpu")
def test_what_counts_as_taking_a_tpu(tmp_path, monkeypatch):
    assert _tpus.takes_tpu({}) and not _tpus.takes_tpu({"JAX_PLATFORMS": "cpu"})
    monkeypatch.setattr(_tpus, "_PCI_DEVICES", tmp_path / "none")
    assert _tpus.takes_tpu({"JAX_PLATFORMS": "tpu"}) and not _tpus.takes_tpu({})


def test_every_chip_that_jax_knows_is_known():
    from jax._src import hardware_utils  # It has no public list.

    assert {int(chip, 16) for chip in hardware_utils._TPU_PCI_DEVICE_IDS} <= set(_tpus._CHIPS)
