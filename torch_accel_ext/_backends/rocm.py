"""AMD GPUs, which a ROCm build of torch calls "cuda"."""

import re
from typing import ClassVar

from .._properties import DeviceProperties
from .module import ModuleBackend, field, read_uuid

_NO_UUID = b"XX".ljust(16, b"\0")


class RocmBackend(ModuleBackend):
    serves = "cuda"
    vendor = "amd"
    runtime = "hip"
    visibility_variables = ("GPU_DEVICE_ORDINAL", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
    dynamo_guards_on_current_device = True
    sources: ClassVar[dict[str, str]] = {
        "compute_units": "multi_processor_count",
        "warp_size": "warp_size",
        "shared_memory_per_block": "shared_memory_per_block",
        "l2_cache_size": "L2_cache_size",
        "is_integrated": "is_integrated",
    }

    def describe(self, index: int) -> DeviceProperties:
        found = self.module.get_device_properties(index)
        uuid = read_uuid(field(found, "uuid", object))
        if uuid and uuid.bytes == _NO_UUID:
            uuid = None
        # The 16 bytes are the ASCII digits that rocminfo prints after "GPU-".
        is_ascii = uuid and re.fullmatch(rb"[0-9a-fA-F]{16}", uuid.bytes)
        address = tuple(field(found, f"pci_{part}_id", int) for part in ("domain", "bus", "device"))
        capability = field(found, "major", int), field(found, "minor", int)
        return DeviceProperties(
            device=self.device(index),
            name=found.name,
            uuid=uuid,
            vendor_id=f"GPU-{is_ascii[0].decode()}" if is_ascii else None,
            pci_bus_id=None if None in address else "{:04x}:{:02x}:{:02x}.0".format(*address),
            total_memory=field(found, "total_memory", int),
            architecture=(field(found, "gcnArchName", str) or "").partition(":")[0] or None,
            capability=None if None in capability else capability,
            **self.from_sources(found),
        )
