"""Chooses the backend for a device type. A new backend is a file and its entry in `BUILT_IN`."""

import torch

from .._support.accelerator import privateuse1_name, torchs_accelerator
from .._support.marks import never_compiled
from . import fake, xla
from .base import TIMEOUT, Backend
from .cpu import CpuBackend
from .cuda import CudaBackend
from .module import ModuleBackend
from .mps import MpsBackend
from .registered import RegisteredBackend, registrations
from .rocm import RocmBackend
from .xpu import XpuBackend

# The first that serves a type and fits this build of torch answers for it.
BUILT_IN: tuple[type[Backend], ...] = (
    CpuBackend,
    RocmBackend,
    CudaBackend,
    MpsBackend,
    XpuBackend,
    xla.XlaBackend,
    ModuleBackend,
)
VISIBILITY_VARIABLES = sorted(name for kind in BUILT_IN for name in kind.visibility_variables)


def built_in(device_type: torch.device) -> Backend:
    """The backend that answers unless the user has registered one."""
    fitting = (k for k in BUILT_IN if k.serves in (device_type.type, None) and k.fits_this_build())
    return next(fitting)(device_type)


def find(device_type: torch.device) -> Backend | None:
    """The backend that answers for a type, or None if this process has none."""
    for faked in reversed(fake.entered):
        if faked.type == device_type.type:
            return faked
    backend = built_in(device_type)
    present = backend if backend.is_present() else None
    if device_type in registrations:
        return RegisteredBackend(device_type, present)
    return present


def present_types() -> list[str]:
    candidates = {*(torch.device(kind.serves) for kind in BUILT_IN if kind.serves), *registrations}
    candidates.update(torch.device(faked.type) for faked in fake.entered)
    if own := torchs_accelerator():
        candidates.add(own)
    return sorted(device_type.type for device_type in candidates if find(device_type))


@never_compiled
def accelerator() -> torch.device | None:
    """Torch's accelerator, or XLA where that ranks higher. Starts no runtime."""
    if faked := fake.innermost():
        return torch.device(faked.type) if faked.is_accelerator else None
    own = torchs_accelerator()
    plugin = xla.plugin()
    if plugin is None or (own and own.type in (privateuse1_name(), "mtia", "xla")):
        return own
    # torch_xla falls back to its CPU plugin, which is no reason to overlook a real GPU.
    if own and plugin in ("CPU", "") and built_in(own).count_without_starting(TIMEOUT):
        return own
    return torch.device("xla")
