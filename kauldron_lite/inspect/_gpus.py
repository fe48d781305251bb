"""What XLA must know of an NVIDIA GPU to compile for it without having one."""

from typing import NamedTuple

_KIB, _MIB = 2**10, 2**20


class Gpu(NamedTuple):
    """Sizes are in bytes. A core is a streaming multiprocessor."""

    name: str
    capability: tuple[int, int]
    memory: int
    cores: int
    threads_per_core: int
    fpus_per_core: int
    shared_memory_per_core: int
    l2_cache: int
    gigabytes_per_second: int
    gigahertz: float

    def target_config(self) -> str:
        """XLA's `GpuTargetConfigProto`, as text."""
        major, minor = self.capability
        reserved = _KIB if major >= 8 else 0  # Of each block's shared memory, by CUDA.
        return f"""
            platform_name: "CUDA"
            device_description_str: "{self.name}"
            dnn_version_info {{ major: 9 minor: 8 }}
            runtime_version {{ major: 12 minor: 8 }}
            gpu_device_info {{
                driver_version: "12.8.0"
                cuda_compute_capability {{ major: {major} minor: {minor} }}
                device_memory_size: {self.memory}
                memory_bandwidth: {self.gigabytes_per_second * 10**9}
                l2_cache_size: {self.l2_cache}
                clock_rate_ghz: {self.gigahertz}
                core_count: {self.cores}
                fpus_per_core: {self.fpus_per_core}
                threads_per_core_limit: {self.threads_per_core}
                threads_per_block_limit: 1024
                threads_per_warp: 32
                shared_memory_per_core: {self.shared_memory_per_core}
                shared_memory_per_block_optin: {self.shared_memory_per_core - reserved}
                shared_memory_per_block: {48 * _KIB}
                registers_per_core_limit: 65536
                registers_per_block_limit: 65536
                block_dim_limit_x: {2**31 - 1}
                block_dim_limit_y: 65535
                block_dim_limit_z: 65535
            }}
        """


GPUS = {
    "t4": Gpu("T4", (7, 5), 15_095 * _MIB, 40, 1024, 64, 64 * _KIB, 4 * _MIB, 320, 1.59),
    "a100": Gpu("A100", (8, 0), 40_440 * _MIB, 108, 2048, 64, 164 * _KIB, 40 * _MIB, 1555, 1.41),
    "h100": Gpu("H100", (9, 0), 81_000 * _MIB, 132, 2048, 128, 228 * _KIB, 50 * _MIB, 3352, 1.98),
}
