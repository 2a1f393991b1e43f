"""Which records describe one physical device, and which the same kind of hardware."""

import collections
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from .._backends import BUILT_IN
from .record import Record

_Key = TypeVar("_Key", bound=Hashable)

_GLOBAL_IDS = [kind.global_id for kind in BUILT_IN if kind.global_id]
_INSTANCES = tuple(kind.partition_prefix for kind in BUILT_IN if kind.partition_prefix)
_SHARED_IDS = {kind.vendor: kind.card_id for kind in BUILT_IN if kind.card_id}
# ECC and the driver keep up to a sixteenth of one model's memory.
_SAME_MEMORY = 1.1


def group(records: Iterable[Record], key: Callable[[Record], _Key]) -> dict[_Key, list[Record]]:
    """The records in groups: the largest first, and among equals the one with the lowest rank."""
    groups = collections.defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return dict(sorted(groups.items(), key=lambda item: -len(item[1])))


def _repeated(records: list[Record], keys: list[Any]) -> list[list[Record]]:
    """The groups of records with one key. Few keys repeat, so this builds few lists."""
    counts = collections.Counter(keys)
    groups = collections.defaultdict(list)
    for record, key in zip(records, keys, strict=True):
        if key and counts[key] > 1:
            groups[key].append(record)
    return sorted(groups.values(), key=len, reverse=True)


def _machine(record: Record) -> str:
    return record.get("machine_id") or record["host"]  # type: ignore[no-any-return]


def _address(record: Record) -> Hashable:
    address = record["device"]["pci_bus_id"]
    return address and (_machine(record), address)


def _scope(record: Record) -> str | None:
    """The machine, unless the UUID is unique in the world.

    Some vendors derive a UUID from the PCI address, and all Jetsons of a model may have one.
    """
    device = record["device"]
    is_global = any(form.fullmatch(device["vendor_id"] or "") for form in _GLOBAL_IDS)
    return None if is_global and not device.get("is_integrated") else _machine(record)


def _is_instance(record: Record) -> bool:
    device = record["device"]
    return bool((device["vendor_id"] or "").startswith(_INSTANCES) or " MIG " in device["name"])


def shared_devices(records: list[Record]) -> list[list[Record]]:
    """The groups of ranks that are on one device."""
    uuids = [record["device"]["uuid"] for record in records]
    if all(uuids) and len(set(uuids)) == len(uuids):
        return []
    # A rank that knows only the PCI address joins the ranks that also know the UUID there.
    at_address = {_address(r): (_scope(r), u) for r, u in zip(records, uuids, strict=True) if u}

    def identity(record: Record, uuid: str | None) -> Hashable:
        if uuid:
            return _scope(record), uuid
        address = None if _is_instance(record) else _address(record)
        return address and at_address.get(address, address)

    sharers = _repeated(records, list(map(identity, records, uuids)))
    return [same for alike in sharers for same in _tell_partitions_apart(alike)]


def _tell_partitions_apart(alike: list[Record]) -> list[list[Record]]:
    """Partitions may show their card's id. But one runtime's indices are different devices."""
    device = alike[0]["device"]
    if not any(
        vendor == device.get("vendor") or form.fullmatch(device["vendor_id"] or "")
        for vendor, form in _SHARED_IDS.items()
    ):
        return [alike]
    views = group(alike, lambda r: (r["host"], repr(r["masks"]))).values()
    if all(len({record["device"]["device"] for record in view}) == 1 for view in views):
        return [alike]
    return [
        same for view in views for same in _repeated(view, [r["device"]["device"] for r in view])
    ]


def shared_cards(records: list[Record]) -> list[list[Record]]:
    """The groups of ranks that are on different MIG instances of one card."""
    instances = list(filter(_is_instance, records))
    cards = _repeated(instances, list(map(_address, instances)))
    return [same for same in cards if len({record["device"]["uuid"] for record in same}) > 1]


def by_hardware(records: list[Record]) -> dict[str, list[Record]]:
    """The records with a device, under its name and whatever tells devices of that name apart."""
    exact = group(records, _specification)
    namesakes = collections.defaultdict(list)
    for specification in exact:
        namesakes[specification[0]].append(specification)
    kinds: dict[str, list[Record]] = collections.defaultdict(list)
    for alike in namesakes.values():
        for specification, label in zip(alike, _labels(alike), strict=True):
            kinds[label] += exact[specification]
    return dict(sorted(kinds.items(), key=lambda item: (-len(item[1]), item[1][0]["rank"])))


def _specification(record: Record) -> tuple[Any, ...]:
    d = record["device"]
    return d["name"], d.get("architecture"), d.get("compute_units"), d["total_memory"]


def _labels(namesakes: list[tuple[Any, ...]]) -> list[str]:
    """A label for each specification of one name. The most common comes first."""
    names, architectures, units, sizes = zip(*namesakes, strict=True)
    rounded, smallest = {}, 0
    for size in sorted({size for size in sizes if size and 0 < size < 2**63}):
        smallest = smallest if size <= smallest * _SAME_MEMORY else size
        rounded[size] = f"{smallest / 2**30:.3g} GiB"
    differences = []
    for column in (
        architectures,
        [count and f"{count} compute units" for count in units],
        [rounded.get(size) for size in sizes],
    ):
        if len(set(known := list(filter(None, column)))) > 1:
            # What a rank does not know is no difference.
            differences.append([value or known[0] for value in column])
    return [
        f"{name} ({', '.join(details)})" if details else name
        for name, *details in zip(names, *differences, strict=True)
    ]
