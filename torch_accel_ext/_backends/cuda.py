"""NVIDIA GPUs, from the driver."""

import os
import re
from collections.abc import Callable
from uuid import UUID

import torch

from .. import _torch_private
from .._errors import DriverError, NoAcceleratorError
from .._properties import DeviceProperties, canonical_pci_address
from .._text import clean
from . import child, libcuda
from .base import TIMEOUT, only_device
from .module import ModuleBackend, read_uuid

_CHILD = "-S", libcuda.__file__


class CudaBackend(ModuleBackend):
    serves = "cuda"
    vendor = "nvidia"
    runtime = "cuda"
    visibility_variables = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")
    global_id = re.compile(r"(GPU|MIG)-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
    partition_prefix = "MIG-"
    dynamo_guards_on_current_device = True

    @classmethod
    def fits_this_build(cls) -> bool:
        return not torch.version.hip

    def start_driver(self, timeout: float) -> None:
        if not self.was_forked_while_starting():
            self._driver_status(timeout)

    def _driver_status(self, timeout: float = TIMEOUT) -> int:
        """What cuInit says: here if that is safe, and otherwise in a new process."""
        if libcuda.parent_may_have_started():
            return int(child.ask(self.type, _CHILD, timeout)["status"])
        return libcuda.start()

    def _is_available(self) -> bool:
        # torch would call cuInit too, unless it was torch that called it in the parent.
        is_risky = libcuda.parent_may_have_started() and not _torch_private.is_in_bad_fork(
            self.module
        )
        if is_risky and self._driver_status() not in (0, libcuda.NO_DRIVER):
            return False
        return super()._is_available()

    def why_empty(self) -> RuntimeError:
        but = "torch was built with CUDA, but"
        status = self._driver_status()
        if status == libcuda.NO_DRIVER:
            return NoAcceleratorError(f"{but} there is no NVIDIA driver (libcuda.so.1)")
        if status == libcuda.NO_DEVICE:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            hint = "" if visible is None else f" (it is now CUDA_VISIBLE_DEVICES={visible!r})"
            return NoAcceleratorError(f"{but} no device was visible when CUDA started{hint}")
        if status != 0:
            return DriverError(f"{but} the driver did not start: {libcuda.explain(status)}")
        if libcuda.count_if_started():
            return DriverError(f"{but} cannot use the driver, which may be too old for it")
        return DriverError(
            f"{but} only a new process can use the driver: either this one was forked after it "
            "started, or no device was visible when CUDA started"
        )

    def _initialize(self) -> None:
        try:
            super()._initialize()
        except torch.cuda.DeferredCudaCallError as error:
            # torch 2.9 cannot finish starting where a name is not UTF-8. The driver is up.
            if not isinstance(error.__cause__, UnicodeDecodeError):
                raise

    def index_reader(self) -> Callable[[], int]:
        return super().index_reader() if torch.cuda.is_initialized() else only_device

    def _count(self) -> int:
        return _torch_private.cuda_runtime_count()

    def describe(self, index: int) -> DeviceProperties:
        return self._properties(index, libcuda.describe(index))

    def list_without_starting(self, timeout: float) -> list[DeviceProperties]:
        return [self._properties(*pair) for pair in enumerate(self._devices(timeout))]

    def count_without_starting(self, timeout: float) -> int:
        return len(self._devices(timeout))

    def card_uuids(self, timeout: float) -> list[UUID]:
        return [UUID(bytes=device.card_uuid) for device in self._devices(timeout)]

    def _devices(self, timeout: float) -> list[libcuda.Device]:
        # torch.cuda.is_available() starts the driver without torch noting it, so ask the driver.
        count = None if self.was_forked_while_starting() else libcuda.count_if_started()
        if count is None:
            return [libcuda.Device(*row) for row in child.ask(self.type, _CHILD, timeout)["rows"]]
        return [libcuda.describe(index) for index in range(count)]

    def _properties(self, index: int, found: libcuda.Device) -> DeviceProperties:
        uuid = read_uuid(found.uuid)
        prefix = "MIG" if found.uuid != found.card_uuid or b" MIG " in found.name else "GPU"
        return DeviceProperties(
            device=self.device(index),
            name=clean(found.name),
            uuid=uuid,
            vendor_id=f"{prefix}-{uuid}" if uuid else None,
            pci_bus_id=canonical_pci_address(clean(found.pci_bus_id)),
            total_memory=found.total_memory,
            architecture=f"sm_{found.major}{found.minor}",
            vendor=self.vendor,
            capability=(found.major, found.minor),
            compute_units=found.multiprocessors,
            warp_size=found.warp_size,
            shared_memory_per_block=found.shared_memory_per_block_optin,
            l2_cache_size=found.l2_cache_size,
            is_integrated=bool(found.integrated),
        )
