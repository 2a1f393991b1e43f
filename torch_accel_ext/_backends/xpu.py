"""Intel GPUs."""

import dataclasses
import re
from typing import ClassVar
from uuid import UUID

from .._properties import DeviceProperties
from .module import ModuleBackend, field


class XpuBackend(ModuleBackend):
    serves = "xpu"
    vendor = "intel"
    runtime = "xpu"
    visibility_variables = ("ONEAPI_DEVICE_SELECTOR", "ZE_AFFINITY_MASK")
    reads = re.compile("SYCL|XPU|^(ZE[A-Z]?|ONEAPI|UR|OCL)_|^NEO")
    dynamo_guards_on_current_device = True
    sources: ClassVar[dict[str, str]] = {
        "compute_units": "gpu_subslice_count",  # As Inductor takes it.
        "shared_memory_per_block": "local_mem_size",
        "l2_cache_size": "last_level_cache_size",
        "is_integrated": "is_integrated_gpu",
    }

    def driver_version(self, index: int) -> str | None:
        return field(self.module.get_device_properties(index), "driver_version", str) or None

    def describe(self, index: int) -> DeviceProperties:
        found = super().describe(index)
        if found.uuid is None:
            return found
        # xpu-smi prints the bytes in reverse.
        return dataclasses.replace(found, vendor_id=str(UUID(bytes=found.uuid.bytes[::-1])))
