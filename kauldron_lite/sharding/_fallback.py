"""Noticing that JAX has fallen back to the CPU on a machine with an accelerator."""

import logging
import os
import pathlib

import jax

from kauldron_lite._tpus import count_tpu_chips
from kauldron_lite.sharding._strategy import ShardingStrategy

_log = logging.getLogger(__name__)
_ROOT = pathlib.Path("/")
_NVIDIA_FILES = ("dev/nvidia[0-9]*", "usr/lib/wsl/lib/nvidia-smi")  # Linux, and WSL.


def warn_of_cpu_fallback(strategy: ShardingStrategy) -> None:
    """Warns if a run is on the CPU beside a GPU or a TPU, unless the user has asked for that."""
    is_chosen = strategy.devices == "cpu" or jax.config.values["jax_platforms"] == "cpu"
    if is_chosen or jax.default_backend() != "cpu":
        return
    if _has_nvidia_gpu():
        accelerator, extra, platform = "an NVIDIA GPU", "cuda12", "cuda"
    elif count_tpu_chips():
        accelerator, extra, platform = "a TPU", "tpu", "tpu"
    else:
        return
    _log.warning(
        f"This run is on the CPU, though the machine has {accelerator}. To use it, run: "
        f"pip install 'jax[{extra}]=={jax.__version__}'. If that changes nothing, set "
        f"JAX_PLATFORMS={platform} to see why. JAX_PLATFORMS=cpu silences this."
    )


def _has_nvidia_gpu() -> bool:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(any(_ROOT.glob(pattern)) for pattern in _NVIDIA_FILES)
