"""Finds a device by an identifier, as people and other programs write one."""

import contextlib
from uuid import UUID

import torch

from . import _resolve
from ._properties import DeviceProperties, canonical_pci_address
from ._text import printable


def find(identifier: object, timeout: float) -> torch.device:
    kind = type(identifier)
    is_torchs = kind.__module__.startswith("torch") and kind.__name__.endswith("uuid")
    if not (is_torchs or isinstance(identifier, str | UUID)):
        raise TypeError(f"identifier must be a str or a UUID, not {kind.__name__}")
    given = str(identifier).strip()
    if not given:
        raise ValueError("identifier is empty: expected a UUID, a vendor id or a PCI address")
    devices = _resolve.list_without_starting(timeout)
    matches = _match(given.lower(), devices)
    if is_torchs and devices and not matches:
        # Under MIG, torch's object may hold the UUID of the whole card.
        cards = _resolve.locate(None)[0].backend.card_uuids(timeout)
        matches = [d for d, card in zip(devices, cards, strict=False) if str(card) == given]
    if not matches:
        raise LookupError(f"no device matches {given!r}. Visible devices:{_lines(devices)}")
    if len(matches) > 1:
        raise ValueError(f"{given!r} is ambiguous. It matches:{_lines(matches)}")
    return matches[0].device


def _match(text: str, devices: list[DeviceProperties]) -> list[DeviceProperties]:
    if address := canonical_pci_address(text):
        return [d for d in devices if canonical_pci_address(d.pci_bus_id or "") == address]
    uuid = None
    with contextlib.suppress(ValueError):
        uuid = UUID(text)
    exact = [d for d in devices if (uuid and d.uuid == uuid) or (d.vendor_id or "").lower() == text]
    return exact or [d for d in devices if (d.vendor_id or "").lower().startswith(text)]


def _lines(devices: list[DeviceProperties]) -> str:
    rows = [(d.device, d.name, d.vendor_id or d.uuid, d.pci_bus_id) for d in devices]
    return "".join("\n  " + "  ".join(map(printable, filter(None, row))) for row in rows) or " none"
