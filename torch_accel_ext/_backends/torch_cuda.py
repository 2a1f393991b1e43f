"""Whatever answers to `torch.cuda`, from torch's own properties: ROCm, or another vendor's fork."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import torch

from .._properties import DeviceProperties
from .._support.text import clean
from .module import ModuleBackend, field, read_uuid


class TorchCudaBackend(ModuleBackend):
    serves = "cuda"
    dynamo_guards_on_current_device = True
    sources: ClassVar[dict[str, str]] = {
        "total_memory": "total_memory",
        "compute_units": "multi_processor_count",
        "warp_size": "warp_size",
        "shared_memory_per_block": "shared_memory_per_block_optin",
        "l2_cache_size": "L2_cache_size",
        "is_integrated": "is_integrated",
    }

    def index_reader(self) -> Callable[[], int]:
        return torch.cuda.current_device

    def _count(self) -> int:
        # The public function may parse the visibility variables itself, and get them wrong.
        return int(getattr(torch._C, "_cuda_getDeviceCount", int)() or torch.cuda.device_count())

    def count_without_starting(self, timeout: float) -> int:
        return len(self.list_without_starting(timeout))

    def describe(self, index: int) -> DeviceProperties:
        """An identifier that two devices show is that of their card, and so neither's own."""
        found = self.from_torch(index, self.module.get_device_properties(index))
        uuid, address = found.uuid, found.pci_bus_id
        for other in set(range(self._count())) - {index}:
            with contextlib.suppress(Exception):  # That device's own query will report it.
                neighbour = self.from_torch(other, self.module.get_device_properties(other))
                if neighbour.uuid == uuid:
                    found = dataclasses.replace(found, uuid=None, vendor_id=None)
                if neighbour.pci_bus_id == address:
                    found = dataclasses.replace(found, pci_bus_id=None)
        return found

    def from_torch(self, index: int, found: Any) -> DeviceProperties:
        address = [field(found, f"pci_{part}_id", int) for part in ("domain", "bus", "device")]
        capability = field(found, "major", int), field(found, "minor", int)
        return DeviceProperties(
            device=self.device(index),
            name=clean(found.name),
            uuid=read_uuid(field(found, "uuid", object)),
            # torch gives no PCI function. A whole card's is 0.
            pci_bus_id=None if None in address else "{:04x}:{:02x}:{:02x}.0".format(*address),
            capability=None if None in capability else capability,
            **self.from_sources(found),
        )


def kernel_module_version(name: str) -> str | None:
    with contextlib.suppress(OSError):
        return clean(Path("/sys/module", name, "version").read_bytes()) or None
    return None
