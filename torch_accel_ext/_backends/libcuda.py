"""The binding of NVIDIA's driver library. No function here creates a context.

The child process that lists the devices imports this file. Importing torch takes seconds, so
it uses the standard library alone.
"""

import contextlib
import ctypes
import faulthandler
import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

ANSWER_MARK = "torch_accel_ext answer: "
LIFETIME_VARIABLE = "TORCH_ACCEL_EXT_CHILD_SECONDS"
NO_DRIVER = 34  # The status that the toolkit's stub of the library gives.
NO_DEVICE = 100
LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

_NOT_SUPPORTED = 801
_IMPORTED_BY = os.getpid()
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among Linux's flags of a process.
# The fields of Device that come from cuDeviceGetAttribute, with their CUdevice_attribute.
_ATTRIBUTES = {
    "major": 75,
    "minor": 76,
    "multiprocessors": 16,
    "warp_size": 10,
    "shared_memory_per_block_optin": 97,
    "l2_cache_size": 38,
    "integrated": 18,
}


class Device(NamedTuple):
    name: bytes  # Not always UTF-8.
    uuid: bytes  # Under MIG, the instance's.
    card_uuid: bytes
    knows_instances: bool  # Drivers before CUDA 11.4 give the card's UUID for both.
    pci_bus_id: bytes  # Empty if the driver cannot say.
    total_memory: int
    major: int
    minor: int
    multiprocessors: int
    warp_size: int
    shared_memory_per_block_optin: int
    l2_cache_size: int
    integrated: int


def _loaded() -> ctypes.CDLL | None:
    with contextlib.suppress(OSError):
        return ctypes.CDLL(LIBRARY, getattr(os, "RTLD_NOLOAD", 0))
    return None


def count_if_started() -> int | None:
    """The number of devices if the driver has started, and found some, in this process."""
    driver, count = _loaded(), ctypes.c_int()
    return count.value if driver and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 else None


def has_started() -> bool:
    """For repeated calls. It loads the library, since `_loaded` takes 100 µs until then."""
    count_devices = _function_that_counts()
    return count_devices is not None and count_devices(ctypes.byref(ctypes.c_int())) == 0


@functools.cache
def _function_that_counts() -> Any:
    with contextlib.suppress(OSError):
        return ctypes.CDLL(LIBRARY).cuDeviceGetCount
    return None


def parent_may_have_started() -> bool:
    """Whether this is a fork of a process that may have called cuInit.

    If that call failed, drivers from 575 on crash in another one here. The driver does not tell:
    it answers the same before cuInit as after a failed one.
    """
    is_fork = os.getpid() != _IMPORTED_BY
    # This also finds a fork from before the package was imported.
    with contextlib.suppress(OSError), open("/proc/self/stat", "rb") as stat:
        is_fork |= bool(int(stat.read().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    return is_fork and _loaded() is not None and count_if_started() is None


def runtime_lacks_a_driver() -> bool:
    """Whether torch has loaded NVIDIA's runtime, and that finds no driver. This starts nothing."""
    version = ctypes.c_int(-1)
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).cudaDriverGetVersion(ctypes.byref(version))
    return version.value == 0


def start() -> int:
    """Start the driver, and return its status. Ask `parent_may_have_started` first."""
    try:
        return int(ctypes.CDLL(LIBRARY).cuInit(0))
    except OSError:
        return NO_DRIVER


def describe(index: int) -> Device:
    """The driver must have started."""
    driver = ctypes.CDLL(LIBRARY)

    def call(function: str, *arguments: object, optional: bool = False) -> bool:
        status = getattr(driver, function, lambda *_: _NOT_SUPPORTED)(*arguments)
        if status and not (optional and status == _NOT_SUPPORTED):
            raise RuntimeError(f"{function} failed: {explain(status)}")
        return not status

    device, number, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    name, address, uuid, card = map(ctypes.create_string_buffer, (256, 256, 16, 16))
    call("cuDeviceGet", ctypes.byref(device), index)
    call("cuDeviceGetName", name, len(name), device)
    call("cuDeviceGetPCIBusId", address, len(address), device, optional=True)
    knows_instances = call("cuDeviceGetUuid_v2", uuid, device, optional=True)
    call("cuDeviceGetUuid", card, device, optional=True)
    own = uuid if knows_instances else card
    call("cuDeviceTotalMem_v2", ctypes.byref(memory), device)
    attributes = {}
    for field, attribute in _ATTRIBUTES.items():
        call("cuDeviceGetAttribute", ctypes.byref(number), attribute, device)
        attributes[field] = number.value
    return Device(
        name.value, own.raw, card.raw, knows_instances, address.value, memory.value, **attributes
    )


def version() -> str:
    """The newest CUDA that the driver supports, such as "12.2". This starts nothing."""
    number = ctypes.c_int()
    ctypes.CDLL(LIBRARY).cuDriverGetVersion(ctypes.byref(number))
    return f"{number.value // 1000}.{number.value % 1000 // 10}"


def explain(status: int) -> str:
    text = ctypes.c_char_p()
    ctypes.CDLL(LIBRARY).cuGetErrorString(status, ctypes.byref(text))
    return f"{(text.value or b'unknown error').decode(errors='replace')} (CUDA error {status})"


def answer(question: Callable[[], object]) -> None:
    """The child's side of child.ask: one marked line, which no other output can spoil."""
    # If the parent is killed, nobody else would end a child that hangs.
    faulthandler.dump_traceback_later(int(os.environ[LIFETIME_VARIABLE]), exit=True)
    print(f"\n{ANSWER_MARK}{question()!a}\n", end="", flush=True)
    os._exit(0)  # A runtime can hang while it shuts down.


def report() -> dict[str, Any]:
    status, count = start(), count_if_started() or 0
    rows = [tuple(describe(index)) for index in range(count)]
    return {"status": status, "rows": rows, "version": version() if rows else None}
