"""The warning of a fall back to the CPU, on a made-up /dev and /sys."""

import jax
import pytest

from kauldron_lite import _tpus
from kauldron_lite.sharding import ShardingStrategy, _fallback, warn_of_cpu_fallback

GPU = {"dev/nvidia3": ""}


def pci(vendor, device):
    folder = "sys/bus/pci/devices/0"
    return {f"{folder}/vendor": f"{vendor}\n", f"{folder}/device": f"{device}\n"}


@pytest.fixture
def warning_on(tmp_path, monkeypatch, caplog):
    def warning_on(files, platforms=None, **strategy):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        jax.config.update("jax_platforms", platforms)
        warn_of_cpu_fallback(ShardingStrategy(**strategy))
        return caplog.text

    assert jax.default_backend() == "cpu"  # It stays so, whatever the setting becomes.
    monkeypatch.setattr(_fallback, "_ROOT", tmp_path)
    monkeypatch.setattr(_tpus, "_PCI_DEVICES", tmp_path / "sys/bus/pci/devices")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    before = jax.config.jax_platforms
    yield warning_on
    jax.config.update("jax_platforms", before)


@pytest.mark.parametrize(
    ("files", "extra"),
    [
        (GPU, "cuda12"),
        ({"usr/lib/wsl/lib/nvidia-smi": ""}, "cuda12"),
        (pci("0x1ae0", "0x0063"), "tpu"),
    ],
)
def test_it_gives_the_command_that_mends_it(warning_on, files, extra):
    assert f"pip install 'jax[{extra}]=={jax.__version__}'" in warning_on(files)


@pytest.mark.parametrize(
    "files", [{}, {"dev/nvidiactl": ""}, pci("0x1ae0", "0x0042"), pci("0x8086", "0x0063")]
)
def test_other_hardware_is_no_accelerator(warning_on, files):
    assert not warning_on(files)


def test_it_is_silent_if_the_cpu_was_asked_for(warning_on, monkeypatch):
    assert not warning_on(GPU, platforms="cpu")
    assert not warning_on(GPU, devices="cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not warning_on(GPU)
