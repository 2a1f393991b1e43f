"""The `list` command."""

import argparse

from .._api import get_device_properties, list_devices
from .._errors import NoAcceleratorError, UnsupportedBackendError
from .._properties import DeviceProperties
from .output import SIMULATED, notice, print_json, print_table


def visible_devices(timeout: float) -> list[DeviceProperties]:
    """At least one device, or a NoAcceleratorError that says why not. May start the runtime."""
    try:
        if devices := list_devices(timeout=timeout):
            return devices
    except UnsupportedBackendError:
        pass
    get_device_properties()
    return list_devices(timeout=timeout)


def run(options: argparse.Namespace) -> int:
    try:
        devices = visible_devices(options.timeout)
    except NoAcceleratorError as error:
        notice(f"{error}. Showing the CPU.")
        devices = [get_device_properties("cpu")]
    if options.json:
        print_json({"devices": [d.to_dict() for d in devices], "simulated": options.simulated})
        return 0
    print_table(
        ["device", "name", "memory", "architecture", "PCI address", "identity"],
        (
            [d.device, d.name, _gib(d), d.architecture, d.pci_bus_id, d.vendor_id or d.uuid]
            for d in devices
        ),
    )
    if options.simulated:
        print(SIMULATED)
    return 0


def _gib(device: DeviceProperties) -> str | None:
    return None if device.total_memory is None else f"{device.total_memory / 2**30:.1f} GiB"
