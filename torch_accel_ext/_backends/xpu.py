"""Intel GPUs."""

import dataclasses
from uuid import UUID

import torch

from .._properties import DeviceProperties
from .module import ModuleBackend


class XpuBackend(ModuleBackend):
    serves = "xpu"
    vendor = "intel"
    visibility_variables = ("ONEAPI_DEVICE_SELECTOR", "ZE_AFFINITY_MASK")
    dynamo_guards_on_current_device = True

    @classmethod
    def runtime_version(cls) -> str | None:
        return torch.version.xpu and f"xpu {torch.version.xpu}"

    def describe(self, index: int) -> DeviceProperties:
        found = super().describe(index)
        if found.uuid is None:
            return found
        # xpu-smi prints the bytes in reverse.
        return dataclasses.replace(found, vendor_id=str(UUID(bytes=found.uuid.bytes[::-1])))
