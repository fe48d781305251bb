"""Runs configs and libraries that import Kauldron, unedited and without Kauldron."""

from kauldron_lite.compat._install import install

__all__ = ["install"]
