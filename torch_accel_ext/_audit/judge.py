"""Turns the ranks' records into findings, in time and memory linear in their number."""

import collections
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, TypeVar

from .._backends import BUILT_IN
from .._text import shorten
from .ranks import phrase
from .record import Record
from .report import AuditReport, Finding, Group

_Key = TypeVar("_Key", bound=Hashable)

# Beyond this many findings of a kind, the rest become one, so that the verdict stays small.
_MOST_PER_KIND = 16
_GLOBAL_IDS = [kind.global_id for kind in BUILT_IN if kind.global_id]
_PARTITIONS = tuple(kind.partition_prefix for kind in BUILT_IN if kind.partition_prefix)


def judge(
    received: Mapping[int, Record | None],
    world_size: int,
    require_name: re.Pattern[str] | None,
    allow_shared: bool,
) -> AuditReport:
    """`received` holds each rank that arrived, with None for a malformed record."""
    records = [record for _, record in sorted(received.items()) if record]
    devices = [record for record in records if record["device"]]
    findings = [
        *missing(received, world_size),
        *_failed(received, records),
        *_shared_devices(devices, allow_shared),
        *_unexpected(records, require_name),
        *_shared_cards(devices),
        *_mixed(
            "mixed_hardware", devices, lambda r: r["device"]["name"], "the slowest sets the pace"
        ),
        *_mixed("mixed_software", records, _software, "install the same build on every host"),
    ]
    findings.sort(key=lambda finding: finding.severity != "error")
    groups = [Group(shorten(text, 100), _ranks(same)) for text, same in _by(records, _hardware)]
    if len(groups) > _MOST_PER_KIND:
        rest = sorted(rank for group in groups[_MOST_PER_KIND:] for rank in group.ranks)
        groups[_MOST_PER_KIND:] = [Group("other hardware", tuple(rest))]
    return AuditReport(world_size, findings, groups, records)


def missing(arrived: Iterable[int], world_size: int) -> list[Finding]:
    absent = tuple(sorted(set(range(world_size)).difference(arrived)))
    if not absent:
        return []
    message = (
        f"no record from {phrase(absent)} within the timeout. "
        "Check that every rank starts and calls audit(), or raise the timeout."
    )
    return [Finding("missing_rank", "error", absent, message)]


def _failed(received: Mapping[int, Record | None], records: list[Record]) -> Iterator[Finding]:
    if garbled := tuple(sorted(rank for rank, record in received.items() if record is None)):
        message = (
            f"malformed record from {phrase(garbled)}. "
            "Check that every rank has the same version of torch_accel_ext."
        )
        yield Finding("query_failed", "error", garbled, message)
    failures = _by((r for r in records if r["status"] == "failed"), lambda r: r["error"])
    yield from _findings(
        "query_failed",
        "error",
        [same for _, same in failures],
        lambda same: (
            f"{_who(same)} could not describe the device: {shorten(same[0]['error'], 300)}"
        ),
    )
    without = [r for r in records if r["status"] == "no_accelerator" or _is_on_cpu(r)]
    if without and any(r["device"] and not _is_on_cpu(r) for r in records):
        why = shorten(without[0]["error"] or "the CPU was named as the device", 300)
        message = f"no accelerator on {_who(without)}, though other ranks have one: {why}"
        yield Finding("query_failed", "error", _ranks(without), message)


def _shared_devices(records: list[Record], allowed: bool) -> Iterator[Finding]:
    # A rank that knows only the PCI address joins the ranks that also know the UUID there.
    at_address = {_address(r): _uuid(r) for r in records if r["device"]["uuid"]}

    def identity(record: Record) -> Hashable:
        address = _address(record)
        return _uuid(record) or (address and (at_address.get(address) or address))

    def describe(same: list[Record]) -> str:
        device = same[0]["device"]
        label = shorten(device["vendor_id"] or device["uuid"] or device["pci_bus_id"], 60)
        if allowed:
            advice = "This is allowed."
        elif all(not r["device_passed"] and r["device"]["device"].endswith(":0") for r in same):
            advice = "Call torch.accelerator.set_device_index(local_rank) first."
        else:
            advice = "Give each rank a device of its own: check the masks and the ranks per host."
        return f"{_who(same)} share one {shorten(device['name'], 60)} ({label}). {advice}"

    sharers = [same for key, same in _by(records, identity) if key and len(same) > 1]
    return _findings("shared_device", "warning" if allowed else "error", sharers, describe)


def _uuid(record: Record) -> Hashable:
    device = record["device"]
    if not device["uuid"]:
        return None
    # Some vendors derive a UUID from the PCI address, so identical hosts have identical ones.
    is_global = any(form.fullmatch(device["vendor_id"] or "") for form in _GLOBAL_IDS)
    return "uuid", None if is_global else record["host"], device["uuid"]


def _address(record: Record) -> Hashable:
    address = record["device"]["pci_bus_id"]
    return ("pci", record["host"], address) if address else None


def _shared_cards(records: list[Record]) -> Iterator[Finding]:
    instances = (r for r in records if (r["device"]["vendor_id"] or "").startswith(_PARTITIONS))
    cards = _by(instances, _address)
    return _findings(
        "shared_card",
        "warning",
        [same for key, same in cards if key and len(set(map(_uuid, same))) > 1],
        lambda same: (
            f"{_who(same)} are on MIG instances of the card at "
            f"{shorten(same[0]['device']['pci_bus_id'], 20)}. "
            "Use whole cards if they are to communicate through NCCL."
        ),
    )


def _unexpected(records: list[Record], required: re.Pattern[str] | None) -> Iterable[Finding]:
    if required is None:
        return ()

    def name(record: Record) -> str | None:
        return record["device"]["name"] if record["device"] else None

    names = _by((r for r in records if r["status"] != "failed"), name)
    return _findings(
        "unexpected_device",
        "error",
        [same for key, same in names if key is None or not required.search(key)],
        lambda same: (
            f"{shorten(name(same[0]) or 'no accelerator', 60)} on {_who(same)} "
            f"does not match the required name '{shorten(required.pattern, 60)}'."
        ),
    )


def _mixed(
    kind: str, records: list[Record], label: Callable[[Record], str], advice: str
) -> Iterator[Finding]:
    kinds = _by(records, label)
    if len(kinds) > 1:
        (usual, majority), *minority = kinds
        odd = "; ".join(f"{shorten(text, 60)} on {_who(same)}" for text, same in minority[:2])
        more = f"; {len(minority) - 2} more kinds" if len(minority) > 2 else ""
        rest = f"{shorten(usual, 60)} on {len(majority)} of {len(records)} ranks"
        ranks = _ranks(record for _, same in minority for record in same)
        yield Finding(kind, "warning", ranks, f"{odd}{more}, against {rest}: {advice}.")


def _software(record: Record) -> str:
    runtime = record["runtime_version"]
    return f"torch {record['torch_version']}" + (f" with {runtime}" if runtime else "")


def _hardware(record: Record) -> str:
    if record["device"]:
        return str(record["device"]["name"])
    return "no accelerator" if record["status"] == "no_accelerator" else "query failed"


def _is_on_cpu(record: Record) -> bool:
    return bool(record["device"]) and record["device"]["device"] == "cpu"


def _by(
    records: Iterable[Record], key: Callable[[Record], _Key]
) -> list[tuple[_Key, list[Record]]]:
    """The records in groups: the largest first, and among equals the one with the lowest rank."""
    groups = collections.defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return sorted(groups.items(), key=lambda group: -len(group[1]))


def _findings(
    kind: str,
    severity: Literal["error", "warning"],
    cases: Sequence[list[Record]],
    describe: Callable[[list[Record]], str],
) -> Iterator[Finding]:
    for case in cases[:_MOST_PER_KIND]:
        yield Finding(kind, severity, _ranks(case), describe(case))
    if rest := [record for case in cases[_MOST_PER_KIND:] for record in case]:
        message = f"{len(cases) - _MOST_PER_KIND} more such cases, among {_who(rest)}."
        yield Finding(kind, severity, _ranks(rest), message)


def _ranks(records: Iterable[Record]) -> tuple[int, ...]:
    return tuple(sorted(record["rank"] for record in records))


def _who(records: list[Record]) -> str:
    hosts = {record["host"] for record in records}
    where = shorten(records[0]["host"], 40) if len(hosts) == 1 else f"{len(hosts)} hosts"
    return f"{phrase(_ranks(records))} ({where})"
