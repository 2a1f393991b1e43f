"""Turns the ranks' records into findings, in time and memory linear in their number."""

import dataclasses
import datetime
import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from .._text import shorten
from . import identity, launchers
from .identity import group
from .ranks import phrase
from .record import Record
from .report import AuditReport, Finding, Group

# Beyond this many findings of a kind, the rest become one, so that the verdict stays small.
_MOST_PER_KIND = 16
_MOST_HOSTS_IN_TEXT = 4


class Claim(NamedTuple):
    """A process that says which rank it is, of how many."""

    rank: int
    host: str
    world_size: int


@dataclasses.dataclass(frozen=True)
class Judge:
    """The job, and the rules that its caller has set."""

    world_size: int
    place: launchers.Place | None
    require_name: re.Pattern[str] | None
    allow_shared: bool
    strict: bool
    is_in_shell: bool

    def verdict(
        self,
        received: Mapping[int, Record | None],
        hosts: Mapping[int, str] | None = None,
        disputes: Sequence[Claim] = (),
    ) -> AuditReport:
        """The report on all that rank 0 has gathered.

        Args:
            received: Each rank that arrived, with None for a malformed record.
            hosts: The hosts of the ranks that arrived, for those without a record.
            disputes: The claims to a rank that another process has too, or to another size.
        """
        records = [record for rank in sorted(received) if (record := received[rank])]
        devices = [record for record in records if record["device"]]
        kinds = identity.by_hardware(devices)
        drivers = group(
            (r for r in devices if r.get("driver_version")), lambda r: r["driver_version"]
        )
        versions = group(records, operator.itemgetter("torch_version", "runtime_version"))
        software = {
            " with ".join(filter(None, (f"torch {t}", r))): v for (t, r), v in versions.items()
        }
        findings = [
            *self.disputed(disputes),
            *self.missing({*received, *(claim.rank for claim in disputes)}, bool(disputes)),
            *_malformed([rank for rank, record in received.items() if not record], hosts or {}),
            *_failed(records, devices),
            *self._shared_devices(devices),
            *self._unexpected(records),
            *_findings("shared_card", "warning", identity.shared_cards(devices), _describe_card),
            *_mixed("mixed_hardware", kinds, "the slowest sets the pace", with_addresses=True),
            *_mixed("mixed_software", software, "install the same build on every host"),
            *_mixed(
                "mixed_driver",
                {f"driver {version}": same for version, same in drivers.items()},
                "install the same driver on every host",
            ),
        ]
        findings.sort(key=lambda finding: finding.severity != "error")
        return self.report(findings, groups(records, kinds), records)

    def report(
        self, findings: list[Finding], groups: Iterable[Group] = (), records: Iterable[Record] = ()
    ) -> AuditReport:
        return AuditReport(
            self.world_size,
            findings,
            list(groups),
            list(records),
            strict=self.strict,
            created_at=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
            launcher=self.place.launcher if self.place else None,
            job_id=self.place.job_id if self.place else None,
        )

    def missing(self, arrived: Collection[int], is_disputed: bool = False) -> list[Finding]:
        absent = tuple(sorted(set(range(self.world_size)).difference(arrived)))
        if not absent:
            return []
        hosts = self.hosts_of(absent)
        advice = "Check that every rank starts and runs the audit, or raise the timeout."
        if is_disputed:
            advice = "Mend the ranks' numbers first."
        message = f"no record from {_place(absent, hosts)} within the timeout. {advice}"
        return [Finding("missing_rank", "error", absent, message, hosts)]

    def hosts_of(self, ranks: Iterable[int]) -> tuple[str, ...]:
        planned = launchers.planned_hosts(self.place)
        return _unique(planned[rank] for rank in ranks) if planned else ()

    def disputed(self, claims: Sequence[Claim]) -> list[Finding]:
        findings = []
        doubles = [claim for claim in claims if claim.world_size == self.world_size]
        others = [claim for claim in claims if claim.world_size != self.world_size]
        sizes = " or ".join(map(str, sorted({claim.world_size for claim in others})[:3]))
        for same, text in [
            (doubles, "more than one process claims to be {}. Give each a rank of its own."),
            (
                others,
                f"the ranks disagree on the job's size: it is {sizes} for {{}}, and "
                f"{self.world_size} here. Give all the same world size.",
            ),
        ]:
            if same:
                ranks = tuple(sorted({claim.rank for claim in same}))
                hosts = _unique(claim.host for claim in same)
                message = text.format(_place(ranks, hosts))
                findings.append(Finding("inconsistent_job", "error", ranks, message, hosts))
        return findings

    def _shared_devices(self, records: list[Record]) -> Iterator[Finding]:
        def describe(same: list[Record]) -> str:
            device = same[0]["device"]
            label = shorten(device["vendor_id"] or device["uuid"] or device["pci_bus_id"], 60)
            if self.allow_shared:
                advice = "This is allowed."
            elif any(r["device_passed"] or not r["device"]["device"].endswith(":0") for r in same):
                advice = (
                    "Give each rank a device of its own: check the visibility variables "
                    "and the ranks per host."
                )
            elif self.is_in_shell:
                advice = "Set LOCAL_RANK for each rank, or make only its own device visible to it."
            else:
                advice = "Call torch.accelerator.set_device_index(local_rank) first."
            return f"{_who(same)} share one {shorten(device['name'], 60)} ({label}). {advice}"

        sharers = identity.shared_devices(records)
        return _findings(
            "shared_device", "warning" if self.allow_shared else "error", sharers, describe
        )

    def _unexpected(self, records: list[Record]) -> Iterable[Finding]:
        if (required := self.require_name) is None:
            return ()

        def name(record: Record) -> str | None:
            return record["device"]["name"] if record["device"] else None

        names = group((r for r in records if r["status"] != "failed"), name)
        return _findings(
            "unexpected_device",
            "error",
            [same for key, same in names.items() if key is None or not required.search(key)],
            lambda same: (
                f"{shorten(name(same[0]) or 'no accelerator', 60)} on {_who(same, True)} "
                f"does not match the required name '{shorten(required.pattern, 60)}'."
            ),
        )


def groups(records: list[Record], kinds: Mapping[str, list[Record]]) -> list[Group]:
    """The summary's lines: the kinds of hardware, and the ranks without any."""
    labels = {"no_accelerator": "no accelerator", "failed": "query failed"}
    without = group((r for r in records if not r["device"]), lambda r: labels[r["status"]])
    found = [
        Group(shorten(text, 100), _ranks(same)) for text, same in (*kinds.items(), *without.items())
    ]
    found.sort(key=lambda each: (-len(each.ranks), each.ranks[0]))
    if len(found) > _MOST_PER_KIND:
        rest = sorted(rank for each in found[_MOST_PER_KIND:] for rank in each.ranks)
        found[_MOST_PER_KIND:] = [Group("other hardware", tuple(rest))]
    return found


def _malformed(ranks: list[int], known_hosts: Mapping[int, str]) -> Iterator[Finding]:
    if garbled := tuple(sorted(ranks)):
        hosts = _unique(known_hosts[rank] for rank in garbled if rank in known_hosts)
        message = (
            f"malformed record from {_place(garbled, hosts)}. "
            "Check that every rank has the same version of torch_accel_ext."
        )
        yield Finding("query_failed", "error", garbled, message, hosts)


def _failed(records: list[Record], devices: list[Record]) -> Iterator[Finding]:
    failures = group((r for r in records if r["status"] == "failed"), lambda r: r["error"])
    yield from _findings(
        "query_failed",
        "error",
        list(failures.values()),
        lambda same: (
            f"{_who(same)} could not describe the device: {shorten(same[0]['error'], 300)}"
        ),
    )
    on_cpu = [record for record in devices if record["device"]["device"] == "cpu"]
    without = [record for record in records if record["status"] == "no_accelerator"] + on_cpu
    if without and len(on_cpu) < len(devices):
        why = shorten(without[0]["error"] or "the CPU was named as the device", 300)
        message = f"no accelerator on {_who(without)}, though other ranks have one: {why}"
        yield _finding("query_failed", "error", without, message)


def _describe_card(same: list[Record]) -> str:
    return (
        f"{_who(same)} are on MIG instances of the card at "
        f"{shorten(same[0]['device']['pci_bus_id'], 20)}. "
        "Use whole cards if they are to communicate through NCCL."
    )


def _mixed(
    kind: str, kinds: Mapping[str, list[Record]], advice: str, with_addresses: bool = False
) -> Iterator[Finding]:
    if len(kinds) > 1:
        (usual, majority), *minority = kinds.items()
        odd = "; ".join(
            f"{shorten(text, 80)} on {_who(same, with_addresses)}" for text, same in minority[:2]
        )
        more = f"; {len(minority) - 2} more kinds" if len(minority) > 2 else ""
        rest = f"{shorten(usual, 80)} on {len(majority)} of {sum(map(len, kinds.values()))} ranks"
        records = [record for _, same in minority for record in same]
        yield _finding(kind, "warning", records, f"{odd}{more}, against {rest}: {advice}.")


def _findings(
    kind: str,
    severity: Literal["error", "warning"],
    cases: Sequence[list[Record]],
    describe: Callable[[list[Record]], str],
) -> Iterator[Finding]:
    for case in cases[:_MOST_PER_KIND]:
        yield _finding(kind, severity, case, describe(case))
    if rest := [record for case in cases[_MOST_PER_KIND:] for record in case]:
        message = f"{len(cases) - _MOST_PER_KIND} more such cases, among {_who(rest)}."
        yield _finding(kind, severity, rest, message)


def _finding(
    kind: str, severity: Literal["error", "warning"], records: list[Record], message: str
) -> Finding:
    return Finding(kind, severity, _ranks(records), message, _unique(r["host"] for r in records))


def _ranks(records: Iterable[Record]) -> tuple[int, ...]:
    return tuple(sorted(map(operator.itemgetter("rank"), records)))


def _unique(hosts: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(hosts)))


def _who(records: list[Record], with_addresses: bool = False) -> str:
    def where(record: Record) -> str:
        address = with_addresses and record["device"] and record["device"]["pci_bus_id"]
        return f"{record['host']} at {address}" if address else str(record["host"])

    return _place(_ranks(records), _unique(map(where, records)))


def _place(ranks: Sequence[int], hosts: Sequence[str]) -> str:
    shown = ", ".join(shorten(host, 70) for host in hosts[:_MOST_HOSTS_IN_TEXT])
    hidden = len(hosts) - _MOST_HOSTS_IN_TEXT
    return phrase(ranks) + (f" ({shown}{f' and {hidden} more' * (hidden > 0)})" if hosts else "")
