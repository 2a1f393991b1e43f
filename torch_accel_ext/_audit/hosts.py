"""A job's records by host, for an audit of any release."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from . import identity
from .schema import Record

_ONE_DEVICE = re.compile(r"\d+([.:]\d+)?|(GPU|MIG)-.+")
_NO_DEVICE = "", "-1", "none", "NoDevFiles"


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


def granted(record: Record) -> int | None:
    """How many devices the narrowest of a rank's masks lists. A mask such as "all" lists none."""
    counts = []
    for mask in map(str, record["masks"].values()):
        entries = {entry.strip() for entry in mask.split(",")}
        if mask.strip() in _NO_DEVICE:
            counts.append(0)
        elif all(map(_ONE_DEVICE.fullmatch, entries - {""})):
            counts.append(len(entries - {""}))
    return min(counts, default=None)


def sees_all_granted(record: Record) -> bool:
    """Whether its masks, and not its host, are the reason that a rank sees no more devices."""
    count = granted(record)
    return count is not None and len(record.get("visible", ())) >= count
