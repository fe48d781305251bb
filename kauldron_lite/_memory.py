"""Giving freed memory back to the system."""

import ctypes
import sys


def release_free_memory() -> None:
    """glibc keeps much of what other threads have freed, as in compiling, saving or restoring."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
