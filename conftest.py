"""Gives the tests, and the examples in docstrings, eight CPU devices and no cache on disk.

They use an accelerator only if JAX_PLATFORMS names one, as it does under `make gpu-check`.
"""

import gc
import os
import signal

import jax

# The variables are for the commands that tests start.
jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))
jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", 8)))
jax.config.update("jax_enable_compilation_cache", False)
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
# Tests spend most of their time compiling, and this halves it. With XLA_FLAGS set, even to nothing,
# they compile as users do. XLA aborts at an unknown flag, and later releases lack the last one.
_QUICKLY = ["--xla_backend_optimization_level=1", "--xla_cpu_parallel_codegen_split_count=1"]
_QUICKLY += ["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11))
if os.environ["JAX_PLATFORMS"] == "cpu":
    os.environ.setdefault("XLA_FLAGS", " ".join(_QUICKLY))
gc.set_threshold(50_000)  # Tracing makes many objects that live long.
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` would have it ignored.
