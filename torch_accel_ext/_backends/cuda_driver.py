"""Asks NVIDIA's driver through ctypes, as csrc/cuda_driver.cpp does in C++.

Run as a script, it is the child process that lists the devices. The compiled extension needs
torch, whose import takes seconds, so this file uses the standard library alone.
"""

import contextlib
import ctypes
import os
import signal
from collections.abc import Callable

ANSWER_MARK = "torch_accel_ext answer: "
LIFETIME_VARIABLE = "TORCH_ACCEL_EXT_PROBE_SECONDS"
NO_DRIVER = 34  # The status that the toolkit's stub of the library gives.
NO_DEVICE = 100

_LIBRARY = "libcuda.so.1"
_COMPUTE_CAPABILITY = (75, 76)

# Name, UUID, the card's UUID, PCI address, memory, and major and minor compute capability.
Facts = tuple[bytes, bytes, bytes, bytes, int, int, int]


def count_if_started() -> int | None:
    """The number of devices if the driver has started in this process. Starts nothing."""
    with contextlib.suppress(OSError):
        count = ctypes.c_int()
        status = ctypes.CDLL(_LIBRARY, os.RTLD_NOLOAD).cuDeviceGetCount(ctypes.byref(count))
        if status in (0, NO_DEVICE):
            return count.value
    return None


def start() -> int:
    """Start the driver, and return its status."""
    try:
        return int(ctypes.CDLL(_LIBRARY).cuInit(0))
    except OSError:
        return NO_DRIVER


def describe(index: int) -> Facts:
    """The driver must have started. Creates no context."""
    driver = ctypes.CDLL(_LIBRARY)

    def call(function: str, *arguments: object) -> None:
        if status := getattr(driver, function)(*arguments):
            raise RuntimeError(f"{function} failed: {explain(status)}")

    device, major, minor, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    name, address, uuid, card = map(ctypes.create_string_buffer, (256, 256, 16, 16))
    call("cuDeviceGet", ctypes.byref(device), index)
    call("cuDeviceGetName", name, len(name), device)
    if driver.cuDeviceGetPCIBusId(address, len(address), device):
        address.value = b""
    call("cuDeviceGetUuid_v2", uuid, device)
    call("cuDeviceGetUuid", card, device)
    call("cuDeviceTotalMem_v2", ctypes.byref(memory), device)
    for value, attribute in zip((major, minor), _COMPUTE_CAPABILITY, strict=True):
        call("cuDeviceGetAttribute", ctypes.byref(value), attribute, device)
    return name.value, uuid.raw, card.raw, address.value, memory.value, major.value, minor.value


def explain(status: int) -> str:
    text = ctypes.c_char_p()
    ctypes.CDLL(_LIBRARY).cuGetErrorString(status, ctypes.byref(text))
    return f"{(text.value or b'unknown error').decode(errors='replace')} (CUDA error {status})"


def answer(question: Callable[[], object]) -> None:
    """The child's side of probe.ask: one marked line, which no other output can spoil."""
    # If the parent is killed, nobody else would end a child that hangs.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(int(os.environ.get(LIFETIME_VARIABLE, 0)))
    print(f"\n{ANSWER_MARK}{question()!a}\n", end="", flush=True)


if __name__ == "__main__":
    answer(lambda: [] if start() else [describe(i) for i in range(count_if_started() or 0)])
