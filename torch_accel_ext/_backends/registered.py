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

    def current_index(self) -> int:
        return self._replaced.current_index() if self._replaced else 0

    def count(self) -> int | None:
        if self._callbacks.count_devices is None:
            return self._replaced.count() if self._replaced else None
        if (count := self.survey_count(0)) == 0:
            raise NoAcceleratorError(f"the {self.type!r} backend has no visible device")
        return count

    def survey_count(self, timeout: float) -> int | None:
        if self._callbacks.count_devices is None:
            return self._replaced.survey_count(timeout) if self._replaced else None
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

    def survey(self, timeout: float) -> list[DeviceProperties]:
        count = self.survey_count(timeout)
        if count is None:
            raise self.unsupported("cannot count its devices")
        return [self.describe(index) for index in range(count)]
