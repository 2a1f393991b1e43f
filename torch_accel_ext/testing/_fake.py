"""Fake devices that only this package sees."""

import contextlib
from collections.abc import Iterable

import torch

from .. import _compile, _memo, _resolve
from .._backends import fake
from .._properties import DeviceProperties
from ._devices import describe_all


class FakeDevices(contextlib.ContextDecorator):
    """What `fake_devices` returns. Each entry starts on device 0."""

    def __init__(self, device_type: torch.device, devices: list[DeviceProperties]) -> None:
        self._type, self._devices = device_type, devices
        self._entries: list[fake.FakeBackend] = []

    def __enter__(self) -> "FakeDevices":
        self._entries.append(fake.FakeBackend(self._type, self._devices))
        fake.entered.append(self._entries[-1])
        _memo.reset()
        return self

    def __exit__(self, *exception: object) -> None:
        fake.entered.remove(self._entries.pop())
        _memo.reset()

    def select(self, index: int) -> None:
        """Make a device the current one, in every thread."""
        if not self._entries:
            raise RuntimeError("select() works only inside the `with` block of fake_devices()")
        if isinstance(index, bool) or not isinstance(index, int):
            raise TypeError(f"index must be an int, not {index!r}")
        if index not in range(count := len(self._devices)):
            raise ValueError(f"cannot select device {index}: the number of fake devices is {count}")
        self._entries[-1].selected = index
        _compile.invalidate()


def fake_devices(
    devices: Iterable[str | DeviceProperties], *, device_type: str | torch.device = "cuda"
) -> FakeDevices:
    """A context manager in which this package describes the given devices as the accelerator's.

    It holds for the whole process, nests, and changes nothing in torch.

    Args:
        devices: A name or the properties of each device. The `device` field is replaced.
        device_type: Any type that `torch.device` knows, whether or not torch was built for it.
    """
    return FakeDevices(_resolve.bare_type(device_type), describe_all(devices))
