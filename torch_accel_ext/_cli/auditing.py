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
from .._audit.deadline import Deadline, call_in_time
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
        # No thread has selected a device, so all of this can run in one that may be abandoned.
        return call_in_time(
            lambda: own.describe(_own_device(job, options.timeout / 2), deadline),
            deadline.cutoff - time.monotonic(),
        )

    return 0 if Call(job, judge, deadline, publish).run(ask).ok and is_written else 1


def _finish_soon(deadline: Deadline, status: int) -> None:
    deadline.cutoff = min(deadline.cutoff, time.monotonic())
    timer = threading.Timer(_SECONDS_TO_FINISH, os._exit, [status])
    timer.daemon = True
    timer.start()


def _own_device(job: Job, timeout: float) -> int | None:
    """The device of the local rank, or the first if the rank sees only its own."""
    if launchers.gives_each_rank_its_own_devices(job.place):
        return 0
    # A failure here recurs in the query, which tells the other ranks of it.
    with contextlib.suppress(Exception):
        if len(visible_devices(timeout)) == 1:
            return 0
    return launchers.local_rank(job.place)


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
