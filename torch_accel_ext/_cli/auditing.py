"""The `audit` command, which the launcher starts once for each rank."""

import argparse
import contextlib
import json
import os
import signal
import threading
import time
from pathlib import Path

from .._audit import launchers
from .._audit.call import Call
from .._audit.deadline import Deadline
from .._audit.job import Job, locate
from .._audit.judge import Judge
from .._audit.record import OwnRecord, Record
from .._audit.report import AuditReport
from .listing import visible_devices
from .output import SIMULATED, drop_stdout, notice, print_json
from .saving import save

_SECONDS_TO_FINISH = 5


def run(options: argparse.Namespace) -> int:
    began, deadline = time.time(), Deadline(options.timeout)
    job = locate(None, None, None)
    if job.rank == 0:
        # A launcher ends all ranks as soon as one fails. The report must get out first.
        signal.signal(signal.SIGTERM, lambda number, _: _finish_soon(deadline, 128 + number))
    rules = options.require_name, options.allow_shared, options.strict
    judge = Judge(job.world_size, job.place, *rules, is_in_shell=True)
    is_written = True

    def publish(report: AuditReport) -> None:
        nonlocal is_written
        if not report.ok:
            _tell_torchrun(report, began)
        if job.rank == 0:
            is_written = _write(report, options)
        elif not report.groups:  # Rank 0 has not judged, so nobody else would say why we fail.
            for finding in report.findings:
                notice(f"error {finding.kind}: {finding.message}")

    def ask(own: OwnRecord) -> Record:
        # Some plug-ins work only in this thread. If one hangs here, the report still gets out.
        timer = _exit_after(deadline.left() + _SECONDS_TO_FINISH, 1, "the driver gave no answer")
        try:
            return own.describe(_own_device(job, options.timeout / 2), deadline)
        finally:
            timer.cancel()

    return 0 if Call(job, judge, deadline, publish).run(ask).ok and is_written else 1


def _finish_soon(deadline: Deadline, status: int) -> None:
    deadline.cutoff = min(deadline.cutoff, time.monotonic())
    _exit_after(_SECONDS_TO_FINISH, status, "the audit was stopped")


def _exit_after(seconds: float, status: int, cause: str) -> threading.Timer:
    def end() -> None:
        notice(f"error: {cause}")
        os._exit(status)

    timer = threading.Timer(seconds, end)
    timer.daemon = True
    timer.start()
    return timer


def _own_device(job: Job, timeout: float) -> int | None:
    """The first device of the local rank's share, or device 0 if it sees no more than its share."""
    share, local_rank = launchers.devices_per_rank(job.place), launchers.local_rank(job.place)
    # A failure here recurs in the query, which tells the other ranks of it.
    with contextlib.suppress(Exception):
        if len(visible_devices(timeout)) <= share:
            return 0
    return None if local_rank is None else local_rank * share


def _write(report: AuditReport, options: argparse.Namespace) -> bool:
    """Returns whether all has been written that anyone will read."""
    document = {**report.to_dict(), "simulated": options.simulated}
    is_whole = True
    try:
        if options.output:
            save(options.output, json.dumps(document, indent=2) + "\n")
    except BrokenPipeError:
        pass
    except OSError as error:
        notice(f"error: cannot write {options.output}: {error.strerror}")
        is_whole = False
    try:
        if options.json:
            print_json(document)
        else:
            print(f"{report}\n{SIMULATED}" if options.simulated else report, flush=True)
    except OSError as error:
        drop_stdout()
        if not isinstance(error, BrokenPipeError):
            notice(f"error: cannot print the report: {error.strerror}")
            is_whole = False
    return is_whole


def _tell_torchrun(report: AuditReport, began: float) -> None:
    """torchrun shows the earliest error file as the "root cause" of a failed job."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        details = {"py_callstack": str(report), "timestamp": str(int(began) - 1)}
        with contextlib.suppress(OSError):
            save(
                Path(path), json.dumps({"message": {"message": str(report), "extraInfo": details}})
            )
