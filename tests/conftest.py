import gc
import shutil
import subprocess
import sys

import hypothesis
import jax
import pytest

# The same examples in every run, however slow the machine is.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


def pytest_make_parametrize_id(val, argname):
    """Keeps bytes out of ids. An archive's hold the time, and xdist's workers must agree on ids."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture
def compiled():
    """The names of the programs that XLA compiles in a test, which starts with none at hand."""
    names = []

    def listen(event, _seconds, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """A file system of 1 MB.

    When one write fails, Orbax abandons the others and closes their event loop. What they leave
    behind is collected here, so that it cannot fail a later test.
    """
    (folder := tmp_path / "disk").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("needs permission to mount a tmpfs")
    monkeypatch.setattr(sys, "unraisablehook", sys.__unraisablehook__)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)
    gc.collect()
