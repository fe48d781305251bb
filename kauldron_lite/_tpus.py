"""What can be told of this machine's TPU without loading libtpu, which would claim it."""

import importlib.util
import pathlib
from collections.abc import Mapping

_PCI_DEVICES = pathlib.Path("/sys/bus/pci/devices")
_GOOGLE = 0x1AE0  # As a PCI vendor. It also makes the network cards and disks of its cloud.
_CHIPS = (0x27, 0x56, 0x5E, 0x62, 0x63, 0x6F, 0x76, 0x7C, 0x83)


def count_tpu_chips() -> int:
    """How many are attached."""
    return sum(
        int(vendor.read_text(), 16) == _GOOGLE
        and int(vendor.with_name("device").read_text(), 16) in _CHIPS
        for vendor in _PCI_DEVICES.glob("*/vendor")
    )


def takes_tpu(env: Mapping[str, str]) -> bool:
    """Whether JAX would claim a TPU in a process of this Python with these variables."""
    if platforms := env.get("JAX_PLATFORMS"):
        return "tpu" in platforms.split(",")
    has_library = "TPU_LIBRARY_PATH" in env or importlib.util.find_spec("libtpu") is not None
    return has_library and count_tpu_chips() > 0
