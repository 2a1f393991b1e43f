"""The public functions."""

from collections.abc import Callable
from typing import TypeAlias
from uuid import UUID

import torch

from . import _backends, _native
from ._backends.base import TIMEOUT
from ._backends.registered import registrations
from ._dynamo import queries
from ._properties import DeviceProperties
from ._query import finding, memo, resolving
from ._support.marks import never_compiled, traced_as
from ._support.processes import check_timeout

Device: TypeAlias = torch.device | str | int | torch.cuda.device | torch.xpu.device | None


@traced_as(queries.name)
def current_device_name() -> str:
    """Return the hardware name of this thread's current device, such as "NVIDIA H100 80GB HBM3".

    Like any device call, this starts the accelerator's runtime (CUDA's or XLA's, say), so a later
    fork cannot use it. It creates no context. `list_devices` starts nothing.

    Raises:
        NoAcceleratorError: There is no accelerator, no driver or no visible device.
        UnsupportedBackendError: The backend cannot name its devices.
    """
    return memo.name()


@traced_as(queries.name)
def get_device_name(device: Device = None) -> str:
    """Return the hardware name of a device. For "cpu" it is the processor's model name.

    This starts the device's runtime (CUDA's or XLA's, say), so a later fork cannot use it.

    Args:
        device: None for this thread's current device, an index on the current accelerator, a
            string, a `torch.device` or a `torch.cuda.device`. Without an index it means the
            current one of its type.

    Raises:
        NoAcceleratorError: There is no accelerator, no driver or no visible device.
        UnsupportedBackendError: The backend cannot name its devices.
        ValueError: The index is out of range, the string is malformed or the type is absent.
        TypeError: `device` has another type.
    """
    return memo.name(device)


@traced_as(queries.uuid)
def get_device_uuid(device: Device = None) -> UUID | None:
    """Return a device's UUID, or None if it has none. Under MIG it is the instance's.

    The argument and errors are those of `get_device_name`. This too starts the device's runtime.
    """
    return memo.uuid(device)


@traced_as(queries.properties)
def get_device_properties(device: Device = None) -> DeviceProperties:
    """Return all that the backend says of a device.

    The argument and errors are those of `get_device_name`. This too starts the device's runtime.
    """
    return memo.properties(device)


@traced_as(queries.listing)
def list_devices(*, timeout: float = TIMEOUT) -> list[DeviceProperties]:
    """Describe every visible device of the current accelerator; none if there is no accelerator.

    This never starts a runtime in this process: a later fork and a later change of
    `CUDA_VISIBLE_DEVICES` still work. Unless the runtime has started already, a short-lived child
    process is asked, and asked again only if a variable that the runtime reads changes.

    Args:
        timeout: How many seconds the child process may take.

    Raises:
        RuntimeError: The child process died or took too long.
        UnsupportedBackendError: Only this process could answer, by starting the runtime (XLA).
    """
    if timeout is not TIMEOUT:
        check_timeout(timeout)
    return [*memo.listing(timeout)]


@traced_as(queries.count)
def device_count() -> int:
    """Return the length of `list_devices()`. It is as safe before a fork, and has its errors."""
    return len(memo.listing(TIMEOUT))


@traced_as(queries.is_available)
def is_available() -> bool:
    """Return whether `list_devices()` has any. It is as safe before a fork, and has its errors."""
    return len(memo.listing(TIMEOUT)) > 0


@never_compiled
def find_device(identifier: object, *, timeout: float = TIMEOUT) -> torch.device:
    """Return the visible device with this identity. It is as safe as `list_devices`.

    Args:
        identifier: A `uuid.UUID`, torch's own uuid object, or text in any letter case: a UUID or
            `vendor_id` or an unambiguous prefix of one, rocm-smi's unique id, or a PCI address.
        timeout: As for `list_devices`.

    Raises:
        LookupError: No visible device matches.
        ValueError: Several match, or the identifier is empty.
    """
    check_timeout(timeout)
    return finding.find(identifier, timeout)


@traced_as(queries.accelerator)
def current_accelerator(check_available: bool = False) -> torch.device | None:
    """Return the accelerator's device type as torch does, or "xla" once torch_xla is imported.

    PrivateUse1 and MTIA rank before XLA, and XLA on its CPU plugin does not displace an
    accelerator with a visible device. This starts no runtime and is safe before a fork.

    Args:
        check_available: Return None unless `is_available()` too.
    """
    return None if check_available and not is_available() else _backends.accelerator()


@traced_as(queries.is_accelerator)
def is_accelerator(device: Device) -> bool:
    """Return whether a device's type is one of torch's accelerator types, present or not.

    XLA counts only while it is the current accelerator. This starts no runtime.
    """
    return resolving.is_accelerator(device)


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
    key = resolving.bare_type(device_type)
    if not callable(describe):
        raise TypeError(f"describe must be callable, not {describe!r}")
    if count is not None and not callable(count):
        raise TypeError(f"count must be callable or None, not {count!r}")
    with memo.changing(for_good=True):
        registrations[key] = describe, count


def has_extension() -> bool:
    """Return whether the compiled extension is in use. Without it, Python gives the same answers.

    `torch-accel-ext build` compiles it for this torch.
    """
    return _native.extension is not None


def install() -> None:
    """Add `current_device_name`, `get_device_name` and `get_device_uuid` to `torch.accelerator`.

    `torch._C._accelerator_getDeviceName` is added too. Whatever torch already has stays as it is,
    so this can be called any number of times, on any torch.
    """
    for function in (current_device_name, get_device_name, get_device_uuid):
        vars(torch.accelerator).setdefault(function.__name__, function)
    vars(torch._C).setdefault("_accelerator_getDeviceName", current_device_name)
