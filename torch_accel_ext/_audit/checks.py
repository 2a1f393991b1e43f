"""From the evidence to findings. A new rule is one function with `@_check`."""

import collections
import dataclasses
import datetime
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from .._text import shorten
from . import identity, launchers
from .evidence import Evidence
from .exchange import Claim
from .identity import MOST_OF_A_KIND, group
from .job import Job
from .ranges import phrase
from .report import AuditReport, Finding, Group
from .schema import Record

Severity: TypeAlias = Literal["error", "warning"]
_MOST_HOSTS_IN_TEXT = 4
_OWN_DEVICE = (
    "Give each rank a device of its own: check the visibility variables and the ranks per host."
)


@dataclasses.dataclass
class Rules:
    """What the caller asks of the job."""

    require_name: Any
    allow_shared: bool
    strict: bool

    def __post_init__(self) -> None:
        if (name := self.require_name) is not None:
            if not isinstance(getattr(name, "pattern", name), str):
                raise TypeError(f"require_name must be a regular expression, not {name!r}")
            try:
                self.require_name = re.compile(name)
            except re.error as error:
                raise ValueError(f"require_name {name!r} is malformed: {error}") from None
        for name in ("allow_shared", "strict"):
            if not isinstance(flag := getattr(self, name), bool):
                raise TypeError(f"{name} must be a bool, not {flag!r}")


_Check: TypeAlias = Callable[[Evidence, Rules], Iterable[Finding]]
_CHECKS: list[_Check] = []


def _check(function: _Check) -> _Check:
    _CHECKS.append(function)
    return function


def judge(evidence: Evidence, rules: Rules, fault: Finding | None = None) -> AuditReport:
    """Run all checks, unless a `fault` has kept the evidence from being gathered."""
    findings = [fault] if fault else [f for check in _CHECKS for f in check(evidence, rules)]
    place, records = evidence.job.place, evidence.records
    unknown = [record["rank"] for record in records if not record["device_known"]]
    notes = (f"the device of {phrase(unknown)} was not known: all in sight were judged",)
    return AuditReport(
        evidence.job.world_size,
        sorted(findings, key=lambda finding: finding.severity != "error"),
        [Group(*each) for each in identity.groups(records)],
        records,
        strict=rules.strict,
        created_at=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        launcher=place.launcher if place else None,
        job_id=place.job_id if place else None,
        hosts=evidence.hosts,
        notes=notes if unknown else (),
    )


def unreachable(job: Job, own: Record, trouble: str) -> Finding:
    """The other ranks may be healthy, so this names only the store's host, if that is known."""
    absent = tuple(rank for rank in range(job.world_size) if rank != job.rank)
    hosts = launchers.planned_hosts(job.place)[:1] or list(job.address[:1] if job.address else ())
    if job.rank == 0 or hosts in (["127.0.0.1"], ["localhost"]):
        hosts = [str(own["host"])]
    absent = (0,) if job.is_hosted_by_rank_0 and job.rank != 0 else absent
    return Finding("missing_rank", "error", absent, trouble, tuple(hosts))


def surplus(world_size: int, own: Record) -> Finding:
    """For a process that entered a round while its verdict was being reached."""
    message = f"more than {world_size} processes took part. Give each a rank of its own."
    return Finding("inconsistent_job", "error", (own["rank"],), message, (str(own["host"]),))


@_check
def _disputes(evidence: Evidence, rules: Rules) -> Iterator[Finding]:
    size = evidence.job.world_size
    counts = collections.Counter(c.rank for c in evidence.claims if c.world_size == size)
    doubles = [c for c in evidence.claims if c.world_size == size and counts[c.rank] > 1]
    others = [c for c in evidence.claims if c.world_size != size]
    sizes = " or ".join(map(str, sorted({claim.world_size for claim in others})[:3]))
    twice = "more than one process claims to be {}. Give each a rank of its own."
    yield from _of_claims("inconsistent_job", doubles, twice)
    unequal = f"the ranks disagree on the job's size: it is {sizes} for {{}}, and {size} here."
    yield from _of_claims("inconsistent_job", others, unequal)


@_check
def _missing(evidence: Evidence, rules: Rules) -> Iterator[Finding]:
    job, claims, arrived = evidence.job, evidence.claims, evidence.arrived
    if absent := tuple(rank for rank in range(job.world_size) if rank not in arrived):
        planned = launchers.planned_hosts(job.place)
        hosts = _unique(planned[rank] for rank in absent) if planned else ()
        advice = "Check that every rank runs the audit, of one release, or raise the timeout."
        if len(claims) > len(arrived) or any(c.world_size != job.world_size for c in claims):
            advice = "Mend the ranks' numbers first."
        elif len(arrived) == 1:
            advice = f"This rank met nobody, and may be late. {advice}{job.hint}"
        message = f"no record from {_place(absent, hosts)} within the timeout. {advice}"
        yield Finding("missing_rank", "error", absent, message, hosts)


@_check
def _malformed(evidence: Evidence, rules: Rules) -> Iterator[Finding]:
    ranks = evidence.arrived.difference(record["rank"] for record in evidence.records)
    claims = [claim for claim in evidence.claims if claim.rank in ranks]
    return _of_claims("query_failed", claims, "malformed record from {}. Install one release.")


@_check
def _failed(evidence: Evidence, rules: Rules) -> Iterator[Finding]:
    def error(record: Record) -> str | None:
        if record["status"] == "failed":
            return f"the device: {shorten(record['error'], 300)}"
        if record.get("visible_error") and not record["device_known"]:
            return f"every device: {shorten(record['visible_error'], 300)}"
        return None

    failures = [same for text, same in group(evidence.records, error).items() if text]
    return _findings(
        "query_failed", "error", failures, lambda s: f"{_who(s)} could not describe {error(s[0])}"
    )


@_check
def _no_accelerator(evidence: Evidence, rules: Rules) -> Iterator[Finding]:
    devices = evidence.on_device
    on_cpu = [record for record in devices if record["device"]["device"] == "cpu"]
    without = [r for r in evidence.records if r["status"] == "no_accelerator"] + on_cpu
    if without and len(on_cpu) < len(devices):
        why = shorten(without[0]["error"] or "the CPU was named as the device", 300)
        message = f"no accelerator on {_who(without)}, though other ranks have one: {why}"
        yield _finding("query_failed", "error", without, message)


@_check
def _shared_devices(evidence: Evidence, rules: Rules) -> Iterator[Finding]:
    def describe(same: list[Record]) -> str:
        device = same[0]["device"]
        label = shorten(device["vendor_id"] or identity.id_of(device), 60)
        fault = f"share one {shorten(device['name'], 60)} ({label})"
        if not all(record["device_known"] for record in same):
            fault = "see too few devices to have one each"
        if rules.allow_shared:
            advice = "This is allowed."
        elif any(r["device_passed"] or not r["device"]["device"].endswith(":0") for r in same):
            advice = _OWN_DEVICE
        else:
            advice = "Call torch.accelerator.set_device_index(local_rank) first."
        return f"{_who(same)} {fault}. {advice}"

    severity: Severity = "warning" if rules.allow_shared else "error"
    return _findings("shared_device", severity, evidence.crowds, describe)


@_check
def _unexpected(evidence: Evidence, rules: Rules) -> Iterable[Finding]:
    if (required := rules.require_name) is None:
        return ()

    def name(record: Record) -> str | None:
        return record["device"]["name"] if record["device"] else None

    def describe(same: list[Record]) -> str:
        found = f"{shorten(name(same[0]) or 'no accelerator', 60)} on {_who(same, True)}"
        return f"{found} does not match the required name '{shorten(required.pattern, 60)}'."

    without = [record for record in evidence.records if record["status"] == "no_accelerator"]
    names = group(evidence.in_use + without, name)
    cases = [same for key, same in names.items() if key is None or not required.search(key)]
    return _findings("unexpected_device", "error", cases, describe)


@_check
def _shared_cards(evidence: Evidence, rules: Rules) -> Iterator[Finding]:
    def describe(same: list[Record]) -> str:
        return (
            f"{_who(same)} are on MIG instances of the card at {shorten(card(same[0])[1], 20)}. "
            "Use whole cards if they are to communicate through NCCL."
        )

    def card(record: Record) -> tuple[str, str | None]:
        return identity.machine(record), record["device"]["pci_bus_id"]

    cards = group((r for r in evidence.on_device if identity.is_instance(r["device"])), card)
    cases = [s for key, s in cards.items() if key[1] and len({r["device"]["uuid"] for r in s}) > 1]
    return _findings("shared_card", "warning", cases, describe)


@_check
def _mixed_hardware(evidence: Evidence, rules: Rules) -> Iterator[Finding]:
    kinds = identity.by_hardware(evidence.in_use)
    return _mixed("mixed_hardware", kinds, "the slowest sets the pace", with_addresses=True)


@_check
def _mixed_software(evidence: Evidence, rules: Rules) -> Iterator[Finding]:
    kinds = group(evidence.records, lambda r: (f"torch {r['torch_version']}", r["runtime_version"]))
    labelled = {" with ".join(filter(None, parts)): same for parts, same in kinds.items()}
    return _mixed("mixed_software", labelled, "install the same build on every host")


@_check
def _mixed_driver(evidence: Evidence, rules: Rules) -> Iterator[Finding]:
    known = [record for record in evidence.records if record.get("driver_version")]
    kinds = identity.alike(known, identity.driver).values()
    labelled = {f"driver {same[0]['driver_version']}": same for same in kinds}
    return _mixed("mixed_driver", labelled, "install the same driver on every host")


def _mixed(
    kind: str, kinds: Mapping[str, list[Record]], advice: str, with_addresses: bool = False
) -> Iterator[Finding]:
    if len(kinds) > 1:
        (usual, majority), *minority = kinds.items()
        odd = "; ".join(
            f"{shorten(text, 80)} on {_who(same, with_addresses)}" for text, same in minority[:2]
        )
        more = f"; {len(minority) - 2} more kinds" if len(minority) > 2 else ""
        records = [record for _, same in minority for record in same]
        total = len(majority) + len(records)
        noun = "ranks" if total == len(identity.ranks(majority + records)) else "devices"
        rest = f"{shorten(usual, 80)} on {len(majority)} of {total} {noun}"
        yield _finding(kind, "warning", records, f"{odd}{more}, against {rest}: {advice}.")


def _findings(
    kind: str, severity: Severity, cases: list[list[Record]], describe: Callable[[Any], str]
) -> Iterator[Finding]:
    for case in cases[:MOST_OF_A_KIND]:
        yield _finding(kind, severity, case, describe(case))
    if rest := [record for case in cases[MOST_OF_A_KIND:] for record in case]:
        message = f"{len(cases) - MOST_OF_A_KIND} more such cases, among {_who(rest)}."
        yield _finding(kind, severity, rest, message)


def _finding(kind: str, severity: Severity, records: list[Record], message: str) -> Finding:
    hosts = _unique(record["host"] for record in records)
    return Finding(kind, severity, identity.ranks(records), message, hosts)


def _of_claims(kind: str, claims: list[Claim], text: str) -> Iterator[Finding]:
    if claims:
        ranks, hosts = tuple(sorted({c.rank for c in claims})), _unique(c.host for c in claims)
        yield Finding(kind, "error", ranks, text.format(_place(ranks, hosts)), hosts)


def _unique(hosts: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(hosts)))


def _who(records: list[Record], with_addresses: bool = False) -> str:
    cards = (with_addresses and r["device"] and r["device"]["pci_bus_id"] for r in records)
    hosts = (r["host"] + f" at {at}" * bool(at) for r, at in zip(records, cards, strict=True))
    return _place(identity.ranks(records), _unique(hosts))


def _place(ranks: Sequence[int], hosts: Sequence[str]) -> str:
    shown = ", ".join(shorten(host, 70) for host in hosts[:_MOST_HOSTS_IN_TEXT])
    hidden = len(hosts) - _MOST_HOSTS_IN_TEXT
    return phrase(ranks) + (f" ({shown}{f' and {hidden} more' * (hidden > 0)})" if hosts else "")
