"""The public questions about one device, and the ways to extend them."""

from collections.abc import Callable
from typing import TypeAlias
from uuid import UUID

import torch
from torch.compiler import is_dynamo_compiling

from . import _dispatch, _tracing
from ._backends.registered import Registration, registrations
from ._core import core
from ._dynamo_marks import constant_when_compiled, traced_as
from ._properties import DeviceProperties

Device: TypeAlias = torch.device | str | int | None

# What at::isAccelerator accepts, beside PrivateUse1.
_ACCELERATOR_TYPES = ("cuda", "hip", "hpu", "mps", "mtia", "xpu")

# Looked up once: an attribute access would be a measurable part of a query.
_current_name, _name, _uuid, _properties = core.current_name, core.name, core.uuid, core.properties


def current_device_name() -> str:
    """Return the hardware name of this thread's current device, such as "NVIDIA H100 80GB HBM3".

    Like any device call, this starts the accelerator's runtime (CUDA's or XLA's, say), so a later
    fork cannot use it. It creates no context. `list_devices` starts nothing.

    Raises:
        NoAcceleratorError: There is no accelerator, no driver or no visible device.
        UnsupportedBackendError: The backend cannot name its devices.
    """
    if is_dynamo_compiling():
        return _tracing.name()
    return _current_name()


# With an explicit index, even the test for compilation would be a third of the call.
@traced_as(_tracing.name)
def get_device_name(device: Device = None, /) -> str:
    """Return the hardware name of a device. For "cpu" it is the processor's model name.

    This starts the device's runtime (CUDA's or XLA's, say), so a later fork cannot use it.

    Args:
        device: None for this thread's current device, an index on the current accelerator, a
            string or a `torch.device`. Without an index it means the current one of its type.

    Raises:
        NoAcceleratorError: There is no accelerator, no driver or no visible device.
        UnsupportedBackendError: The backend cannot name its devices.
        ValueError: The index is out of range, the string is malformed or the type is absent.
        TypeError: `device` has another type.
    """
    return _name(device)


def get_device_uuid(device: Device = None, /) -> UUID | None:
    """Return a device's UUID, or None if it has none. Under MIG it is the instance's.

    The argument and errors are those of `get_device_name`. This too starts the device's runtime.
    """
    if is_dynamo_compiling():
        return _tracing.properties(device).uuid
    return _uuid(device)


def get_device_properties(device: Device = None, /) -> DeviceProperties:
    """Return all that the backend says of a device.

    The argument and errors are those of `get_device_name`. This too starts the device's runtime.
    """
    if is_dynamo_compiling():
        return _tracing.properties(device)
    return _properties(device)


@constant_when_compiled
def current_accelerator() -> torch.device | None:
    """Return the accelerator's device type as torch does, or "xla" once torch_xla is imported.

    PrivateUse1 and MTIA rank before XLA, and XLA on its CPU plugin does not displace an
    accelerator with a visible device. This starts no runtime and is safe before a fork.
    """
    return _dispatch.accelerator()


@constant_when_compiled
def is_accelerator(device: Device) -> bool:
    """Return whether a device's type is one of torch's accelerator types, present or not.

    XLA counts only while it is the current accelerator. This starts no runtime.
    """
    device_type = _dispatch.split(device)[0] or _dispatch.accelerator()
    if device_type is None:
        return False
    if device_type.type == "xla":
        return device_type == _dispatch.accelerator()
    return device_type.type in (*_ACCELERATOR_TYPES, _dispatch.privateuse1_name())


def register_backend(
    device_type: str | torch.device,
    describe: Callable[[int], DeviceProperties],
    *,
    count: Callable[[], int] | None = None,
) -> None:
    """Answer for a device type, ahead of every other source and of an earlier registration.

    This does not make the type the current accelerator; torch decides that.

    Args:
        device_type: A type that torch knows, such as "npu".
        describe: Gets an index. Its answers are cached, its exceptions are not, and it may be
            called from several threads at once.
        count: Returns the number of devices. By default the backend's own count is used.
    """
    if not isinstance(device_type, str | torch.device):
        raise TypeError(f"device_type must be a str or a torch.device, not {device_type!r}")
    if not callable(describe):
        raise TypeError(f"describe must be callable, not {describe!r}")
    if count is not None and not callable(count):
        raise TypeError(f"count must be callable or None, not {count!r}")
    key, index = _dispatch.split(device_type)
    if key is None or index is not None:
        raise ValueError(f"device_type must have no index, but is {str(device_type)!r}")
    registrations[key] = Registration(describe, count)
    core.forget(key)
    _tracing.invalidate()


def install() -> None:
    """Add `current_device_name`, `get_device_name` and `get_device_uuid` to `torch.accelerator`.

    `torch._C._accelerator_getDeviceName` is added too. Whatever torch already has stays as it is,
    so this can be called any number of times, on any torch.
    """
    for module, name, function in [
        (torch.accelerator, "current_device_name", current_device_name),
        (torch.accelerator, "get_device_name", get_device_name),
        (torch.accelerator, "get_device_uuid", get_device_uuid),
        (torch._C, "_accelerator_getDeviceName", current_device_name),
    ]:
        if not hasattr(module, name):
            setattr(module, name, function)
