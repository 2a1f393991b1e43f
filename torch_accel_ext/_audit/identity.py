"""Which records describe one physical device, and which the same kind of hardware."""

import collections
import itertools
import re
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from .._backends import BUILT_IN
from .._support.text import shorten
from .schema import Record

_Key = TypeVar("_Key", bound=Hashable)
_Facts = tuple[str, ...]

# Beyond this many groups, or findings of a kind, the rest become one. The verdict stays small.
MOST_OF_A_KIND = 16
_GLOBAL_ID = re.compile("|".join(kind.global_id.pattern for kind in BUILT_IN if kind.global_id))
_INSTANCES = tuple(kind.partition_prefix for kind in BUILT_IN if kind.partition_prefix)
_SHARING_VENDORS = {kind.vendor for kind in BUILT_IN if kind.partitions_may_share_an_id}
WITHOUT_DEVICE = {"no_accelerator": "no accelerator", "failed": "query failed"}


def group(records: Iterable[Record], key: Callable[[Record], _Key]) -> dict[_Key, list[Record]]:
    """The records in groups: the largest first, and among equals the one with the lowest rank."""
    groups = collections.defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return dict(sorted(groups.items(), key=lambda item: -len(item[1])))


def machine(record: Record) -> str:
    return str(record.get("machine_id") or record["host"])


def node(record: Record) -> str:
    return str(record.get("node") or record["host"])


def host(record: Record) -> tuple[str, str]:
    return machine(record), node(record)


def is_instance(card: Record) -> bool:
    return bool((card["vendor_id"] or "").startswith(_INSTANCES) or " MIG " in card["name"])


def id_of(card: Record) -> str | None:
    return card["uuid"] or (None if is_instance(card) else card["pci_bus_id"])


def key(record: Record, card: Record, visible: list[Record]) -> Hashable:
    """The same for one device, whichever rank sees it. Without an id, its index must do."""
    if not (own_id := id_of(card)):
        return machine(record), record["host"], repr(record["masks"]), card["device"]
    # Some vendors derive a UUID from the PCI address, and all Jetsons of a model may have one.
    if _GLOBAL_ID.fullmatch(card["vendor_id"] or "") and not card.get("is_integrated"):
        return str(card["vendor_id"])
    # Partitions may show their card's id. But one runtime's indices are different devices.
    if card.get("vendor") in _SHARING_VENDORS:
        parts = [other["device"] for other in visible if id_of(other) == own_id]
        if card["device"] in parts[1:]:
            return machine(record), own_id, parts.index(card["device"])
    return machine(record), own_id


def build(record: Record) -> tuple[str, str]:
    return record["torch_version"], record["runtime_version"] or ""


def driver(record: Record) -> tuple[str, str]:
    """The parts of "595.45.04 for CUDA 13.2". A host may know only one of them."""
    module, cuda, version = (record.get("driver_version") or "").partition("CUDA ")
    return module.removesuffix(" for "), cuda + version


def agree(one: Iterable[object], other: Iterable[object]) -> bool:
    """What one side does not know is no difference."""
    return all(not a or not b or a == b for a, b in zip(one, other, strict=True))


def alike(records: list[Record], facts: Callable[[Record], _Facts]) -> dict[_Facts, list[Record]]:
    """Like `group`, but a rank that knows less joins a large group that it agrees with."""
    merged: dict[_Facts, list[Record]] = {}
    for known, same in sorted(group(records, facts).items(), key=lambda item: item[0].count("")):
        fitting = (k for k in itertools.islice(merged, MOST_OF_A_KIND) if agree(k, known))
        merged.setdefault(next(fitting, known), []).extend(same)
    return dict(sorted(merged.items(), key=lambda item: -len(item[1])))


def groups(records: list[Record]) -> list[tuple[str, tuple[int, ...]]]:
    """The ranks on each kind of hardware, and those without any. The most common comes first."""
    kinds = by_hardware([record for record in records if record["device"]])
    without = group((r for r in records if not r["device"]), lambda r: WITHOUT_DEVICE[r["status"]])
    found = [(shorten(text, 100), ranks(same)) for text, same in (*kinds.items(), *without.items())]
    found.sort(key=lambda each: (-len(each[1]), each[1][0]))
    if rest := sorted(rank for _, some in found[MOST_OF_A_KIND:] for rank in some):
        found[MOST_OF_A_KIND:] = [("other hardware", tuple(rest))]
    return found


def ranks(records: Iterable[Record]) -> tuple[int, ...]:
    return tuple(sorted({record["rank"] for record in records}))


def by_hardware(records: list[Record]) -> dict[str, list[Record]]:
    """The records with a device, under its name and whatever tells devices of that name apart."""
    kinds: dict[str, list[Record]] = collections.defaultdict(list)
    for name, namesakes in group(records, lambda record: record["device"]["name"]).items():
        variants = _variants(namesakes)
        differs = [len(set(column) - {""}) > 1 for column in zip(*variants, strict=True)]
        for facts, same in variants.items():
            details = ", ".join(filter(None, itertools.compress(facts, differs)))
            kinds[f"{name} ({details})" if details else name] += same
    return dict(sorted(kinds.items(), key=lambda item: (-len(item[1]), item[1][0]["rank"])))


def _variants(namesakes: list[Record]) -> dict[_Facts, list[Record]]:
    rounded, smallest = {}, 0
    for size in sorted({record["device"]["total_memory"] or 0 for record in namesakes}):
        smallest = smallest if is_same_memory(smallest, size) else size
        rounded[size] = memory(smallest)

    def facts(record: Record) -> _Facts:
        card = record["device"]
        return (
            card.get("architecture") or "",
            compute_units(card),
            rounded[card["total_memory"] or 0],
        )

    return alike(namesakes, facts)


def is_same_memory(smaller: int, larger: int) -> bool:
    """ECC and the driver keep up to a sixteenth of one model's memory. We allow a tenth."""
    return 10 * larger <= 11 * smaller


def memory(size: int) -> str:
    return f"{size / 2**30:.3g} GiB" if 0 < size < 2**63 else ""


def compute_units(card: Record) -> str:
    return f"{card['compute_units']} compute units" if card.get("compute_units") else ""
