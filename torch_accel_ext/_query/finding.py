"""Finds a device by an identifier, as people and other programs write one."""

import contextlib
import re
from uuid import UUID

import torch

from .._properties import DeviceProperties
from .._support.text import printable
from . import resolving

# lspci leaves out the domain and the kernel's Xid messages the function. Some tools add a prefix.
_ADDRESS = re.compile(
    r"(?:pci[:@]|gpu ?)?(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}):([0-9a-f]{2})(?:\.([0-7]))?"
)
_FEWEST_DIGITS = 4


def find(identifier: object, timeout: float) -> torch.device:
    kind = type(identifier)
    is_torchs = kind.__module__.startswith("torch") and kind.__name__.endswith("uuid")
    if not (is_torchs or isinstance(identifier, str | UUID)):
        raise TypeError(f"identifier must be a str or a UUID, not {kind.__name__}")
    # What comes along when text is copied from a file, a tool's output or a chat.
    given = str(identifier).strip().strip("\ufeff\u200b\xa0\"'`() ").removesuffix("...").rstrip("…")
    text = re.sub(r"^uuid[:=]\s*", "", given.lower())
    if not text:
        raise ValueError("identifier is empty: expected a UUID, a vendor id or a PCI address")
    devices = resolving.list_without_starting(timeout)
    matches = _match(text, devices)
    if is_torchs and devices and not matches:
        # Under MIG, torch's object may hold the UUID of the whole card.
        cards = resolving.locate(None)[0].backend.card_uuids(timeout)
        matches = [d for d, card in zip(devices, cards, strict=False) if str(card) == given]
    if not matches:
        problem = _why_not(text, devices).format(repr(given))
        raise LookupError(f"{problem}. Visible devices:{_lines(devices)}")
    if len(matches) > 1:
        raise ValueError(f"{given!r} is ambiguous. It matches:{_lines(matches)}")
    return matches[0].device


def _match(text: str, devices: list[DeviceProperties]) -> list[DeviceProperties]:
    if same := [d for d in devices if (d.vendor_id or "").lower() == text]:
        return same
    if wanted := _ADDRESS.fullmatch(text):
        return [d for d in devices if _is_at(wanted, d)]
    number = re.fullmatch(r"0x([0-9a-f]{1,16})", text)  # rocm-smi drops leading zeros.
    if number and (found := _match(f"gpu-{number[1]:0>16}", devices)):
        return found
    uuid = None
    with contextlib.suppress(ValueError):
        uuid = UUID(text)
    exact = [d for d in devices if uuid and d.uuid == uuid]
    return exact or [d for d in devices if _begins_with(text, d)]


def _is_at(wanted: re.Match[str], device: DeviceProperties) -> bool:
    own = _ADDRESS.fullmatch((device.pci_bus_id or "").strip().lower())
    return own is not None and all(
        theirs is None or int(theirs, 16) == int(ours or "0", 16)
        for theirs, ours in zip(wanted.groups(), own.groups(), strict=True)
    )


def _begins_with(text: str, device: DeviceProperties) -> bool:
    vendor_id = (device.vendor_id or "").lower()
    if len(text) < _FEWEST_DIGITS and text.isdecimal():
        return False  # That is an index.
    forms = [vendor_id]
    if len(text) >= _FEWEST_DIGITS:
        forms.append(re.sub(r"^(gpu|mig)-", "", vendor_id))
        forms += [str(device.uuid), device.uuid.hex] if device.uuid else []
    return any(form.startswith(text) for form in forms)


def _why_not(text: str, devices: list[DeviceProperties]) -> str:
    """A message, with a place for the identifier."""
    if text.startswith("mig-gpu-"):
        return (
            "{} has the old form MIG-GPU-<card>/<instance>/<instance>, which CUDA does not report. "
            "Use the form MIG-<UUID> that `nvidia-smi -L` prints with driver 470 or later"
        )
    if "," in text:
        return "{} is a list: pass one identifier at a time"
    if re.fullmatch(r"([a-z]+:)?[0-9]{1,3}", text):
        return "{} is an index and no identity: pass it to get_device_properties"
    if _ADDRESS.fullmatch(text):
        if any(d.pci_bus_id is None for d in devices):
            return "{} is a PCI address, but the backend gives none for some or all devices"
    elif devices and not any(d.uuid or d.vendor_id for d in devices):
        return "{} cannot be found, because the backend gives no UUID or vendor id"
    return "no device matches {}"


def _lines(devices: list[DeviceProperties]) -> str:
    rows = [(d.device, d.name, d.vendor_id or d.uuid, d.pci_bus_id) for d in devices]
    return "".join("\n  " + "  ".join(map(printable, filter(None, row))) for row in rows) or " none"
