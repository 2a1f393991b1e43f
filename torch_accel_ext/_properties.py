"""The description of one device."""

import dataclasses
import re
import zlib
from collections.abc import Mapping
from typing import Any, get_args
from uuid import UUID

import torch
from torch.compiler import is_dynamo_compiling

from ._torch_private import constant_when_compiled

_SLUG_LENGTH = 100
# The types that JSON holds as text.
_AS_TEXT = (torch.device, UUID)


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
        for field, (expected, *optional) in _TYPES.items():
            value = getattr(self, field)
            if isinstance(value, bool) or not isinstance(value, (expected, *optional)):
                wanted = f"{expected.__module__}.{expected.__name__}".removeprefix("builtins.")
                raise TypeError(f"DeviceProperties.{field} must be {wanted}, not {value!r}")

    @property
    def slug(self) -> str:
        """The name and architecture in `[A-Za-z0-9._-]`, safe as a file name."""
        return _slug(self.name, self.architecture)

    def to_dict(self) -> dict[str, Any]:
        """The fields and the slug as plain JSON values."""
        values = {field: getattr(self, field) for field in _TYPES}
        plain = {field: str(v) if isinstance(v, _AS_TEXT) else v for field, v in values.items()}
        return {**plain, "slug": self.slug}


# For each field its type, and then NoneType if it is optional.
_TYPES: dict[str, tuple[Any, ...]] = {
    field.name: get_args(field.type) or (field.type,)
    for field in dataclasses.fields(DeviceProperties)
}


def from_dict(record: Mapping[str, Any]) -> DeviceProperties:
    """The inverse of `to_dict`."""
    values = {field: record[field] for field in _TYPES}
    for field, (expected, *_) in _TYPES.items():
        if expected in _AS_TEXT and values[field] is not None:
            values[field] = expected(values[field])
    return DeviceProperties(**values)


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
