"""AMD GPUs, which a ROCm build of torch calls "cuda"."""

import contextlib
import dataclasses
import os
import re
from pathlib import Path
from typing import Any, ClassVar

import torch

from .._properties import DeviceProperties
from .._properties.dtypes import BY_ARCHITECTURE
from .module import field
from .torch_cuda import TorchCudaBackend, kernel_module_version

_OWN_IDS_FROM = 6, 16  # The amdgpu module of ROCm 7.1.


class RocmBackend(TorchCudaBackend):
    vendor = "amd"
    runtime = "hip"
    partitions_may_share_an_id = True
    visibility_variables = ("GPU_DEVICE_ORDINAL", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
    reads = re.compile("CUDA|HIP|ROC|^(HSA|GPU|AMD)_")
    sources: ClassVar[dict[str, str]] = {
        **TorchCudaBackend.sources,
        "shared_memory_per_block": "shared_memory_per_block",
    }

    @classmethod
    def fits_this_build(cls) -> bool:
        return bool(torch.version.hip)

    def driver_version(self, index: int) -> str | None:
        return kernel_module_version("amdgpu")

    def from_torch(self, index: int, found: Any) -> DeviceProperties:
        plain = super().from_torch(index, found)
        if _is_partitioned(plain.pci_bus_id):
            # The kernel's driver gives the UUID. Under an older one it may be the card's too.
            version = re.findall(r"\d+", kernel_module_version("amdgpu") or "")[:2]
            has_own = tuple(map(int, version)) >= _OWN_IDS_FROM
            plain = dataclasses.replace(
                plain, pci_bus_id=None, uuid=plain.uuid if has_own else None
            )
        # The 16 bytes are the ASCII digits that rocminfo prints after "GPU-".
        is_ascii = plain.uuid and re.fullmatch(rb"[0-9a-fA-F]{16}", plain.uuid.bytes)
        return dataclasses.replace(
            plain,
            vendor_id=f"GPU-{is_ascii[0].decode()}" if is_ascii else None,
            architecture=(field(found, "gcnArchName", str) or "").partition(":")[0] or None,
            reported_dtypes=tuple(dict.fromkeys(BY_ARCHITECTURE).items()) if overrides() else None,
        )


def overrides() -> dict[str, str]:
    """The variables that make ROCm report an architecture which a card may not have."""
    names = (name for name in os.environ if name.startswith("HSA_OVERRIDE_GFX_VERSION"))
    return {name: value for name in names if (value := os.environ.get(name, "").strip())}


def _is_partitioned(address: str | None) -> bool:
    """Asks the kernel, since the card's other partitions may be hidden from this process."""
    with contextlib.suppress(OSError):
        mode = Path(f"/sys/bus/pci/devices/{address}/current_compute_partition").read_bytes()
        return mode.strip() in (b"DPX", b"TPX", b"QPX", b"CPX")
    return False
