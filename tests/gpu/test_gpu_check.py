"""The logic of `make gpu-check`, on the CPU."""

import pathlib
import re

import pytest

from benchmarks import gpu_check

ROOT = pathlib.Path(__file__).parents[2]
EXAMPLES = """
import os, pytest

def test_good():
    assert os.environ["JAX_DEFAULT_MATMUL_PRECISION"] == "highest"
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "2"

def test_idle():
    pytest.skip("needs Ampere")

def test_bad():
    assert 1 + 1 == 3
"""


@pytest.fixture(autouse=True)
def rehearsing(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")


def table(printed):
    """The check, result and detail of each row."""
    lines = [line for line in printed.splitlines() if line.startswith("|")][2:]
    return [[line.split("|")[i].strip() for i in (1, 2, 4)] for line in lines]


def test_the_tests_that_it_names_exist_and_none_of_its_own_is_left_out():
    named = {name.partition("[")[0] for names in gpu_check.TESTS.values() for name in names}
    files = {name.partition("::")[0] for name in named}
    found = {
        f"{file}::{name}"
        for file in files
        for name in re.findall(r"^def (test_\w+)", (ROOT / file).read_text(), re.MULTILINE)
    }
    assert {name for name in found if name.startswith("tests/gpu/")} <= named <= found


def test_a_failure_is_shown_and_the_rest_still_runs(tmp_path, monkeypatch, capsys):
    (file := tmp_path / "examples.py").write_text(EXAMPLES)
    tests = {"bad": [f"{file}::test_bad"], "good": [f"{file}::test_good", f"{file}::test_idle"]}
    monkeypatch.setattr(gpu_check, "TESTS", tests)
    monkeypatch.setattr(gpu_check, "SPEEDS", ["tiny", "gpt2"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # To be quick.
    with pytest.raises(SystemExit, match=r"benchmarks\.gpu_check bad$"):
        gpu_check.main([])
    printed = capsys.readouterr().out
    bad, good, ours, by_hand, large = table(printed)
    assert bad == ["bad", "FAILED", "1 failed"]
    assert good == ["good", "ok", "1 passed, 1 skipped; needs Ampere"]
    assert ours[:2] == ["Tiny MLP: ours", "ok"]
    assert re.fullmatch(r"[\d,.]+ steps/s ±\d+% \(ours is [\d.]+x\) >= 2: \w+", by_hand[2])
    assert large == ["GPT-2 124M", "skipped", "not measured on this device"]
    assert "assert 1 + 1 == 3" in printed.replace("(1 + 1)", "1 + 1").partition("--- bad ---")[2]


@pytest.mark.parametrize("part", [gpu_check.run_tests, gpu_check.run_speed])
def test_what_the_deadline_cuts_off_has_failed(part):
    rows, _ = part("export", gpu_check.environment(), deadline=0)
    assert rows == [("export", "FAILED", "out of time")]


@pytest.mark.parametrize("answer", [(1, "RuntimeError: no backend\n"), (0, "cpu, JAX 1\n")])
def test_without_a_gpu_it_does_not_pass_on_the_cpu(answer, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setattr(gpu_check, "run", lambda *_: answer)
    with pytest.raises(SystemExit, match="JAX finds no NVIDIA GPU"):
        gpu_check.main([])


@pytest.mark.parametrize(
    ("output", "result"), [("RESOURCE_EXHAUSTED: Out of memory", "skipped"), ("KeyError", "FAILED")]
)
def test_only_a_lack_of_memory_excuses_a_benchmark(output, result, monkeypatch):
    monkeypatch.setattr(gpu_check, "run", lambda *_: (1, output))
    (row,), _ = gpu_check.run_speed("gpt2", {}, deadline=0)
    assert row.result == result
