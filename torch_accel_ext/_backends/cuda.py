"""NVIDIA GPUs, from the driver. Where that is not what torch runs on, torch answers alone."""

import contextlib
import ctypes
import dataclasses
import os
import re
from collections.abc import Callable
from typing import Any
from uuid import UUID

import torch

from .._errors import DriverError, NoAcceleratorError, UnsupportedBackendError
from .._properties import DeviceProperties, canonical_pci_address
from .._support.text import clean
from . import child, libcuda
from .base import TIMEOUT, only_device
from .module import read_uuid
from .torch_cuda import TorchCudaBackend, kernel_module_version

# Imported and not run as a script, because it may be in a zip file.
_CHILD = "import sys; sys.path[0] = sys.argv[1]; import libcuda; libcuda.answer(libcuda.{})"


class CudaBackend(TorchCudaBackend):
    vendor = "nvidia"
    runtime = "cuda"
    visibility_variables = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")
    reads = re.compile("CUDA|^_*NV")
    global_id = re.compile(r"(GPU|MIG)-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
    partition_prefix = "MIG-"

    def start_driver(self, timeout: float) -> None:
        if not self.was_forked_while_starting():
            self._driver_status(timeout)

    def _driver_status(self, timeout: float = TIMEOUT) -> int | None:
        """What cuInit says: here if that is safe, and otherwise in a child if there can be one."""
        if not libcuda.parent_may_have_started():
            return libcuda.start()
        with contextlib.suppress(UnsupportedBackendError):
            return int(self.ask_child("start", timeout))
        return None

    def has_driver(self) -> bool:
        return self._driver_status() not in (libcuda.NO_DRIVER, None)

    def ask_child(self, function: str, timeout: float) -> Any:
        folder = os.path.dirname(libcuda.__file__)
        answer = child.ask(self, ["-S", "-c", _CHILD.format(function), folder], timeout)
        status = answer if isinstance(answer, int) else answer["status"]
        if status not in (0, libcuda.NO_DRIVER, libcuda.NO_DEVICE):
            child.forget()
        return answer

    def _is_available(self) -> bool:
        # torch would call cuInit too, unless it was torch that called it in the parent.
        is_risky = libcuda.parent_may_have_started() and not self._is_in_bad_fork()
        if is_risky and self._driver_status() not in (0, libcuda.NO_DRIVER, None):
            return False
        return super()._is_available()

    def why_empty(self) -> RuntimeError:
        but = "torch was built with CUDA, but"
        status = self._driver_status()
        if status is None:
            return super().why_empty()
        if status == libcuda.NO_DRIVER:
            return NoAcceleratorError(f"{but} there is no NVIDIA driver ({libcuda.LIBRARY})")
        if status == libcuda.NO_DEVICE:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            hint = "" if visible is None else f" (it is now CUDA_VISIBLE_DEVICES={visible!r})"
            return NoAcceleratorError(f"{but} no device was visible when CUDA started{hint}")
        if status != 0:
            return DriverError(f"{but} the driver did not start: {libcuda.explain(status)}")
        if libcuda.count_if_started() or _is_too_old(libcuda.version()):
            return DriverError(
                f"{but} cannot use the driver: torch is for CUDA {torch.version.cuda}, "
                f"and the driver for CUDA {libcuda.version()}"
            )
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
        is_half_started = not torch.cuda.is_initialized() and libcuda.count_if_started()
        return only_device if is_half_started else super().index_reader()

    def describe(self, index: int) -> DeviceProperties:
        if libcuda.count_if_started() == self._count():
            return self._properties(index, libcuda.describe(index))
        return dataclasses.replace(super().describe(index), vendor=None)

    def driver_version(self, index: int) -> str | None:
        """Such as "595.45.04 for CUDA 13.2". Only Linux tells the first part."""
        if not libcuda.count_if_started():
            return None
        parts = kernel_module_version("nvidia"), f"CUDA {libcuda.version()}"
        return " for ".join(filter(None, parts))

    def lacking_kernels(self, devices: list[DeviceProperties]) -> list[str]:
        return lacking_kernels(devices)

    def list_without_starting(self, timeout: float) -> list[DeviceProperties]:
        devices = self._devices(timeout)
        if devices is not None:
            return [self._properties(*pair) for pair in enumerate(devices)]
        # NVIDIA's runtime has nothing to start without a driver, so spare the slow child.
        if libcuda.runtime_lacks_a_driver():
            return self.describe_all()
        self.reads = TorchCudaBackend.reads  # Another vendor's runtime, which may read anything.
        return super().list_without_starting(timeout)

    def watch_listing(self) -> Callable[[], bool] | None:
        if not self.was_forked_while_starting() and libcuda.count_if_started() is not None:
            return lambda: True
        is_same = super().watch_listing()
        return is_same and (lambda: is_same() and not libcuda.has_started())

    def card_uuids(self, timeout: float) -> list[UUID]:
        return [UUID(bytes=device.card_uuid) for device in self._devices(timeout) or ()]

    def _devices(self, timeout: float) -> list[libcuda.Device] | None:
        """None if NVIDIA's driver cannot be what torch runs on."""
        # torch.cuda.is_available() starts the driver without torch noting it, so ask the driver.
        count = None if self.was_forked_while_starting() else libcuda.count_if_started()
        if count is not None:
            usable = 0 if _is_too_old(libcuda.version()) else count
            return [libcuda.describe(index) for index in range(usable)]
        if self.has_started():
            return None
        report = libcuda.report() if child.is_this_one() else self.ask_child("report", timeout)
        if report["status"] == libcuda.NO_DRIVER:
            return None
        if report["rows"] and _is_too_old(report["version"]):
            return []
        return [libcuda.Device(*row) for row in report["rows"]]

    def _properties(self, index: int, found: libcuda.Device) -> DeviceProperties:
        uuid = read_uuid(found.uuid)
        prefix = "MIG" if found.uuid != found.card_uuid or b" MIG " in found.name else "GPU"
        if prefix == "MIG" and not found.knows_instances:
            uuid = None  # It would be the card's.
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


def _is_too_old(driver: str) -> bool:
    """CUDA's runtime accepts a driver of its own major version or later, whatever the minor one."""
    return int(driver.partition(".")[0]) < int((torch.version.cuda or "0").partition(".")[0])


def lacking_kernels(devices: list[DeviceProperties]) -> list[str]:
    """The CUDA architectures among these that this build has no code for."""
    kinds = {d.architecture or "": d.capability for d in devices if d.capability}
    return sorted(n for n, pair in kinds.items() if n.startswith("sm_") and not _has_kernels(*pair))


def _has_kernels(major: int, minor: int) -> bool:
    """Whether this build has code that runs on such a CUDA device, as a binary or as PTX."""
    # A fake answers this binding too. torch.cuda.get_arch_list() would start the driver.
    device, built = 10 * major + minor, getattr(torch._C, "_cuda_getArchFlags", str)() or ""
    # Recent releases know the chips that the usual rule does not hold for.
    fits = getattr(torch.cuda, "_code_compatible_with_device", None)

    def runs(kind: str, code: int, suffix: str) -> bool:
        if suffix == "a":  # For exactly one chip.
            return code == device
        if kind == "compute" and not suffix:
            return code <= device
        return bool(fits(device, code)) if fits else code <= device and code // 10 == major

    found = re.findall(r"(sm|compute)_(\d+)([af]?)", built)
    return not found or any(runs(kind, int(code), suffix) for kind, code, suffix in found)


def loaded_nccl_version() -> str | None:
    """Such as "2.27.7". torch.cuda.nccl.version() tells only what torch was built with."""
    code = ctypes.c_int()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libnccl.so.2", getattr(os, "RTLD_NOLOAD", 0)).ncclGetVersion(
            ctypes.byref(code)
        )
    number = code.value
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}" if number else None
