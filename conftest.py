"""Gives the tests, and the examples in docstrings, eight CPU devices and no cache on disk.

They use an accelerator only if JAX_PLATFORMS names one, as it does under `make gpu-check`.
"""

import os
import signal

import jax

# The variables are for the commands that tests start.
jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))
jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", 8)))
jax.config.update("jax_enable_compilation_cache", False)
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` would have it ignored.
