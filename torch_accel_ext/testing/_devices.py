"""Reads the devices that a test asks for."""

from collections.abc import Iterable

import torch

from .._properties import DeviceProperties
from .._query.resolving import MAX_DEVICES


def describe_all(devices: Iterable[str | DeviceProperties]) -> list[DeviceProperties]:
    if isinstance(devices, str | bytes) or not isinstance(devices, Iterable):
        raise TypeError(f"devices must be a list of names or DeviceProperties, not {devices!r}")
    described = [_describe(device) for device in devices]
    if len(described) > MAX_DEVICES:
        raise ValueError(f"torch allows at most {MAX_DEVICES} devices, not {len(described)}")
    return described


def _describe(device: object) -> DeviceProperties:
    if isinstance(device, str):
        device = DeviceProperties(torch.device("meta"), device)
    if not isinstance(device, DeviceProperties):
        raise TypeError(f"a device must be a name or DeviceProperties, not {device!r}")
    if not (device.name.strip() or device.architecture):
        raise ValueError(f"a device needs a name, not {device.name!r}")
    return device
