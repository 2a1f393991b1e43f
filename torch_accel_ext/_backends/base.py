"""What every backend offers."""

import re
from collections.abc import Callable
from typing import ClassVar
from uuid import UUID

import torch

from .._errors import UnsupportedBackendError
from .._properties import DeviceProperties

# How many seconds a child process may take to list the devices, unless the caller says.
TIMEOUT = 60.0


def only_device() -> int:
    """The current index of a backend that cannot select a device."""
    return 0


class Backend:
    """Describes the devices of one type. It is cheap to make, and `_query` keeps its answers."""

    serves: ClassVar[str | None] = None  # The device type, or None for any.
    vendor: ClassVar[str | None] = None
    runtime: ClassVar[str] = ""  # Its name in torch.version.
    visibility_variables: ClassVar[tuple[str, ...]] = ()
    # Matches the name of every variable that the runtime reads. The default matches any.
    reads = re.compile("")
    # The form of a `vendor_id` that is unique across hosts. Others are unique only on one host.
    global_id: ClassVar[re.Pattern[str] | None] = None
    partitions_may_share_an_id: ClassVar[bool] = False
    # How the `vendor_id` of a part of a card begins.
    partition_prefix: ClassVar[str | None] = None
    dynamo_guards_on_current_device = False

    def __init__(self, device_type: torch.device) -> None:
        self.type = device_type.type

    @classmethod
    def fits_this_build(cls) -> bool:
        """Decides between backends that serve one device type."""
        return True

    @classmethod
    def runtime_version(cls) -> str | None:
        """The vendor's software that torch was built for, such as "cuda 13.2"."""
        version = getattr(torch.version, cls.runtime, None)
        return version and f"{cls.runtime} {version}"

    def is_present(self) -> bool:
        """Whether this process has the backend at all, with or without devices."""
        return True

    def has_driver(self) -> bool:
        """Whether a driver is known to answer this process. Called after it has found no device."""
        return True

    def start_driver(self, timeout: float) -> None:
        """The slow part of `start`, if any thread may do it and it gives up the GIL."""

    def start(self) -> None:
        """Start the runtime, or raise NoAcceleratorError. Cheap when repeated."""

    def may_need_its_own_thread(self) -> bool:
        """Whether it may answer only in the thread that called `start`."""
        return False

    def index_reader(self) -> Callable[[], int]:
        """The function that gives the calling thread's device. Called after `start`."""
        return only_device

    def count(self) -> int | None:
        """The number of devices, if known. May start the runtime."""
        return None

    def describe(self, index: int) -> DeviceProperties:
        """Called after `count`, with an index below it. The name may be untidy or empty."""
        raise self.unsupported(f"cannot name device {index}")

    def driver_version(self, index: int) -> str | None:
        """Called after `describe`."""
        return None

    def lacking_kernels(self, devices: list[DeviceProperties]) -> list[str]:
        """The architectures among these that this build of torch has no kernels for."""
        return []

    def name_alone(self, index: int) -> str:
        """The name by another way, if there is one. Called after `describe` has raised."""
        return ""

    def name_from_guard(self, index: int) -> bytes:
        """The name that c10's guard gives on a patched torch. Called after `describe`."""
        return b""

    def describe_first(self, count: int | None) -> list[DeviceProperties]:
        if count is None:
            raise self.unsupported("cannot count its devices")
        return [self.describe(index) for index in range(count)]

    def list_without_starting(self, timeout: float) -> list[DeviceProperties]:
        """Describe all devices, or raise, without starting the runtime in this process."""
        return self.describe_first(self.count_without_starting(timeout))

    def watch_listing(self) -> Callable[[], bool] | None:
        """Called before listing. The function says, quickly, whether that list is still right."""
        return None

    def count_without_starting(self, timeout: float) -> int | None:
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
