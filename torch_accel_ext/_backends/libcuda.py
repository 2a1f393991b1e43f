"""The binding of NVIDIA's driver library. No function here creates a context.

Run as a script, it is the child process that lists the devices. Importing torch takes seconds, so
this file uses the standard library alone.
"""

import contextlib
import ctypes
import os
import signal
from collections.abc import Callable
from typing import NamedTuple

ANSWER_MARK = "torch_accel_ext answer: "
LIFETIME_VARIABLE = "TORCH_ACCEL_EXT_CHILD_SECONDS"
NO_DRIVER = 34  # The status that the toolkit's stub of the library gives.
NO_DEVICE = 100

_LIBRARY = "libcuda.so.1"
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
        return ctypes.CDLL(_LIBRARY, os.RTLD_NOLOAD)
    return None


def count_if_started() -> int | None:
    """The number of devices if the driver has started, and found some, in this process."""
    driver, count = _loaded(), ctypes.c_int()
    return count.value if driver and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 else None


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


def start() -> int:
    """Start the driver, and return its status. Ask `parent_may_have_started` first."""
    try:
        return int(ctypes.CDLL(_LIBRARY).cuInit(0))
    except OSError:
        return NO_DRIVER


def describe(index: int) -> Device:
    """The driver must have started."""
    driver = ctypes.CDLL(_LIBRARY)

    def call(function: str, *arguments: object) -> None:
        if status := getattr(driver, function)(*arguments):
            raise RuntimeError(f"{function} failed: {explain(status)}")

    device, number, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    name, address, uuid, card = map(ctypes.create_string_buffer, (256, 256, 16, 16))
    call("cuDeviceGet", ctypes.byref(device), index)
    call("cuDeviceGetName", name, len(name), device)
    if driver.cuDeviceGetPCIBusId(address, len(address), device):
        address.value = b""
    call("cuDeviceGetUuid_v2", uuid, device)
    call("cuDeviceGetUuid", card, device)
    call("cuDeviceTotalMem_v2", ctypes.byref(memory), device)
    attributes = {}
    for field, attribute in _ATTRIBUTES.items():
        call("cuDeviceGetAttribute", ctypes.byref(number), attribute, device)
        attributes[field] = number.value
    return Device(name.value, uuid.raw, card.raw, address.value, memory.value, **attributes)


def explain(status: int) -> str:
    text = ctypes.c_char_p()
    ctypes.CDLL(_LIBRARY).cuGetErrorString(status, ctypes.byref(text))
    return f"{(text.value or b'unknown error').decode(errors='replace')} (CUDA error {status})"


def answer(question: Callable[[], object]) -> None:
    """The child's side of child.ask: one marked line, which no other output can spoil."""
    # If the parent is killed, nobody else would end a child that hangs.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(int(os.environ.get(LIFETIME_VARIABLE, 0)))
    print(f"\n{ANSWER_MARK}{question()!a}\n", end="", flush=True)
    os._exit(0)  # A runtime can hang while it shuts down.


def _report() -> dict[str, object]:
    status, count = start(), count_if_started() or 0
    return {"status": status, "rows": [tuple(describe(index)) for index in range(count)]}


if __name__ == "__main__":
    answer(_report)
