"""Intel GPUs."""

import dataclasses
import re
from typing import Any, ClassVar
from uuid import UUID

from .._properties import DeviceProperties
from .module import ModuleBackend, field

# A device has a type if any of these flags in torch's properties is set.
_FLAGS = {
    "float16": ("has_fp16",),
    "bfloat16": ("has_bfloat16_conversions", "has_subgroup_matrix_multiply_accumulate"),
    "float64": ("has_fp64",),
}


def reported_dtypes(found: object) -> tuple[tuple[str, bool], ...] | None:
    flags = {dtype: {field(found, name, bool) for name in names} for dtype, names in _FLAGS.items()}
    return tuple((dtype, True in seen) for dtype, seen in flags.items() if seen != {None}) or None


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

    def from_sources(self, found: object) -> dict[str, Any]:
        return {**super().from_sources(found), "reported_dtypes": reported_dtypes(found)}

    def describe(self, index: int) -> DeviceProperties:
        found = super().describe(index)
        if found.uuid is None:
            return found
        # xpu-smi prints the bytes in reverse.
        return dataclasses.replace(found, vendor_id=str(UUID(bytes=found.uuid.bytes[::-1])))
