"""The RFC's helper for tests: a GPU's name according to its vendor's tool."""

import warnings

from .._api import list_devices
from .._backends.vendor_tools import TIMEOUT, TOOLS, ask_tool, entry_for, vendor_of


def get_gpu_name(vendor: str, device_id: int, *, timeout: float = TIMEOUT) -> str:
    """Return the name that the vendor's tool gives to torch's device `device_id`.

    The device is found by its UUID, since the tools number cards in their own order and ignore
    variables such as `CUDA_VISIBLE_DEVICES`. A MIG instance is named as CUDA names it: the card's
    name, "MIG" and the profile. If the tool lists some cards and complains too, each complaint
    becomes a RuntimeWarning.

    Args:
        vendor: "nvidia" for nvidia-smi or "intel" for xpu-smi.
        device_id: An index on the current accelerator.
        timeout: How many seconds the tool may take.

    Raises:
        RuntimeError: The tool is missing or hangs, or it complains and lists no card.
        LookupError: The tool does not list the device.
    """
    if vendor not in list(TOOLS):
        raise ValueError(f"vendor must be one of {list(TOOLS)}, not {vendor!r}")
    if isinstance(device_id, bool) or not isinstance(device_id, int):
        raise TypeError(f"device_id must be an int, not {device_id!r}")
    entries, complaints = ask_tool(vendor, timeout)
    for complaint in complaints:
        warnings.warn(complaint, RuntimeWarning, stacklevel=2)
    devices = [device for device in list_devices() if vendor_of(device) == vendor]
    if not 0 <= device_id < len(devices):
        raise ValueError(f"there is no {vendor} device {device_id}: torch sees {len(devices)}")
    if entry := entry_for(devices[device_id], entries):
        return entry.name
    raise LookupError(f"{TOOLS[vendor]} lists no device {devices[device_id].vendor_id}")
