"""From a device argument to a backend, an index and the device's properties.

A device type is passed around as a `torch.device` without an index.
"""

import contextlib
import dataclasses
import functools
import numbers
import re
from collections.abc import Callable
from typing import Any

import torch

from .. import _backends
from .._backends import accelerator
from .._backends.base import Backend
from .._errors import NoAcceleratorError
from .._properties import DeviceProperties
from .._support.accelerator import privateuse1_name
from .._support.marks import never_compiled
from .._support.text import clean

# c10 keeps an index in eight signed bits, and wraps a larger one around to a valid device.
MAX_DEVICES = 127
# What at::isAccelerator accepts, beside PrivateUse1.
_ACCELERATOR_TYPES = ("cuda", "hip", "hpu", "mps", "mtia", "xpu")


class Devices:
    """What is known of one backend's devices."""

    def __init__(self, device_type: torch.device) -> None:
        backend = _backends.find(device_type)
        if backend is None:
            raise ValueError(
                f"this process has no {device_type.type!r} backend: "
                f"the device types are {_backends.present_types()}"
            )
        self.type, self.backend = device_type, backend
        self.described: dict[int, DeviceProperties] = {}
        # Gives this thread's device. Its first call starts the backend and replaces it.
        self.current_index: Callable[[], int] = self._start

    def _start(self) -> int:
        self.backend.start()
        self.current_index = self.backend.index_reader()
        return self.current_index()

    def describe(self, index: int, only_name: bool = False) -> DeviceProperties:
        index = max(int(index), 0)  # A guard gives -1 where no device has been selected.
        if known := self.described.get(index):
            return known
        count = self.backend.count()
        if count is not None and index >= count:
            raise _out_of_range(index, self.backend.type, count)
        try:
            found = self.backend.describe(index)
        except Exception:
            if not (name := only_name and self.backend.name_alone(index)):
                raise
            return DeviceProperties(self.backend.device(index), name)  # Thinned, so not kept.
        found = _finish(self.backend, index, found, self.backend.name_from_guard(index))
        return self.described.setdefault(index, found)


_cache: dict[torch.device, Devices] = {}


def forget() -> None:
    """Drop all answers. One that is under way lands in the old cache."""
    global _cache
    _cache = {}


@never_compiled
def resolve(device: object = None, only_name: bool = False) -> DeviceProperties:
    """Answer a query. With or without the extension, every answer comes from here.

    With `only_name`, an error of the vendor's that spares the name is not raised.
    """
    devices, index = locate(device)
    if index is None:
        index = devices.current_index()
    return devices.describe(index, only_name)


def is_kept(found: DeviceProperties) -> bool:
    """Whether an answer is whole and still valid, so that a memo may keep it too."""
    devices = _cache.get(torch.device(found.device.type))
    return devices is not None and devices.described.get(found.device.index or 0) is found


def locate(device: object) -> tuple[Devices, int | None]:
    """The devices that an argument picks from, and its index unless it means the current one."""
    device_type, index = (None, None) if device is None else split(device)
    if index is not None and not 0 <= index < MAX_DEVICES:
        raise _out_of_any_range(device_type, index)
    cache = _cache
    chosen = device_type or accelerator()
    if chosen is None:
        raise NoAcceleratorError(
            f"there is no accelerator: torch {torch.__version__} was built without one, "
            "and no plug-in has been imported"
        )
    return cache.get(chosen) or cache.setdefault(chosen, Devices(chosen)), index


def split(device: object) -> tuple[torch.device | None, int | None]:
    """A device argument's type and index. None in either place means the current one."""
    if device is None:
        return None, None
    if isinstance(device, str):
        return _split_text(device)
    if isinstance(device, torch.device):
        return torch.device(device.type), device.index
    if isinstance(device, int | numbers.Integral) and not isinstance(device, bool):
        return None, int(device)
    if selection := _split_context(device):
        return selection
    raise TypeError(
        f"device must be None, an int, a str or a torch.device, not {type(device).__name__}"
    )


def bare_type(device_type: object) -> torch.device:
    """An argument that names a device type and no device."""
    if not isinstance(device_type, str | torch.device):
        raise TypeError(f"device_type must be a str or a torch.device, not {device_type!r}")
    try:
        key, index = split(device_type)
    except ValueError:
        raise ValueError(
            f"{device_type!r} is not a device type that torch knows. "
            "It knows a plug-in's type once the plug-in has been imported"
        ) from None
    if key is None or index is not None:
        raise ValueError(f"device_type must have no index, but is {str(device_type)!r}")
    return key


def _split_context(device: object) -> tuple[torch.device | None, int | None] | None:
    """What a context manager such as `torch.cuda.device(1)` selects. -1 keeps the current one."""
    for kind, type_name in context_managers():
        if isinstance(device, kind):
            return type_name and torch.device(type_name), None if device.idx == -1 else device.idx
    return None


def context_managers() -> list[tuple[Any, Any]]:
    """torch's classes that select a device, each with its device type or None for any."""
    classes = [(getattr(torch.accelerator, "device_index", None), None)] + [
        (getattr(getattr(torch, name, None), "device", None), name)
        for name in ("cuda", "xpu", "mtia", privateuse1_name())
    ]
    return [(kind, name) for kind, name in classes if isinstance(kind, type)]


@functools.lru_cache(maxsize=256)
def _split_text(text: str) -> tuple[torch.device, int | None]:
    # Not left to torch, which reads "cuda:256" as "cuda:0".
    if match := re.fullmatch(r"([^:]+)(?::(0|-?[1-9][0-9]{0,99}))?", text):
        with contextlib.suppress(RuntimeError, UnicodeError):
            return torch.device(match[1]), None if match[2] is None else int(match[2])
    raise ValueError(
        f"{text!r} is not a device: expected 'TYPE' or 'TYPE:INDEX', "
        f"where TYPE is one of {_backends.present_types()}"
    )


@never_compiled
def is_accelerator(device: object) -> bool:
    device_type = split(device)[0] or accelerator()
    if device_type is None:
        return False
    if device_type.type == "xla":
        return device_type == accelerator()
    return device_type.type in (*_ACCELERATOR_TYPES, privateuse1_name())


@never_compiled
def list_without_starting(timeout: float) -> list[DeviceProperties]:
    """Every device of the current accelerator, without starting its runtime in this process."""
    if accelerator() is None:
        return []
    backend = locate(None)[0].backend
    listed = backend.list_without_starting(timeout)
    return [_finish(backend, index, found) for index, found in enumerate(listed)]


def _finish(
    backend: Backend, index: int, found: DeviceProperties, better_name: bytes = b""
) -> DeviceProperties:
    name = clean(better_name) or clean(found.name) or clean(found.architecture or "")
    if not name:
        raise backend.unsupported(f"cannot name device {index}")
    return dataclasses.replace(found, device=backend.device(index), name=name)


def _out_of_range(index: int, type_name: str, count: int) -> ValueError:
    valid = "the only valid index is 0" if count == 1 else f"valid indices are 0 to {count - 1}"
    return ValueError(f"device index {index} is out of range for {type_name!r}: {valid}")


def _out_of_any_range(device_type: torch.device | None, index: int) -> ValueError:
    """Such an index is wrong on any machine, so it is a ValueError even without a device."""
    with contextlib.suppress(NoAcceleratorError):
        backend = locate(device_type)[0].backend
        if count := backend.count():
            return _out_of_range(index, backend.type, min(count, MAX_DEVICES))
    return ValueError(f"device index {index} is out of range: it must be 0 to {MAX_DEVICES - 1}")
