"""A functional JAX/Flax trainer. Start with `from kauldron_lite import kd, konfig`."""

__version__ = "0.2.0"
