"""The public questions about all devices, which start no runtime in this process."""

import contextlib
from uuid import UUID

import torch

from . import _dispatch
from ._child import check_timeout
from ._properties import DeviceProperties, canonical_pci_address
from ._text import printable


def list_devices(*, timeout: float = _dispatch.SURVEY_TIMEOUT) -> list[DeviceProperties]:
    """Describe every visible device of the current accelerator; none if there is no accelerator.

    This never starts a runtime in this process: a later fork and a later change of
    `CUDA_VISIBLE_DEVICES` still work. Unless the runtime has started already, a short-lived child
    process is asked, once for each environment.

    Args:
        timeout: How many seconds the child process may take.

    Raises:
        RuntimeError: The child process died or took too long.
        UnsupportedBackendError: Only this process could answer, by starting the runtime (XLA).
    """
    check_timeout(timeout)
    return _dispatch.survey(timeout)


def find_device(identifier: object, *, timeout: float = _dispatch.SURVEY_TIMEOUT) -> torch.device:
    """Return the visible device with this identity. It is as safe as `list_devices`.

    Args:
        identifier: A `uuid.UUID`, torch's own uuid object, or text in any letter case: a UUID, a
            `vendor_id` or an unambiguous prefix of one, or a PCI address.
        timeout: As for `list_devices`.

    Raises:
        LookupError: No visible device matches.
        ValueError: Several match, or the identifier is empty.
    """
    kind = type(identifier)
    is_torchs = kind.__module__.startswith("torch") and kind.__name__.endswith("uuid")
    if not (is_torchs or isinstance(identifier, str | UUID)):
        raise TypeError(f"identifier must be a str or a UUID, not {kind.__name__}")
    given = str(identifier).strip()
    if not given:
        raise ValueError("identifier is empty: expected a UUID, a vendor id or a PCI address")
    devices = list_devices(timeout=timeout)
    matches = _match(given.lower(), devices)
    if is_torchs and devices and not matches:
        # Under MIG, torch's object may hold the UUID of the whole card.
        cards = _dispatch.backend_for(_dispatch.require_accelerator()).card_uuids(timeout)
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
