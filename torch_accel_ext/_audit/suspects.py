"""The nodes in which a fault lies. Naming too few is better than draining a healthy one.

A fault counts only beside a host that is free of it. Otherwise it may be the job's or the user's.
A lone host has no such peer, so it counts only under `devices_per_host`, and only if most of its
own cards are as the rules ask.
"""

import collections
import re
from collections.abc import Iterable, Iterator, Sequence

from . import identity
from .hosts import Host, granted, sees_all_granted
from .schema import Record

_CALLERS_ERRORS = "ValueError", "TypeError", "UnsupportedBackendError"


def find(
    findings: Iterable[Record],
    hosts: list[Host],
    require_name: re.Pattern[str] | None = None,
    devices_per_host: int | None = None,
    planned: Sequence[str] = (),
) -> tuple[str, ...]:
    ranks: dict[str, set[int]] = collections.defaultdict(set)
    for finding in findings:
        if finding["severity"] == "error":
            ranks[finding["kind"]].update(finding["ranks"])
    found = {
        *_wrong_cards(
            hosts, ranks["unexpected_device"], require_name if devices_per_host else None
        ),
        *_short(hosts, devices_per_host or 0),
        *_failing(hosts, ranks["query_failed"]),
        *(() if ranks["inconsistent_job"] else _silent(hosts, ranks["missing_rank"], planned)),
    }
    machines = collections.Counter(host.name for host in hosts)
    return tuple(sorted(name for name in found if machines[name] <= 1))


def _wrong_cards(hosts: list[Host], ranks: set[int], name: re.Pattern[str] | None) -> list[str]:
    def users(host: Host) -> list[int]:
        return [r["rank"] for r in host.records if r["device"] and r["device"]["device"] != "cpu"]

    if len(hosts) == 1 and name:
        fitting = [card for card in hosts[0].cards if name.search(card["name"])]
        is_achievable = 2 * len(fitting) > len(hosts[0].cards)
    else:
        is_achievable = any(users(host) and ranks.isdisjoint(users(host)) for host in hosts)
    return [host.name for host in hosts if is_achievable and not ranks.isdisjoint(users(host))]


def _short(hosts: list[Host], wanted: int) -> Iterator[str]:
    most = max((len(host.cards) for host in hosts), default=0)
    if most >= wanted or (len(hosts) == 1 and 2 * most > wanted):
        for host in hosts:
            # A host that shows no card at all is one of the failing.
            sees_some = any(record.get("visible") for record in host.records)
            if (
                sees_some
                and len(host.cards) < wanted
                and not all(map(sees_all_granted, host.records))
            ):
                yield host.name


def _failing(hosts: list[Host], ranks: set[int]) -> list[str]:
    """If most hosts fail, the job may ask too much of them, such as a newer driver."""
    sound = [host for host in hosts if ranks.isdisjoint(identity.ranks(host.records))]
    builds = {identity.build(record) for host in sound for record in host.records}
    usual_count = min((len(host.cards) for host in sound), default=0)

    def is_at_fault(host: Host, record: Record) -> bool:
        error = record["error"] or record.get("visible_error")
        return (
            record["rank"] in ranks
            and bool(error and not error.startswith(_CALLERS_ERRORS))
            and identity.build(record) in builds
            and granted(record) != 0
            and (record["status"] != "no_accelerator" or len(host.cards) < usual_count)
        )

    failing = [host.name for host in hosts if any(is_at_fault(host, r) for r in host.records)]
    return failing if 2 * len(sound) >= len(hosts) else []


def _silent(hosts: list[Host], ranks: set[int], planned: Sequence[str]) -> set[str]:
    """Unless most hosts have met, it may be they that came late."""
    if not planned or any(planned[r["rank"]] != host.name for host in hosts for r in host.records):
        return set()
    silent = set(planned) - {name for rank, name in enumerate(planned) if rank not in ranks}
    return silent if len(silent) < len(hosts) else set()
