"""Makes the report: from the checks, or from a fault that kept this rank from the exchange."""

import datetime
import time

from . import hosts, identity, launchers, summary, suspects
from .checks import CHECKS
from .deadline import Deadline
from .evidence import Evidence
from .job import Job
from .report import AuditReport, Finding, Group
from .rules import Rules
from .schema import Record


def judge(
    evidence: Evidence, rules: Rules, deadline: Deadline, fault: Finding | None = None
) -> AuditReport:
    findings = [fault] if fault else [f for check in CHECKS for f in check(evidence, rules)]
    place, records = evidence.job.place, evidence.records
    groups, by_host = identity.groups(records), hosts.gather(records, evidence.hosts)
    context = suspects.Context(rules.require_name, rules.devices_per_host)
    if not deadline.is_cut_short:  # When a job is cancelled, silence says nothing of a node.
        context.planned = launchers.planned_hosts(place)
        context.in_good_time = time.time() - deadline.timeout / 2
    suspect_nodes = () if fault else suspects.find(map(vars, findings), by_host, context)
    return AuditReport(
        evidence.job.world_size,
        sorted(findings, key=lambda finding: finding.severity != "error"),
        [Group(*each) for each in groups],
        records,
        strict=rules.strict,
        created_at=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        launcher=place.launcher if place else None,
        job_id=launchers.job_name(place),
        hosts=evidence.hosts,
        rules=rules.to_dict(),
        suspect_nodes=suspect_nodes,
        overview=summary.overview(groups, by_host, suspect_nodes, bool(rules.devices_per_host)),
    )


def unreachable(job: Job, own: Record, trouble: str) -> Finding:
    """The other ranks may be healthy, so this names only the store's host, if that is known."""
    absent = tuple(rank for rank in range(job.world_size) if rank != job.rank)
    names = launchers.planned_hosts(job.place)[:1] or list(job.address[:1] if job.address else ())
    if job.rank == 0 or names in (["127.0.0.1"], ["localhost"]):
        names = [str(own["host"])]
    absent = (0,) if job.is_hosted_by_rank_0 and job.rank != 0 else absent
    return Finding("missing_rank", "error", absent, trouble, tuple(names))


def surplus(world_size: int, own: Record) -> Finding:
    """For a process that entered a round while its verdict was being reached."""
    message = f"more than {world_size} processes took part. Give each a rank of its own."
    return Finding("inconsistent_job", "error", (own["rank"],), message, (str(own["host"]),))
