"""The description of one device."""

import dataclasses
import inspect
import re
import zlib
from collections.abc import Mapping
from typing import Any, get_args, get_origin
from uuid import UUID

import torch
from torch.compiler import is_dynamo_compiling

from .._support.marks import constant_when_compiled
from .dtypes import has_hardware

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
        vendor: "nvidia", "amd", "intel" or "apple".
        capability: torch.cuda's (major, minor). It is NVIDIA's compute capability only where
            `vendor` is "nvidia".
        compute_units: torch's count of multiprocessors, compute units, Xe cores or GPU cores. On
            AMD's RDNA cards it counts pairs of compute units.
        warp_size: The threads in a warp or wavefront.
        shared_memory_per_block: The most bytes that a kernel can get, with opting in.
        l2_cache_size: In bytes. On XPU it is the last-level cache.
        is_integrated: Whether the device shares its memory with the host.
        reported_dtypes: What the backend itself knows of floating types, as pairs such as
            ("float64", False). Ask `supports`, in which these outrank its table.
    """

    __module__ = __name__.rpartition(".")[0]

    device: torch.device
    name: str
    uuid: UUID | None = None
    vendor_id: str | None = None
    pci_bus_id: str | None = None
    total_memory: int | None = None
    architecture: str | None = None
    vendor: str | None = None
    capability: tuple[int, int] | None = None
    compute_units: int | None = None
    warp_size: int | None = None
    shared_memory_per_block: int | None = None
    l2_cache_size: int | None = None
    is_integrated: bool | None = None
    reported_dtypes: tuple[tuple[str, bool | None], ...] | None = None

    def __post_init__(self) -> None:
        if is_dynamo_compiling():
            return
        for field, types in TYPES.items():
            value = getattr(self, field)
            if not any(fits(value, kind) for kind in types):
                wanted = inspect.formatannotation(types[0])
                raise TypeError(f"DeviceProperties.{field} must be {wanted}, not {value!r}")

    @property
    def slug(self) -> str:
        """The name and architecture in `[A-Za-z0-9._-]`, safe as a file name."""
        return _slug(self.name, self.architecture)

    def supports(self, dtype: torch.dtype) -> bool | None:
        """Whether the device has hardware for this floating type, or None if that is unknown.

        A type that torch only emulates, such as bfloat16 on a T4, gives False.
        """
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch.dtype, such as torch.bfloat16, not {dtype!r}")
        if not dtype.is_floating_point:
            raise ValueError(f"supports() knows only floating types, and not {dtype}")
        facts = self.vendor, self.name, self.architecture, self.capability, self.reported_dtypes
        return has_hardware(str(dtype).removeprefix("torch."), *facts)

    def to_dict(self) -> dict[str, Any]:
        """The fields and the slug as plain JSON values."""
        return {**{field: _plain(getattr(self, field)) for field in TYPES}, "slug": self.slug}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> "DeviceProperties":
        """The inverse of `to_dict`. Unknown keys are ignored, and missing ones give None.

        Raises:
            TypeError: A value has the wrong type.
            ValueError: `device` or `name` is missing, or the text of a device or UUID is malformed.
        """
        if not isinstance(record, Mapping):
            raise TypeError(f"record must be a mapping, not {type(record).__name__}")
        for field in ("device", "name"):
            if field not in record:
                raise ValueError(f"the record has no {field!r}")
        return cls(**{field: _parse(field, record[field]) for field in TYPES if field in record})

    def __getstate__(self) -> dict[str, Any]:
        """torch.load refuses a UUID by default, and allowing that class is not our decision."""
        return {**vars(self), "uuid": _plain(self.uuid)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An earlier release's state has fewer fields, and that of 0.1 a UUID."""
        vars(self).update(state, **{field: _parse(field, state.get(field)) for field in TYPES})


# For each field its type, and then NoneType if it is optional.
TYPES: dict[str, tuple[Any, ...]] = {
    field.name: get_args(field.type) or (field.type,)
    for field in dataclasses.fields(DeviceProperties)
}


def fits(value: object, kind: Any) -> bool:
    """Like isinstance, but a bool is no int, and a tuple's items count."""
    if get_origin(kind) is not tuple:
        return isinstance(value, kind) and (kind is not int or not isinstance(value, bool))
    if not isinstance(value, tuple):
        return False
    parts = get_args(kind)
    parts = parts[:1] * len(value) if ... in parts else parts
    return len(value) == len(parts) and all(map(fits, value, parts))


def _plain(value: object) -> object:
    if isinstance(value, _AS_TEXT):
        return str(value)
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


def _parse(field: str, value: object) -> Any:
    """The inverse of `_plain`. What it does not recognise is left for the type check."""
    kind = TYPES[field][0]
    if isinstance(value, list) and get_args(kind):
        return tuple(tuple(item) if isinstance(item, list) else item for item in value)
    if not (isinstance(value, str) and kind in _AS_TEXT):
        return value
    try:
        parsed = kind(value)
    except (RuntimeError, ValueError) as error:
        hint = ", or its plug-in has not been imported" if kind is torch.device else ""
        raise ValueError(f"{field} {value!r} is malformed{hint}") from error
    if kind is torch.device and str(parsed) != value:  # torch reads "cuda:256" as "cuda:0".
        raise ValueError(f"{field} {value!r} is out of range")
    return parsed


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
