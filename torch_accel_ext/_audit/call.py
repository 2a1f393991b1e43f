"""One rank's call of `audit`."""

from __future__ import annotations

import dataclasses
import re
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from .._api import Device
from .._child import check_timeout
from .._resolve import split
from .._text import shorten
from . import launchers
from .deadline import Deadline, in_background, result_in_time
from .exchange import Exchange
from .job import Job, locate
from .judge import Claim, Judge
from .record import OwnRecord, Record
from .report import AuditReport, Finding

if TYPE_CHECKING:
    from torch.distributed import Store


def audit(
    *,
    device: Device = None,
    store: Store | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    timeout: float = 60.0,
    require_name: str | re.Pattern[str] | None = None,
    allow_shared: bool = False,
    strict: bool = False,
) -> AuditReport:
    """Compare the hardware of all ranks. Every rank calls this, and all get the same verdict.

    Records go through a c10d store, never a collective, so this works before NCCL starts and with
    any backend. In a lone process it reports that process. It starts the device's runtime.

    Args:
        device: The device to describe; by default this thread's current one.
        store: By default that of the default process group, else torchrun's, else one that
            rank 0 opens for this call.
        rank: By default from the default process group, else from torchrun, MPI or Slurm.
        world_size: By default from the same source.
        timeout: Seconds for the whole call. The last tenth, at least 1 s, is for agreeing on the
            verdict. The call can exceed a timeout under 10 s by up to a second.
        require_name: A regular expression to search for in each device's name. Only rank 0's value
            is used.
        allow_shared: Make `shared_device` a warning. Only rank 0's value is used.
        strict: Make a warning fail the audit too. Only rank 0's value is used.
    """
    check_timeout(timeout)
    deadline = Deadline(timeout)
    pattern = _compile(require_name)
    for name, flag in (("allow_shared", allow_shared), ("strict", strict)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be a bool, not {flag!r}")
    if device is not None:
        split(device)  # A malformed argument is the caller's mistake, not a finding.
    job = locate(store, rank, world_size)
    judge = Judge(job.world_size, job.place, pattern, allow_shared, strict, is_in_shell=False)
    return Call(job, judge, deadline).run(lambda own: own.describe(device, deadline))


def _compile(require_name: str | re.Pattern[str] | None) -> re.Pattern[str] | None:
    if require_name is None:
        return None
    if not isinstance(getattr(require_name, "pattern", require_name), str):
        raise TypeError(f"require_name must be a regular expression, not {require_name!r}")
    try:
        return re.compile(require_name)
    except re.error as error:
        raise ValueError(f"require_name {require_name!r} is malformed: {error}") from None


class Call:
    """Asks the device in this thread, while another takes part in the exchange.

    `publish` gets the report once, before this rank waits for any other.
    """

    def __init__(
        self,
        job: Job,
        judge: Judge,
        deadline: Deadline,
        publish: Callable[[AuditReport], None] | None = None,
    ) -> None:
        self._job, self._judge, self._deadline, self._publish = job, judge, deadline, publish
        self._own = OwnRecord(job.rank, launchers.local_rank(job.place))
        self._disputes: list[Claim] = []
        self._report: AuditReport | None = None
        self._lock = threading.Lock()

    def run(self, ask: Callable[[OwnRecord], Record]) -> AuditReport:
        if self._job.world_size == 1:
            self._own.complete(lambda: ask(self._own))
            return self._settle(self._judge.verdict({0: self._own.value}))
        exchange = in_background(self._keep_trying)
        try:
            self._own.complete(lambda: ask(self._own))
            # The extra moment lets the thread see the deadline for itself, and drop the store.
            trouble = result_in_time(exchange, self._deadline.left() + 0.1)
        except TimeoutError as error:
            trouble = str(error)
        finally:
            self._deadline.expire()
        return self._settle(self._report or self._unreachable(trouble))

    def _settle(self, report: AuditReport) -> AuditReport:
        """The first report stands. A rank that knows why it met nobody says that instead."""
        with self._lock:
            if self._report is None:
                if self._disputes and (self._job.rank == 0 or _lacks_rank_0(report)):
                    findings = self._judge.disputed(self._disputes)
                    report = dataclasses.replace(report, findings=findings)
                self._report = report
                if self._publish:
                    self._publish(report)
            return self._report

    def _keep_trying(self) -> str:
        """Returns the trouble as text: an exception would keep the store alive."""
        while True:
            try:
                self._take_part()
                return ""
            except (OSError, RuntimeError, ValueError) as error:
                # The store may have been that of a process group or a job which was just ending.
                is_needed = not self._report or self._job.rank == 0
                may_retry = self._job.is_hosted_by_rank_0 and is_needed
                if not may_retry or time.monotonic() >= self._deadline.cutoff:
                    return str(error)
            time.sleep(0.1)

    def _take_part(self) -> None:
        store = self._job.connect(self._deadline)
        exchange = Exchange(store, self._own, self._judge, self._deadline, self._disputes)
        if self._report:
            exchange.repeat(self._report)
            return
        report = self._settle(exchange.agree())
        publishes = self._publish is not None
        with self._job.wait_for_store_to_close(store, self._deadline):
            exchange.leave(
                wait_for_readers=publishes or not self._job.is_torchruns,
                wait_for_rank_0=publishes and not report.ok and bool(report.groups),
            )

    def _unreachable(self, trouble: str) -> AuditReport:
        job = self._job
        if job.connects_to_rank_0:
            absent: tuple[int, ...] = (0,)
        else:
            absent = tuple(rank for rank in range(job.world_size) if rank != job.rank)
        # The host of the store, as far as we know it. The other ranks may be healthy.
        hosts = self._judge.hosts_of([0]) or (job.address[:1] if job.address else ())
        if job.rank == 0 or hosts in (("127.0.0.1",), ("localhost",)):
            hosts = (str(self._own.value["host"]),)
        cause = shorten(trouble.partition("\n")[0], 200)
        message = f"{job.store_name} could not be reached: {cause}"
        if job.is_hosted_by_rank_0:
            message += ". If another program has that port, set MASTER_PORT."
        finding = Finding("missing_rank", "error", absent, shorten(message, 500), hosts)
        return self._judge.report([finding], records=[self._own.value] * (job.rank == 0))


def _lacks_rank_0(report: AuditReport) -> bool:
    return any(f.kind == "missing_rank" and 0 in f.ranks for f in report.findings)
