"""The nodes in which a fault lies. Naming too few is better than draining a healthy one.

A fault counts only beside a host that is free of it. Otherwise it may be the job's or the user's.
A lone host has no such peer, so it counts only under `devices_per_host`, and only if most of its
own cards are as the rules ask.
"""

import collections
import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence

from . import identity, masks
from .hosts import Host
from .schema import Record

_CALLERS_ERROR = re.compile(r"^(ValueError|TypeError|UnsupportedBackendError)|forked")


@dataclasses.dataclass
class Context:
    """What the judge knows beyond the records. An audit of an earlier release has none of it."""

    require_name: re.Pattern[str] | None = None
    devices_per_host: int | None = None
    planned: Sequence[str] = ()  # The node of each rank.
    in_good_time: float = 0  # A rank that started after this may be late, and not hung.


def find(findings: Iterable[Record], hosts: list[Host], context: Context) -> tuple[str, ...]:
    ranks: dict[str, set[int]] = collections.defaultdict(set)
    for finding in findings:
        if finding["severity"] == "error":
            ranks[finding["kind"]].update(finding["ranks"])
    # A list of UUIDs fits only one host, so the launcher has copied it to the others.
    lists = (
        m for host in hosts for m in {str(m) for r in host.records for m in r["masks"].values()}
    )
    passed_on = {mask for mask, n in collections.Counter(lists).items() if n > 1 and "-" in mask}
    found = {
        *_wrong_cards(hosts, ranks, context),
        # A missing rank may have seen the cards that its host seems to lack.
        *(() if ranks["missing_rank"] else _short(hosts, context.devices_per_host or 0, passed_on)),
        *_failing(hosts, ranks["query_failed"], context, passed_on),
        *(() if ranks["inconsistent_job"] else _silent(hosts, ranks["missing_rank"], context)),
    }
    machines = collections.Counter(host.name for host in hosts)
    return tuple(sorted(name for name in found if machines[name] <= 1))


def _is_clear(host: Host, ranks: set[int]) -> bool:
    return ranks.isdisjoint(record["rank"] for record in host.records)


def _wrong_cards(hosts: list[Host], ranks: dict[str, set[int]], context: Context) -> Iterator[str]:
    def fitting(host: Host) -> int:
        name = context.require_name
        return sum(not name or bool(name.search(card["name"])) for card in host.cards)

    wrong = ranks["unexpected_device"]
    faulty = wrong | ranks["query_failed"] | ranks["missing_device"]
    good = (h for h in hosts if wrong and _is_clear(h, faulty) and fitting(h) == len(h.cards))
    most = max((len(host.cards) for host in good), default=0)
    for host in hosts:
        users = (r["rank"] for r in host.records if r["device"] and r["device"]["device"] != "cpu")
        if not wrong.isdisjoint(users):
            is_lone = len(hosts) == 1 and context.devices_per_host
            if 2 * fitting(host) > len(host.cards) if is_lone else most >= len(host.cards):
                yield host.name


def _short(hosts: list[Host], wanted: int, passed_on: set[str]) -> Iterator[str]:
    most = max((len(host.cards) for host in hosts), default=0)
    if most >= wanted or (len(hosts) == 1 and 2 * most > wanted):
        for host in (host for host in hosts if len(host.cards) < wanted):
            # A host whose ranks could not all look is one of the failing.
            has_looked = all(r["visible"] and not r["visible_error"] for r in host.records)
            if has_looked and not all(
                masks.may_explain(r, wanted, passed_on) for r in host.records
            ):
                yield host.name


def _failing(
    hosts: list[Host], ranks: set[int], context: Context, passed_on: set[str]
) -> list[str]:
    """If most hosts fail, the job may ask too much of them, such as a newer driver."""
    sound = [host for host in hosts if _is_clear(host, ranks)]
    builds = {identity.build(record) for host in sound for record in host.records}
    usual = min((len(host.cards) for host in sound), default=0)

    def is_at_fault(host: Host, record: Record) -> bool:
        error = record["error"] or record.get("visible_error")
        if record["rank"] not in ranks or not error or _CALLERS_ERROR.search(error):
            return False
        if (
            error.startswith("TimeoutError")
            and not 0 < record.get("began", 0) < context.in_good_time
        ):
            return False
        if record["status"] == "no_accelerator" and (
            len(host.cards) >= usual or masks.may_explain(record, usual, passed_on)
        ):
            return False
        return identity.build(record) in builds and masks.granted(record) != 0

    failing = [host.name for host in hosts if any(is_at_fault(host, r) for r in host.records)]
    return failing if 2 * len(sound) >= len(hosts) else []


def _silent(hosts: list[Host], ranks: set[int], context: Context) -> set[str]:
    """Unless most hosts have met, it may be they that came late."""
    planned = context.planned
    if not planned or any(planned[r["rank"]] != host.name for host in hosts for r in host.records):
        return set()
    silent = set(planned) - {name for rank, name in enumerate(planned) if rank not in ranks}
    return silent if len(silent) < len(hosts) else set()
