"""What nvidia-smi and xpu-smi report: ground truth that owes nothing to torch or this package."""

import json
import re
import shutil
from typing import NamedTuple
from uuid import UUID

from .._properties import DeviceProperties, canonical_pci_address
from .._support import processes
from .._support.text import shorten
from . import built_in

TOOLS = {"nvidia": "nvidia-smi", "intel": "xpu-smi"}
TIMEOUT = 30.0

_MOST_COMPLAINTS = 16
_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# A Jetson prints its UUID without the prefix.
_CSV_ROW = re.compile(rf"(.+), (?:GPU-)?({_UUID}), (.+)")
_CARD_LINE = re.compile(rf"GPU \d+: (.+) \(UUID: (?:GPU-)?({_UUID})\)")
_MIG_LINE = re.compile(rf"MIG (\S+) +Device +\d+: \(UUID: (MIG-{_UUID})\)")


class Entry(NamedTuple):
    """A device as the vendor's tool reports it."""

    name: str
    vendor_id: str
    pci_bus_id: str | None


def vendor_of(device: DeviceProperties) -> str | None:
    """The vendor whose tool knows this device, if it is one of `TOOLS`."""
    # A registered backend may give the vendor's id without naming the vendor.
    vendor = device.vendor or (device.vendor_id and built_in(device.device).vendor)
    return vendor if vendor in TOOLS else None


def entry_for(device: DeviceProperties, entries: list[Entry]) -> Entry | None:
    wanted = [device.vendor_id]
    if vendor_of(device) == "intel" and device.vendor_id:
        # torch may show each tile as a device. xpu-smi lists the card, whose tile byte is zero.
        wanted.append("00" + device.vendor_id[2:])
    return next((e for identity in wanted for e in entries if e.vendor_id == identity), None)


def ask_tool(vendor: str, timeout: float) -> tuple[list[Entry], list[str]]:
    """The devices that the tool lists, and its complaints. One bad card does not void the rest."""
    processes.check_timeout(timeout)
    tool = _Tool(TOOLS[vendor], timeout)
    entries = _ask_nvidia_smi(tool) if vendor == "nvidia" else _ask_xpu_smi(tool)
    if tool.complaints and not entries:
        raise RuntimeError(tool.complaints[0])
    return entries, list(dict.fromkeys(tool.complaints))[:_MOST_COMPLAINTS]


class _Tool:
    def __init__(self, name: str, timeout: float) -> None:
        self._name, self._timeout = name, timeout
        self.complaints: list[str] = []

    def run(self, *arguments: str) -> str:
        if (path := shutil.which(self._name)) is None:
            raise RuntimeError(f"{self._name} is not on PATH")
        try:
            return processes.run(self._name, [path, *arguments], self._timeout).decode(
                errors="replace"
            )
        except processes.ChildError as error:
            if error.output is None:
                raise
            self.complaints.append(str(error))
            return error.output

    def lines(self, *arguments: str) -> list[str]:
        return [line.strip() for line in self.run(*arguments).split("\n") if line.strip()] or [""]

    def note_unexpected(self, output: object) -> None:
        gist = shorten(output, 200) or "nothing"
        self.complaints.append(f"{self._name} printed something unexpected: {gist}")


def _nvidia_card(name: str, uuid: str, address: str = "") -> Entry:
    name = name.strip().removesuffix(" (nvgpu)")  # The driver's name, which CUDA leaves out.
    return Entry(name, f"GPU-{uuid}", canonical_pci_address(address))


def _ask_nvidia_smi(tool: _Tool) -> list[Entry]:
    entries = {}
    for line in tool.lines("--query-gpu=name,uuid,pci.bus_id", "--format=csv,noheader"):
        if row := _CSV_ROW.fullmatch(line):
            entries[row[2]] = _nvidia_card(*row.groups())
        else:
            tool.note_unexpected(line)
    # Only this listing has the MIG instances, each under its card. It also survives a lost card.
    card = None
    for line in tool.lines("-L"):
        if row := _CARD_LINE.fullmatch(line):
            card = entries.setdefault(row[2], _nvidia_card(*row.groups()))
        elif (row := _MIG_LINE.fullmatch(line)) and card:
            entries[row[2]] = Entry(f"{card.name} MIG {row[1]}", row[2], card.pci_bus_id)
        else:
            tool.note_unexpected(line)
            if not line.startswith("MIG "):
                card = None  # The instances that follow may be another card's.
    return list(entries.values())


def _ask_xpu_smi(tool: _Tool) -> list[Entry]:
    output = tool.run("discovery", "-j").strip()
    start = max(output.find("{"), 0)
    try:
        document, end = json.JSONDecoder().raw_decode(output, start)
        listed = list(document["device_list"] or ())
    except (ValueError, TypeError, KeyError, RecursionError):
        tool.note_unexpected(output)
        return []
    if around := (output[:start] + output[end:]).strip():
        tool.note_unexpected(around)
    entries = []
    for entry in listed:
        try:
            address = canonical_pci_address(entry.get("pci_bdf_address") or "")
            entries.append(Entry(entry["device_name"].strip(), str(UUID(entry["uuid"])), address))
        except (ValueError, TypeError, KeyError, AttributeError):
            tool.note_unexpected(json.dumps(entry))
    return entries
