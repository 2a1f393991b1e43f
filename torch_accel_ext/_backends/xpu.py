"""Intel GPUs."""

import dataclasses
from uuid import UUID

from .._properties import DeviceProperties
from .module import ModuleBackend


class XpuBackend(ModuleBackend):
    serves = "xpu"
    vendor = "intel"
    runtime = "xpu"
    visibility_variables = ("ONEAPI_DEVICE_SELECTOR", "ZE_AFFINITY_MASK")
    dynamo_guards_on_current_device = True

    def describe(self, index: int) -> DeviceProperties:
        found = super().describe(index)
        if found.uuid is None:
            return found
        # xpu-smi prints the bytes in reverse.
        return dataclasses.replace(found, vendor_id=str(UUID(bytes=found.uuid.bytes[::-1])))
