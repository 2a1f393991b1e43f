"""Records and rules in, findings and suspects out. It reads no clock, store or variable."""

from collections.abc import Iterable

from .. import hosts, identity, summary
from ..report import AuditReport, Finding, Group
from . import suspects
from .checks import CHECKS
from .evidence import Evidence, Process, Turnout
from .rules import Rules

__all__ = ["Process", "Rules", "Turnout", "judge"]


def judge(
    records: Iterable[tuple[int, object]],
    turnout: Turnout,
    rules: Rules,
    fault: Finding | None = None,
) -> AuditReport:
    """Each record comes with its rank, in their order. A `fault` takes the place of all checks."""
    evidence = Evidence(records, turnout, rules)
    findings = [fault] if fault else [f for check in CHECKS for f in check(evidence, rules)]
    groups = identity.groups(evidence.records)
    by_host, wanted = hosts.gather(evidence.records, evidence.hosts), rules.devices_per_host or 0
    reasons = {} if fault else suspects.find(by_host, evidence.lost, wanted)
    return AuditReport(
        turnout.world_size,
        sorted(findings, key=lambda finding: finding.severity != "error"),
        [Group(*each) for each in groups],
        evidence.records,
        strict=rules.strict,
        hosts=evidence.hosts,
        rules=rules.to_dict(),
        suspect_nodes=tuple(reasons),
        suspect_reasons=reasons,
        overview=summary.overview(groups, by_host, reasons, bool(wanted or evidence.lost)),
    )
