"""Backends given to `register_backend`."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from .._errors import NoAcceleratorError
from .._properties import DeviceProperties
from .base import Backend


class Registration(NamedTuple):
    describe: Callable[[int], DeviceProperties]
    count_devices: Callable[[], int] | None


registrations: dict[torch.device, Registration] = {}


class RegisteredBackend(Backend):
    """Asks the user's callbacks, and leaves the rest to the backend that they replace."""

    def __init__(self, device_type: torch.device, replaced: Backend | None) -> None:
        super().__init__(device_type)
        self._callbacks = registrations[device_type]
        self._replaced = replaced

    def start(self) -> None:
        if self._replaced:
            self._replaced.start()

    def index_reader(self) -> Callable[[], int]:
        return (self._replaced or super()).index_reader()

    def dynamo_can_follow(self, reader: Callable[[], int]) -> bool:
        return (self._replaced or super()).dynamo_can_follow(reader)

    def count(self) -> int | None:
        if self._callbacks.count_devices is None:
            return self._replaced.count() if self._replaced else None
        if (count := self.count_without_starting(0)) == 0:
            raise NoAcceleratorError(f"the {self.type!r} backend has no visible device")
        return count

    def count_without_starting(self, timeout: float) -> int | None:
        if self._callbacks.count_devices is None:
            return self._replaced.count_without_starting(timeout) if self._replaced else None
        count = self._callbacks.count_devices()
        if isinstance(count, bool) or not isinstance(count, int) or count < 0:
            raise TypeError(f"count() for {self.type!r} must return an int >= 0, not {count!r}")
        return count

    def describe(self, index: int) -> DeviceProperties:
        try:
            properties = self._callbacks.describe(index)
        except (IndexError, KeyError) as error:
            if self._callbacks.count_devices or self._replaced:
                raise
            # Nothing says how many devices there are, so this is the range check.
            raise ValueError(f"the {self.type!r} backend has no device {index}") from error
        if not isinstance(properties, DeviceProperties):
            raise TypeError(
                f"describe() for {self.type!r} must return DeviceProperties, not {properties!r}"
            )
        return properties

    def list_without_starting(self, timeout: float) -> list[DeviceProperties]:
        return self.describe_first(self.count_without_starting(timeout))
