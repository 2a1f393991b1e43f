"""What every backend offers."""

import abc
from uuid import UUID

import torch

from .._errors import NoAcceleratorError, UnsupportedBackendError
from .._properties import DeviceProperties


class Backend(abc.ABC):
    """Describes the devices of one type. Instances are cheap and keep no state."""

    def __init__(self, device_type: torch.device) -> None:
        self.type = device_type.type

    def is_present(self) -> bool:
        """Whether this process has the backend at all, with or without devices."""
        return True

    def wake_driver(self) -> None:  # noqa: B027
        """The slow part of `start`, if any thread may do it and it gives up the GIL."""

    def start(self) -> None:  # noqa: B027
        """Start the runtime, or raise NoAcceleratorError. Cheap when repeated."""

    def current_index(self) -> int:
        """This thread's device. Called after `start`."""
        return 0

    @abc.abstractmethod
    def count(self) -> int | None:
        """The number of devices, if known. May start the runtime."""

    @abc.abstractmethod
    def describe(self, index: int) -> DeviceProperties:
        """Called after `count`, with an index below it. The name may be untidy or empty."""

    def describe_all(self) -> list[DeviceProperties]:
        """May start the runtime."""
        try:
            count = self.count()
        except NoAcceleratorError:
            return []
        if count is None:
            raise self.unsupported("cannot count its devices")
        return [self.describe(index) for index in range(count)]

    def survey(self, timeout: float) -> list[DeviceProperties] | None:
        """Describe all devices without starting the runtime in this process.

        None means that `describe_all` starts nothing, so the caller can use that.
        """
        return None

    def survey_count(self, timeout: float) -> int | None:
        """The number of devices, if known, without starting the runtime in this process."""
        return self.count()

    def card_uuids(self, timeout: float) -> list[UUID]:
        """For each device, the UUID of the card that it is or is a part of. Starts nothing."""
        return []

    def device(self, index: int) -> torch.device:
        return torch.device(self.type, index)

    def unsupported(self, problem: str) -> UnsupportedBackendError:
        return UnsupportedBackendError(
            f"the {self.type!r} backend {problem}. Supply the answer with "
            f"torch_accel_ext.register_backend({self.type!r}, describe, count=count)"
        )

    def must_start_here(self, reason: str) -> UnsupportedBackendError:
        return UnsupportedBackendError(
            f"{self.type!r} devices can only be listed by starting their runtime in this process, "
            f"because {reason}. Start it first, for example with current_device_name()"
        )
