"""From the evidence to findings. A new rule is one function with `@_check`."""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from .._text import shorten
from . import identity, launchers, masks
from .evidence import Evidence
from .findings import Severity, each, mixed, of_claims, one, place, unique, who
from .identity import group
from .ranges import counted
from .report import Finding
from .rules import Rules
from .schema import Record

_OWN_DEVICE = (
    "Give each rank a device of its own: check the visibility variables and the ranks per host."
)


_Check: TypeAlias = Callable[[Evidence, Rules], Iterable[Finding]]
CHECKS: list[_Check] = []


def _check(function: _Check) -> _Check:
    CHECKS.append(function)
    return function


@_check
def _disputes(evidence: Evidence, rules: Rules) -> Iterator[Finding]:
    size = evidence.job.world_size
    counts = collections.Counter(c.rank for c in evidence.claims if c.world_size == size)
    doubles = [c for c in evidence.claims if c.world_size == size and counts[c.rank] > 1]
    others = [c for c in evidence.claims if c.world_size != size]
    sizes = " or ".join(map(str, sorted({claim.world_size for claim in others})[:3]))
    twice = "more than one process claims to be {}. Give each a rank of its own."
    yield from of_claims("inconsistent_job", doubles, twice)
    unequal = f"the ranks disagree on the job's size: it is {sizes} for {{}}, and {size} here."
    yield from of_claims("inconsistent_job", others, unequal)


@_check
def _missing(evidence: Evidence, rules: Rules) -> Iterator[Finding]:
    job, claims, arrived = evidence.job, evidence.claims, evidence.arrived
    if absent := tuple(rank for rank in range(job.world_size) if rank not in arrived):
        planned = launchers.planned_hosts(job.place)
        names = unique(planned[rank] for rank in absent) if planned else ()
        advice = "Check that every rank runs the audit, of one release, or raise the timeout."
        if len(claims) > len(arrived) or any(c.world_size != job.world_size for c in claims):
            advice = "Mend the ranks' numbers first."
        elif len(arrived) == 1:
            advice = f"This rank met nobody, and may be late. {advice}{job.hint}"
        message = f"no record from {place(absent, names)} within the timeout. {advice}"
        yield Finding("missing_rank", "error", absent, message, names)


@_check
def _malformed(evidence: Evidence, rules: Rules) -> Iterator[Finding]:
    ranks = evidence.arrived.difference(record["rank"] for record in evidence.records)
    claims = [claim for claim in evidence.claims if claim.rank in ranks]
    return of_claims("query_failed", claims, "malformed record from {}. Install one release.")


@_check
def _failed(evidence: Evidence, rules: Rules) -> Iterator[Finding]:
    def error(record: Record) -> str | None:
        if record["status"] == "failed":
            return f"the device: {shorten(record['error'], 300)}"
        if record["visible_error"] and (rules.devices_per_host or not record["device_known"]):
            return f"every device: {shorten(record['visible_error'], 300)}"
        return None

    failures = [same for text, same in group(evidence.records, error).items() if text]
    return each(
        "query_failed", "error", failures, lambda s: f"{who(s)} could not describe {error(s[0])}"
    )


@_check
def _no_accelerator(evidence: Evidence, rules: Rules) -> Iterator[Finding]:
    devices = evidence.on_device
    on_cpu = [record for record in devices if record["device"]["device"] == "cpu"]
    without = [r for r in evidence.records if r["status"] == "no_accelerator"] + on_cpu
    if without and len(on_cpu) < len(devices):
        why = shorten(without[0]["error"] or "the CPU was named as the device", 300)
        message = f"no accelerator on {who(without)}, though other ranks have one: {why}"
        yield one("query_failed", "error", without, message)


@_check
def _short_hosts(evidence: Evidence, rules: Rules) -> Iterable[Finding]:
    if not (wanted := rules.devices_per_host):
        return ()
    full = [host["cards"] for host in evidence.hosts if len(host["cards"]) >= wanted]
    counts = collections.Counter(a for cards in full for a in {c["pci_bus_id"] for c in cards})
    usual = {address for address, count in counts.items() if address and 2 * count > len(full)}
    faults = {}
    for host in evidence.hosts:
        if (count := len(host["cards"])) < wanted:
            lacking = sorted(usual.difference(card["pci_bus_id"] for card in host["cards"]))
            # A host of another design has other addresses, and then they say nothing.
            shown = ", ".join(lacking) if len(lacking) <= len(usual) - count else ""
            faults.update(dict.fromkeys(host["ranks"], (count, shorten(shown, 60))))

    def describe(same: list[Record]) -> str:
        count, lacking = faults[same[0]["rank"]]
        advice = f" None is at {lacking}, where the other hosts have one." * bool(lacking)
        if all(map(masks.sees_all_granted, same)):
            advice = " The visibility variables allow no more."
        return f"only {count} of {counted(wanted, 'device')} per host on {who(same)}.{advice}"

    short = group((r for r in evidence.records if r["rank"] in faults), lambda r: faults[r["rank"]])
    return each("missing_device", "error", list(short.values()), describe)


@_check
def _granted_but_absent(evidence: Evidence, rules: Rules) -> Iterator[Finding]:
    def fault(record: Record) -> tuple[int, int] | None:
        """Users list more indices than there are cards. A container's runtime does not."""
        card, seen = record["device"], len(record["visible"])
        is_whole_gpu = card and card["uuid"] and card.get("vendor") == "nvidia"
        is_exact = is_whole_gpu and list(masks.of(record)) == ["NVIDIA_VISIBLE_DEVICES"]
        if record["status"] == "no_accelerator" or (is_exact and not identity.is_instance(card)):
            granted = masks.granted(record) or 0
            return (seen, granted) if seen < granted and not record["visible_error"] else None
        return None

    def describe(same: list[Record]) -> str:
        seen, granted = fault(same[0]) or (0, 0)
        why = shorten(same[0]["error"] or "check the container's devices", 200)
        names = shorten(" and ".join(masks.of(same[0])), 80)
        return (
            f"{who(same)}: {seen} of the {counted(granted, 'device')} in {names} can be seen: {why}"
        )

    cases = [same for key, same in group(evidence.records, fault).items() if key]
    return each("missing_device", "warning", cases, describe)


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
        return f"{who(same)} {fault}. {advice}"

    severity: Severity = "warning" if rules.allow_shared else "error"
    return each("shared_device", severity, evidence.crowds, describe)


@_check
def _unexpected(evidence: Evidence, rules: Rules) -> Iterable[Finding]:
    if (required := rules.require_name) is None:
        return ()

    def name(record: Record) -> str | None:
        return record["device"]["name"] if record["device"] else None

    def describe(same: list[Record]) -> str:
        found = f"{shorten(name(same[0]) or 'no accelerator', 60)} on {who(same, True)}"
        return f"{found} does not match the required name '{shorten(required.pattern, 60)}'."

    without = [record for record in evidence.records if record["status"] == "no_accelerator"]
    names = group(evidence.in_use + without, name)
    cases = [same for key, same in names.items() if key is None or not required.search(key)]
    return each("unexpected_device", "error", cases, describe)


@_check
def _unsupported(evidence: Evidence, rules: Rules) -> Iterator[Finding]:
    def fault(record: Record) -> str:
        card = record["device"]
        model = f"{card['name']} ({card.get('architecture')})"
        return f"torch {record['torch_version']} has no kernels for {model}"

    def describe(same: list[Record]) -> str:
        return f"{shorten(fault(same[0]), 150)} on {who(same)}. Install a build that has."

    lacking = (r for r in evidence.in_use if r["device"].get("architecture") in r["lacks_kernels"])
    return each("unsupported_device", "warning", list(group(lacking, fault).values()), describe)


@_check
def _shared_cards(evidence: Evidence, rules: Rules) -> Iterator[Finding]:
    def describe(same: list[Record]) -> str:
        return (
            f"{who(same)} are on MIG instances of the card at {shorten(card(same[0])[1], 20)}. "
            "Use whole cards if they are to communicate through NCCL."
        )

    def card(record: Record) -> tuple[str, str | None]:
        return identity.machine(record), record["device"]["pci_bus_id"]

    cards = group((r for r in evidence.on_device if identity.is_instance(r["device"])), card)
    cases = [s for key, s in cards.items() if key[1] and len({r["device"]["uuid"] for r in s}) > 1]
    return each("shared_card", "warning", cases, describe)


@_check
def _mixed_hardware(evidence: Evidence, rules: Rules) -> Iterator[Finding]:
    kinds = identity.by_hardware(evidence.in_use)
    return mixed("mixed_hardware", kinds, "the slowest sets the pace", with_addresses=True)


@_check
def _mixed_software(evidence: Evidence, rules: Rules) -> Iterator[Finding]:
    labelled = {}
    for (version, runtime), same in group(evidence.records, identity.build).items():
        name = " with ".join(filter(None, (f"torch {version}", runtime)))
        variants = identity.alike(same, lambda record: (record["nccl_version"] or "",))
        for (nccl,), some in variants.items():
            labelled[f"{name} and NCCL {nccl}" if len(variants) > 1 else name] = some
    labelled = dict(sorted(labelled.items(), key=lambda item: -len(item[1])))
    return mixed("mixed_software", labelled, "install the same build on every host")


@_check
def _mixed_driver(evidence: Evidence, rules: Rules) -> Iterator[Finding]:
    known = [record for record in evidence.records if record["driver_version"]]
    kinds = identity.alike(known, identity.driver).values()
    labelled = {f"driver {same[0]['driver_version']}": same for same in kinds}
    return mixed("mixed_driver", labelled, "install the same driver on every host")
