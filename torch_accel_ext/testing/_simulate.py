"""Simulated devices on PrivateUse1. The guard is in csrc/simulated.cpp."""

import sys
from collections.abc import Iterable
from typing import Any

import torch

from .. import _native, _torch_private
from .._api import register_backend
from .._properties import DeviceProperties
from .._torchs_accelerator import privateuse1_name
from . import _device_module
from ._devices import describe_all

DEVICE_TYPE = "sim"


def simulate(devices: Iterable[str | DeviceProperties]) -> None:
    """Make simulated devices, "sim:0" and so on, this process's accelerator.

    They are a real PrivateUse1 backend: `torch.accelerator` counts and selects them. They hold no
    tensors, and training on the CPU keeps working. torch cannot unregister a backend, so this
    lasts for the process. Another call replaces the devices and selects device 0.

    This needs the extension, and compiles it if there is no binary for this torch.

    Args:
        devices: A name or the properties of each device. The `device` field is replaced.

    Raises:
        RuntimeError: Another backend has PrivateUse1, or the extension cannot be compiled.
    """
    described = describe_all(devices)
    is_first = sys.modules.get(f"torch.{DEVICE_TYPE}") is not _device_module
    if is_first and privateuse1_name() != "privateuseone":
        raise RuntimeError(f"cannot simulate devices: {privateuse1_name()!r} has taken PrivateUse1")
    try:
        _native.load(may_compile=True)
    except _native.binary.BuildError as error:
        raise RuntimeError(f"simulate() needs the compiled extension, but {error}") from None
    _native.extension.simulate_devices([max(d.total_memory or 0, 0) for d in described])
    if is_first:
        torch.utils.rename_privateuse1_backend(DEVICE_TYPE)
        _torch_private.register_device_module(DEVICE_TYPE, _device_module)
        _torch_private.disarm_host_cache()
        # Recent releases remember the accelerator from before.
        getattr(torch.get_device_module, "cache_clear", lambda: None)()
        if torch.distributed.is_available():
            _default_to_gloo_on_the_cpu()
    register_backend(DEVICE_TYPE, described.__getitem__, count=described.__len__)


def _default_to_gloo_on_the_cpu() -> None:
    """Without a backend, init_process_group serves the accelerator's tensors and no others.

    Torch has no setting for an accelerator whose tensors live on the CPU, hence the wrapper.
    """
    torch.distributed.Backend.default_device_backend_map[DEVICE_TYPE] = "gloo"
    configure = torch.distributed.BackendConfig.__init__

    def configure_for_the_cpu(config: Any, *args: Any, **kwargs: Any) -> None:
        configure(config, *args, **kwargs)
        if backend := config.device_backend_map.pop(DEVICE_TYPE, None):
            config.device_backend_map.setdefault("cpu", backend)

    torch.distributed.BackendConfig.__init__ = configure_for_the_cpu  # type: ignore[assignment]
