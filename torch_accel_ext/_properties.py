"""The description of one device."""

import dataclasses
import re
import zlib
from collections.abc import Mapping
from typing import Any
from uuid import UUID

import torch
from torch.compiler import is_dynamo_compiling

from ._dynamo_marks import constant_when_compiled

_SLUG_LENGTH = 100
_TYPES = {
    "device": torch.device,
    "name": str,
    "uuid": UUID,
    "vendor_id": str,
    "pci_bus_id": str,
    "total_memory": int,
    "architecture": str,
}


@dataclasses.dataclass(frozen=True)
class DeviceProperties:
    """What a backend says of one device. What it cannot say is None.

    Attributes:
        device: The device in this process. Its index means nothing in another.
        name: The hardware name as the driver gives it, trimmed.
        uuid: The same as torch's `uuid` property, but under MIG always the instance's.
        vendor_id: The identity as the vendor's tool prints it, such as "GPU-7f57f032-...".
        pci_bus_id: The address as under /sys/bus/pci, such as "0000:2a:00.0".
        total_memory: In bytes.
        architecture: Such as "sm_90" or "gfx942".
    """

    __module__ = "torch_accel_ext"

    device: torch.device
    name: str
    uuid: UUID | None = None
    vendor_id: str | None = None
    pci_bus_id: str | None = None
    total_memory: int | None = None
    architecture: str | None = None

    def __post_init__(self) -> None:
        if is_dynamo_compiling():
            return
        for field, expected in _TYPES.items():
            value = getattr(self, field)
            if value is None and field not in ("device", "name"):
                continue
            if isinstance(value, bool) or not isinstance(value, expected):
                wanted = f"{expected.__module__}.{expected.__name__}".removeprefix("builtins.")
                raise TypeError(f"DeviceProperties.{field} must be {wanted}, not {value!r}")

    @property
    def slug(self) -> str:
        """The name and architecture in `[A-Za-z0-9._-]`, safe as a file name."""
        return _slug(self.name, self.architecture)

    def to_dict(self) -> dict[str, Any]:
        """The fields and the slug as plain JSON values."""
        return {
            "device": str(self.device),
            "name": self.name,
            "uuid": None if self.uuid is None else str(self.uuid),
            "vendor_id": self.vendor_id,
            "pci_bus_id": self.pci_bus_id,
            "total_memory": self.total_memory,
            "architecture": self.architecture,
            "slug": self.slug,
        }


def from_dict(record: Mapping[str, Any]) -> DeviceProperties:
    """The inverse of `to_dict`."""
    fields = {field: record[field] for field in _TYPES}
    fields["device"] = torch.device(fields["device"])
    fields["uuid"] = fields["uuid"] and UUID(fields["uuid"])
    return DeviceProperties(**fields)


def canonical_pci_address(text: str) -> str | None:
    """A PCI address as sysfs writes it, or None if the text is none."""
    match = re.fullmatch(r"([0-9a-f]{4,8})(:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])", text.strip().lower())
    return f"{int(match[1], 16):04x}{match[2]}" if match else None


@constant_when_compiled
def _slug(name: str, architecture: str | None) -> str:
    text = name if architecture in (None, name) else f"{name} {architecture}"
    slug = re.sub(r"[^A-Za-z0-9.-]+", "_", text).strip("._-")
    if slug and len(slug) <= _SLUG_LENGTH and text.isascii():
        return slug
    # More than punctuation was lost, so a checksum keeps different names apart.
    checksum = f"{zlib.crc32(text.encode(errors='surrogatepass')):08x}"
    return f"{slug[: _SLUG_LENGTH - 9] or 'device'}_{checksum}"
