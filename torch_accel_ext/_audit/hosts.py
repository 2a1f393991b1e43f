"""A job's records by host, for an audit of any release."""

from collections.abc import Sequence
from typing import NamedTuple

from . import identity
from .schema import Record


class Host(NamedTuple):
    name: str
    records: list[Record]
    cards: list[Record]  # Before release 0.3, only those that its ranks used are known.


def gather(records: list[Record], pooled: Sequence[Record]) -> list[Host]:
    """`pooled` is the audit's `hosts`."""
    cards = {rank: host["cards"] for host in pooled for rank in host["ranks"][:1]}
    hosts = []
    for (_, name), same in identity.group(records, identity.host).items():
        if not (seen := next((cards[r["rank"]] for r in same if r["rank"] in cards), None)):
            used = {identity.key(r, r["device"], []): r["device"] for r in same if r["device"]}
            seen = list(used.values())
        hosts.append(Host(name, same, seen))
    return hosts
