"""NVIDIA GPUs, from the driver."""

import os
from uuid import UUID

import torch

from .._errors import DriverError, NoAcceleratorError
from .._native import HAVE_NATIVE, native
from .._properties import DeviceProperties, canonical_pci_address
from .._text import clean
from . import cuda_driver, probe
from .module import ModuleBackend, read_uuid

_ask_driver = native.describe_cuda_device if HAVE_NATIVE else cuda_driver.describe


class CudaBackend(ModuleBackend):
    def wake_driver(self) -> None:
        if not self.was_forked_while_starting():
            cuda_driver.start()

    def why_empty(self) -> NoAcceleratorError:
        but = "torch was built with CUDA, but"
        status = cuda_driver.start()
        if status == cuda_driver.NO_DRIVER:
            return NoAcceleratorError(f"{but} there is no NVIDIA driver (libcuda.so.1)")
        if status not in (0, cuda_driver.NO_DEVICE):
            return DriverError(f"{but} the driver did not start: {cuda_driver.explain(status)}")
        if cuda_driver.count_if_started():
            return DriverError(f"{but} cannot use the driver, which may be too old for it")
        mask = os.environ.get("CUDA_VISIBLE_DEVICES")
        hint = "" if mask is None else f" (it is now CUDA_VISIBLE_DEVICES={mask!r})"
        return NoAcceleratorError(f"{but} no device was visible when CUDA started{hint}")

    def _initialize(self) -> None:
        try:
            super()._initialize()
        except torch.cuda.DeferredCudaCallError as error:
            # torch 2.9 cannot finish starting where a name is not UTF-8. The driver is up.
            if not isinstance(error.__cause__, UnicodeDecodeError):
                raise

    def current_index(self) -> int:
        return torch.cuda.current_device() if torch.cuda.is_initialized() else 0

    def _count(self) -> int:
        # torch.cuda.device_count() may parse the mask itself, and then disagree with the driver.
        return torch._C._cuda_getDeviceCount()

    def describe(self, index: int) -> DeviceProperties:
        return self._properties(index, _ask_driver(index))

    def survey(self, timeout: float) -> list[DeviceProperties]:
        return [self._properties(*pair) for pair in enumerate(self._survey(timeout))]

    def survey_count(self, timeout: float) -> int:
        return len(self._survey(timeout))

    def card_uuids(self, timeout: float) -> list[UUID]:
        return [UUID(bytes=card) for _, _, card, *_ in self._survey(timeout)]

    def _survey(self, timeout: float) -> list[cuda_driver.Facts]:
        # torch.cuda.is_available() starts the driver without torch noting it, so ask the driver.
        count = None if self.was_forked_while_starting() else cuda_driver.count_if_started()
        if count is None:
            return list(probe.ask(self.type, ["-S", cuda_driver.__file__], timeout))
        return [_ask_driver(index) for index in range(count)]

    def _properties(self, index: int, facts: cuda_driver.Facts) -> DeviceProperties:
        name, own, card, address, memory, major, minor = facts
        uuid = read_uuid(own)
        prefix = "MIG" if own != card or b" MIG " in name else "GPU"
        return DeviceProperties(
            device=self.device(index),
            name=clean(name),
            uuid=uuid,
            vendor_id=f"{prefix}-{uuid}" if uuid else None,
            pci_bus_id=canonical_pci_address(clean(address)),
            total_memory=memory,
            architecture=f"sm_{major}{minor}",
        )
