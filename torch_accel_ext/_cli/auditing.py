"""The `audit` command, which torchrun starts once for each rank."""

import argparse
import contextlib
import json
import os
import signal
import threading
import time
import uuid
from pathlib import Path

from .._audit.call import audit
from .._audit.job import locate
from .._audit.record import local_rank
from .listing import visible_devices
from .output import SIMULATED, notice, print_json

_SECONDS_TO_FINISH = 5


def run(options: argparse.Namespace) -> int:
    is_rank_0 = locate(None, None, None).rank == 0
    if is_rank_0:
        # torchrun ends all ranks as soon as one exits with 1. The report must get out first.
        signal.signal(signal.SIGTERM, _exit_soon)
    began = time.monotonic()
    device = _own_device(options.timeout / 2)
    report = audit(
        device=device,
        timeout=max(options.timeout - (time.monotonic() - began), options.timeout / 2),
        require_name=options.require_name,
        allow_shared=options.allow_shared,
    )
    status = 0 if report.ok else 1
    if not is_rank_0:
        # Where rank 0 is out of reach, nobody else would say why this rank fails.
        for finding in report.findings:
            if finding.kind == "missing_rank" and 0 in finding.ranks:
                notice(f"error missing_rank: {finding.message}")
        return status
    document = {**report.to_dict(), "simulated": options.simulated}
    if options.output:
        try:
            _write_atomically(options.output, json.dumps(document, indent=2) + "\n")
        except OSError as error:
            notice(f"error: cannot write {options.output}: {error.strerror}")
            status = 1
    if options.json:
        print_json(document)
    else:
        print(f"{report}\n{SIMULATED}" if options.simulated else report)
    return status


def _exit_soon(number: int, _: object) -> None:
    timer = threading.Timer(_SECONDS_TO_FINISH, os._exit, [128 + number])
    timer.daemon = True
    timer.start()


def _own_device(timeout: float) -> int | None:
    """The device of the local rank, or the only visible one."""
    # A failure here recurs inside audit(), which tells the other ranks of it.
    with contextlib.suppress(Exception):
        if len(visible_devices(timeout)) == 1:
            return 0
    return local_rank()


def _write_atomically(path: Path, text: str) -> None:
    if path.exists() and not path.is_file():  # Such as /dev/stdout, which must not be replaced.
        path.write_text(text, "utf-8")
        return
    target = Path(os.path.realpath(path))
    scratch = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(scratch, "x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)
