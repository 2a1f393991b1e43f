"""One rank's call of the audit, from Python or from the command line."""

from __future__ import annotations

import dataclasses
import datetime
import json
import re
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import wait
from typing import Any, Literal, TypeAlias

import torch.distributed as dist

from ..._api import Device
from ..._query.resolving import split
from ..._support.processes import check_timeout
from ..judging import Process, Rules, Turnout, judge
from ..report import AuditReport, Finding, decode, encode
from . import launchers
from .deadline import TOO_LATE, Deadline, in_background
from .exchange import Claim, Exchange
from .job import locate
from .record import BY_LOCAL_RANK, OwnRecord

# A rank reports the job's verdict, or reads it, or reports for those who came too late for it, or
# has only a view of its own.
Role: TypeAlias = Literal["reporter", "reader", "latecomer", "outsider"]
Publish: TypeAlias = Callable[[AuditReport, Role], None]


def audit(
    *,
    device: Device = None,
    store: dist.Store | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    timeout: float = 60.0,
    require_name: str | re.Pattern[str] | None = None,
    allow_shared: bool = False,
    strict: bool = False,
    devices_per_host: int | None = None,
) -> AuditReport:
    """Compare the hardware of all ranks. Every rank calls this, and all get the same verdict.

    Records go through a c10d store, never a collective, so this works before NCCL starts and with
    any backend. In a lone process it reports that process. It starts the device's runtime.

    Args:
        device: The device to describe; by default this thread's current one.
        store: By default that of the default process group, else torchrun's, else one that
            a rank opens for this call.
        rank: By default from the default process group, else from torchrun, MPI or Slurm.
        world_size: By default from the same source.
        timeout: Seconds for the whole call. The last tenth, at least 1 s, is for agreeing on the
            verdict. The call can exceed a timeout under 10 s by up to a second.
        require_name: A regular expression to search for in each device's name.
        allow_shared: Make `shared_device` a warning.
        strict: Make a warning fail the audit too.
        devices_per_host: How many devices each host's ranks must see between them. Each of those
            is then judged, whether or not a rank uses it. 0 says that the job needs none.

    For the arguments after `timeout`, only rank 0's values are used.
    """
    split(device)  # A malformed argument is the caller's mistake, not a finding.
    rules: dict[str, Any] = {"require_name": require_name, "devices_per_host": devices_per_host}
    rules.update(allow_shared=allow_shared, strict=strict)
    return Call(timeout, rules, store=store, rank=rank, world_size=world_size).run(device)


class Call:
    """Checks the arguments. Then asks the device, while a thread takes part in the exchange."""

    def __init__(self, timeout: float, rules: dict[str, Any], **job: Any) -> None:
        check_timeout(timeout)
        self.deadline, self._rules = Deadline(timeout), Rules(**rules)
        self.job = locate(**job)
        self.own = OwnRecord(self.job.rank, launchers.local_rank(self.job.place), self.deadline)
        self._report: AuditReport | None = None
        self._lock = threading.Lock()

    def run(self, device: object = BY_LOCAL_RANK, publish: Publish | None = None) -> AuditReport:
        """`publish` gets the report once, before this rank waits for any other to read it."""
        self._publish, self._judges_all = publish, device is BY_LOCAL_RANK
        if self.job.world_size == 1:
            self.own.complete(device, is_alone=True)
            return self._alone()
        exchange = in_background(self._keep_trying)
        try:
            self.own.complete(device, is_alone=False)
            # The extra moment lets the thread see the deadline for itself, and drop the store.
            wait([exchange], max(self.deadline.left(), 0) + 0.1)
        except BaseException:
            self.deadline.expire()
            wait([exchange], 2)  # Python aborts if it exits while a thread is inside the store.
            raise
        self.deadline.expire()
        trouble = exchange.result() if exchange.done() else self.job.explain(TimeoutError(TOO_LATE))
        return self._report or self._alone(self._unreachable(trouble))

    def _keep_trying(self) -> str:
        """Returns the trouble as text: an exception would keep the store alive."""
        while True:
            try:
                self._take_part()
                return ""
            except (OSError, RuntimeError, ValueError) as error:
                # The store may have been that of a process group or a job which was just ending.
                may_retry = self.job.is_hosted_by_a_rank and not self._report
                if not may_retry or self.deadline.until_cutoff() <= 0:
                    return self.job.explain(error)
            time.sleep(0.1)

    def _take_part(self) -> None:
        job, store = self.job, self.job.connect(self.deadline)
        exchange = Exchange(store, job, self.own, self.deadline)
        verdict = exchange.agree(self._judge)
        report = self._judged if exchange.has_judged else decode(verdict)
        if report.ok and exchange.ticket > report.world_size:
            message = f"more than {job.world_size} processes took part. Give each its own rank."
            hosts = (str(self.own.value["host"]),)
            self._alone(Finding("inconsistent_job", "error", (job.rank,), message, hosts))
        elif not exchange.has_judged:
            self._settle(report, "reader")
        else:
            earlier = exchange.earlier_verdict() if _missing(report) else b""
            is_late = earlier and job.rank in _missing(decode(earlier))
            self._settle(report, "latecomer" if is_late else "reporter")
        publishes = self._publish is not None
        keeps_store = job.rank == 0 and (publishes or not job.is_agent_store)
        with job.wait_for_store_to_close(store, self.deadline):
            exchange.leave(
                wait_for_report=publishes and not report.ok,
                wait_for_readers=job.is_host if job.is_hosted_by_a_rank else keeps_store,
            )

    def _judge(self, claims: list[Claim], texts: Iterable[tuple[int, bytes]]) -> bytes:
        processes = [Process(claim.rank, claim.world_size, claim.host) for claim in claims]
        self._judged = self._report_on(texts, processes, None)
        return encode(self._judged)

    def _report_on(
        self, texts: Iterable[tuple[int, bytes]], processes: list[Process], fault: Finding | None
    ) -> AuditReport:
        job, place = self.job, self.job.place
        nodes = launchers.tasks_per_node(place)
        turnout = Turnout(job.world_size, processes, nodes, job.hint, self._judges_all)
        return dataclasses.replace(
            judge(((rank, _parse(text)) for rank, text in texts), turnout, self._rules, fault),
            created_at=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
            launcher=place.launcher if place else None,
            job_id=launchers.job_name(place),
        )

    def _alone(self, fault: Finding | None = None) -> AuditReport:
        """The report of a lone process, or of a rank that has no verdict of the job's."""
        if self.job.rank != 0:
            return self._settle(self._report_on([], [], fault), "outsider")
        report = self._report_on([(0, json.dumps(self.own.value).encode())], [], fault)
        # Where another rank hosts the store, the job may have had its verdict without rank 0.
        return self._settle(report, "latecomer" if self.job.is_guest else "reporter")

    def _unreachable(self, trouble: str) -> Finding:
        """The other ranks may be healthy, so this names only the store's host, if that is known."""
        job, host = self.job, str(self.own.value["host"])
        absent = tuple(rank for rank in range(job.world_size) if rank != job.rank)
        if job.is_hosted_by_a_rank and not job.is_hosted_by_first_task and job.rank != 0:
            absent = (0,)
        names = job.address[:1] if job.address else (host,) * (job.rank == 0)
        is_here = job.is_host or names in (("127.0.0.1",), ("localhost",))
        return Finding("missing_rank", "error", absent, trouble, (host,) if is_here else names)

    def _settle(self, report: AuditReport, role: Role) -> AuditReport:
        """The first report stands."""
        with self._lock:
            if self._report is None:
                if self._publish:
                    self._publish(report, role)
                self._report = report
            return self._report


def _parse(text: bytes) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _missing(report: AuditReport) -> tuple[int, ...]:
    return next((f.ranks for f in report.findings if f.kind == "missing_rank"), ())
