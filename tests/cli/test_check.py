"""`check --compile`, as a user calls it."""

import pathlib
import re
import subprocess
import sys
import types

import psutil
import pytest

from kauldron_lite import cli
from kauldron_lite.inspect import _targets

CHECK = ["check", f"--cfg={pathlib.Path(__file__).parents[2] / 'configs' / 'digits.py'}"]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(_targets.os, "environ", dict(_targets.os.environ))


def test_it_makes_its_own_devices_and_writes_nothing(tmp_path):
    script = f"from kauldron_lite import cli; exit(cli.main({[*CHECK, '--compile=cpu:4']}))"
    env = _targets.os.environ | {"XDG_CACHE_HOME": "cache", "JAX_ENABLE_COMPILATION_CACHE": "true"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    for line in (
        r"Compiling for cpu:4: 4 x cpu",
        r"Weights +\| +37.54 KiB",
        r"Optimizer state +\| +75.09 KiB",
        r"Temporaries +\| +[\d.]+ KiB",
        r"all-reduce +\|",
        r"FLOPs a step: 2.59e\+06",
        r"It fits",
    ):
        assert re.search(f"^{line}", printed, re.MULTILINE), line
    assert not list(tmp_path.iterdir())


def test_a_step_that_does_not_fit_this_machine_is_an_error(monkeypatch, capsys):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(total=2**21))
    assert cli.main([*CHECK, "--compile"]) == 1
    printed = capsys.readouterr()
    assert re.search(r"Available +\| +256.00 KiB", printed.out)
    assert "It fits" not in printed.out and "No problem" not in printed.out
    assert re.match(r"error: The step does not fit: each device is [\d.]+ KiB short", printed.err)
    assert all(x in printed.err for x in ("microbatches", "FSDP", "remat"))


@pytest.mark.parametrize("name", ["v9:2x2", "v5e", "v5e:2x2x2", "h100:0", "t4:2x2", ""])
def test_an_unknown_target_lists_the_known_ones(name, capsys):
    assert cli.main([*CHECK, f"--compile={name}"]) == 1
    error = capsys.readouterr().err
    assert error.startswith(f"error: There is no target {name!r}.")
    assert all(known in error for known in ("v5e:2x2", "h100", "t4", "cpu:4"))


@pytest.mark.parametrize(("name", "extra"), [("v5e:2x2", "tpu"), ("t4", "cuda")])
def test_a_missing_plugin_names_its_extra(name, extra, monkeypatch, capsys):
    for package in ("libtpu", "jax_cuda12_plugin", "jax_cuda13_plugin"):
        monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delenv("TPU_LIBRARY_PATH", raising=False)
    assert cli.main([*CHECK, f"--compile={name}"]) == 1
    assert re.search(rf"pip install '\S+\[{extra}\]'", capsys.readouterr().err)
