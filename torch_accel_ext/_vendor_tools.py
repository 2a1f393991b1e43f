"""What nvidia-smi and xpu-smi report: ground truth that owes nothing to torch or this package."""

import json
import re
import shutil
from typing import NamedTuple
from uuid import UUID

from . import _backends, _child
from ._api import list_devices
from ._properties import DeviceProperties, canonical_pci_address
from ._text import shorten

TOOLS = {"nvidia": "nvidia-smi", "intel": "xpu-smi"}
TIMEOUT = 30.0

_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_CSV_ROW = re.compile(rf"(.+), (GPU-{_UUID}), (\S+)")
_CARD_LINE = re.compile(rf"GPU \d+: .+ \(UUID: (GPU-{_UUID})\)")
_MIG_LINE = re.compile(rf"MIG (\S+) +Device +\d+: \(UUID: (MIG-{_UUID})\)")


class Entry(NamedTuple):
    """A device as the vendor's tool reports it."""

    name: str
    vendor_id: str
    pci_bus_id: str | None


def get_gpu_name(vendor: str, device_id: int, *, timeout: float = TIMEOUT) -> str:
    """Return the name that the vendor's tool gives to torch's device `device_id`.

    The device is found by its UUID, since the tools number cards in their own order and ignore
    variables such as `CUDA_VISIBLE_DEVICES`. A MIG instance is named as CUDA names it: the card's
    name, "MIG" and the profile.

    Args:
        vendor: "nvidia" for nvidia-smi or "intel" for xpu-smi.
        device_id: An index on the current accelerator.
        timeout: How many seconds the tool may take.

    Raises:
        RuntimeError: The tool is missing, fails, hangs or prints something unexpected.
        LookupError: The tool does not list the device.
    """
    if vendor not in list(TOOLS):
        raise ValueError(f"vendor must be one of {list(TOOLS)}, not {vendor!r}")
    if isinstance(device_id, bool) or not isinstance(device_id, int):
        raise TypeError(f"device_id must be an int, not {device_id!r}")
    entries = ask_tool(vendor, timeout)
    devices = [device for device in list_devices() if vendor_of(device) == vendor]
    if not 0 <= device_id < len(devices):
        raise ValueError(f"there is no {vendor} device {device_id}: torch sees {len(devices)}")
    if entry := entry_for(devices[device_id], entries):
        return entry.name
    raise LookupError(f"{TOOLS[vendor]} lists no device {devices[device_id].vendor_id}")


def vendor_of(device: DeviceProperties) -> str | None:
    """The vendor whose tool knows this device, if it is one of `TOOLS`."""
    vendor = _backends.built_in(device.device).vendor
    return vendor if vendor in TOOLS else None


def entry_for(device: DeviceProperties, entries: list[Entry]) -> Entry | None:
    wanted = [device.vendor_id]
    if vendor_of(device) == "intel" and device.vendor_id:
        # torch may show each tile as a device. xpu-smi lists the card, whose tile byte is zero.
        wanted.append("00" + device.vendor_id[2:])
    return next((e for identity in wanted for e in entries if e.vendor_id == identity), None)


def ask_tool(vendor: str, timeout: float) -> list[Entry]:
    _child.check_timeout(timeout)
    return _ask_nvidia_smi(timeout) if vendor == "nvidia" else _ask_xpu_smi(timeout)


def _run(tool: str, arguments: list[str], timeout: float) -> str:
    if (path := shutil.which(tool)) is None:
        raise RuntimeError(f"{tool} is not on PATH")
    return _child.run(tool, [path, *arguments], timeout).decode(errors="replace")


def _unexpected(tool: str, output: str) -> RuntimeError:
    return RuntimeError(f"{tool} printed something unexpected: {shorten(output, 200) or 'nothing'}")


def _ask_nvidia_smi(timeout: float) -> list[Entry]:
    def lines(*arguments: str) -> list[str]:
        output = _run("nvidia-smi", list(arguments), timeout)
        return [line.strip() for line in output.split("\n") if line.strip()] or [""]

    entries = {}
    for line in lines("--query-gpu=name,uuid,pci.bus_id", "--format=csv,noheader"):
        if not (row := _CSV_ROW.fullmatch(line)):
            raise _unexpected("nvidia-smi", line)
        entries[row[2]] = Entry(row[1].strip(), row[2], canonical_pci_address(row[3]))
    # Only this listing has the MIG instances, each under its card.
    card = None
    for line in lines("-L"):
        if (row := _CARD_LINE.fullmatch(line)) and row[1] in entries:
            card = entries[row[1]]
        elif (row := _MIG_LINE.fullmatch(line)) and card:
            entries[row[2]] = Entry(f"{card.name} MIG {row[1]}", row[2], card.pci_bus_id)
        else:
            raise _unexpected("nvidia-smi", line)
    return list(entries.values())


def _ask_xpu_smi(timeout: float) -> list[Entry]:
    output = _run("xpu-smi", ["discovery", "-j"], timeout)
    try:
        return [
            Entry(
                entry["device_name"].strip(),
                str(UUID(entry["uuid"])),
                canonical_pci_address(entry["pci_bdf_address"]),
            )
            for entry in json.loads(output)["device_list"]
        ]
    except (ValueError, TypeError, KeyError, AttributeError):
        raise _unexpected("xpu-smi", output.strip()) from None
