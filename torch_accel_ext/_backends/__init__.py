"""Chooses the backend for a device type. A new backend is a file and a line in `_BUILT_IN`."""

import torch

from .base import Backend
from .cpu import CpuBackend
from .cuda import CudaBackend
from .module import ModuleBackend
from .mps import MpsBackend
from .registered import RegisteredBackend, registrations
from .rocm import RocmBackend
from .xla import XlaBackend
from .xpu import XpuBackend

_BUILT_IN: dict[str, type[Backend]] = {
    "cpu": CpuBackend,
    "cuda": CudaBackend,
    "mps": MpsBackend,
    "xla": XlaBackend,
    "xpu": XpuBackend,
}


def built_in(device_type: torch.device) -> Backend:
    """The backend that answers unless the user has registered one."""
    if device_type.type == "cuda" and torch.version.hip:
        return RocmBackend(device_type)
    return _BUILT_IN.get(device_type.type, ModuleBackend)(device_type)


def find(device_type: torch.device) -> Backend | None:
    """The backend that answers for a type, or None if this process has none."""
    backend = built_in(device_type)
    present = backend if backend.is_present() else None
    if device_type in registrations:
        return RegisteredBackend(device_type, present)
    return present


def present_types() -> list[str]:
    candidates = {*map(torch.device, _BUILT_IN), *registrations}
    if accelerator := torch.accelerator.current_accelerator():
        candidates.add(accelerator)
    return sorted(device_type.type for device_type in candidates if find(device_type))
