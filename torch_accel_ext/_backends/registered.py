"""Backends given to `register_backend`."""

from collections.abc import Callable
from typing import Any

import torch

from .._errors import NoAcceleratorError
from .._properties import DeviceProperties
from .base import Backend

# The `describe` and `count` that were given for each device type.
registrations: dict[torch.device, tuple[Callable[[int], Any], Callable[[], Any] | None]] = {}


class RegisteredBackend(Backend):
    """Asks the user's callbacks, and leaves the rest to the backend that they replace."""

    def __init__(self, device_type: torch.device, replaced: Backend | None) -> None:
        super().__init__(device_type)
        self._describe, self._count = registrations[device_type]
        self._has_range = bool(self._count or replaced)
        self._rest = replaced or Backend(device_type)
        self.dynamo_guards_on_current_device = self._rest.dynamo_guards_on_current_device

    def start_driver(self, timeout: float) -> None:
        self._rest.start_driver(timeout)

    def start(self) -> None:
        self._rest.start()

    def index_reader(self) -> Callable[[], int]:
        return self._rest.index_reader()

    def count(self) -> int | None:
        if self._count is None:
            return self._rest.count()
        if (count := self.count_without_starting(0)) == 0:
            raise NoAcceleratorError(f"the {self.type!r} backend has no visible device")
        return count

    def count_without_starting(self, timeout: float) -> int | None:
        if self._count is None:
            return self._rest.count_without_starting(timeout)
        count = self._count()
        if isinstance(count, bool) or not isinstance(count, int) or count < 0:
            raise TypeError(f"count() for {self.type!r} must return an int >= 0, not {count!r}")
        return count

    def describe(self, index: int) -> DeviceProperties:
        try:
            properties = self._describe(index)
        except (IndexError, KeyError) as error:
            if self._has_range:
                raise
            # Nothing says how many devices there are, so this is the range check.
            raise ValueError(f"the {self.type!r} backend has no device {index}") from error
        if not isinstance(properties, DeviceProperties):
            raise TypeError(
                f"describe() for {self.type!r} must return DeviceProperties, not {properties!r}"
            )
        return properties
