"""The wording that the checks share. A finding stays short, whatever the size of the job."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from ..._support.text import shorten
from .. import identity
from ..identity import MOST_OF_A_KIND
from ..ranges import host_list, phrase
from ..report import Finding
from ..schema import Record
from .evidence import Process

Severity: TypeAlias = Literal["error", "warning"]
_MOST_ADDRESSES = 3


def one(kind: str, severity: Severity, records: list[Record], message: str) -> Finding:
    hosts = unique(record["host"] for record in records)
    return Finding(kind, severity, identity.ranks(records), message, hosts)


def each(
    kind: str, severity: Severity, cases: list[list[Record]], describe: Callable[[Any], str]
) -> Iterator[Finding]:
    for case in cases[:MOST_OF_A_KIND]:
        yield one(kind, severity, case, describe(case))
    if rest := [record for case in cases[MOST_OF_A_KIND:] for record in case]:
        message = f"{len(cases) - MOST_OF_A_KIND} more such cases, among {who(rest)}."
        yield one(kind, severity, rest, message)


def mixed(
    kind: str, kinds: Mapping[str, list[Record]], advice: str, with_addresses: bool = False
) -> Iterator[Finding]:
    if len(kinds) > 1:
        (usual, majority), *minority = kinds.items()
        odd = "; ".join(
            f"{shorten(text, 80)} on {who(same, with_addresses)}" for text, same in minority[:2]
        )
        more = f"; {len(minority) - 2} more kinds" if len(minority) > 2 else ""
        records = [record for _, same in minority for record in same]
        total = len(majority) + len(records)
        noun = "ranks" if total == len(identity.ranks(majority + records)) else "devices"
        rest = f"{shorten(usual, 80)} on {len(majority)} of {total} {noun}"
        yield one(kind, "warning", records, f"{odd}{more}, against {rest}: {advice}.")


def of_processes(kind: str, some: list[Process], text: str) -> Iterator[Finding]:
    if some:
        ranks, hosts = tuple(sorted({p.rank for p in some})), unique(p.host for p in some)
        yield Finding(kind, "error", ranks, text.format(place(ranks, hosts)), hosts)


def unique(hosts: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(hosts)))


def who(records: list[Record], with_addresses: bool = False) -> str:
    ranks = identity.ranks(records)
    cards = [r["device"] and r["device"]["pci_bus_id"] for r in records[: _MOST_ADDRESSES + 1]]
    if with_addresses and len(cards) <= _MOST_ADDRESSES and all(cards):
        spots = (f"{identity.node(r)} at {card}" for r, card in zip(records, cards, strict=True))
        return f"{phrase(ranks)} ({', '.join(shorten(spot, 80) for spot in unique(spots))})"
    return place(ranks, unique(map(identity.node, records)))


def place(ranks: Sequence[int], hosts: Sequence[str]) -> str:
    return phrase(ranks) + (f" ({host_list(hosts, 140)})" if hosts else "")
