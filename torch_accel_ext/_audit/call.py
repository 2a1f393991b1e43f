"""One rank's call of `audit`."""

from __future__ import annotations

import functools
import re
import time
from typing import TYPE_CHECKING

from .._api import Device
from .._child import check_timeout
from .._resolve import split
from .._text import shorten
from .deadline import Deadline, call_in_time
from .exchange import Exchange, Judge
from .job import Job, locate
from .judge import judge
from .record import Record, describe_rank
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
) -> AuditReport:
    """Compare the hardware of all ranks. Every rank calls this, and all get the same verdict.

    Records go through a c10d store, never a collective, so this works before NCCL starts and with
    any backend. In a lone process it reports that process. It starts the device's runtime.

    Args:
        device: The device to describe; by default this thread's current one.
        store: By default that of the default process group, else torchrun's.
        rank: By default from the default process group, else from `RANK`.
        world_size: By default from the default process group, else from `WORLD_SIZE`.
        timeout: Seconds for the whole call. The last tenth, at least 1 s, is for agreeing on the
            verdict. The call can exceed a timeout under 10 s by up to a second.
        require_name: A regular expression to search for in each device's name. Only rank 0's value
            is used.
        allow_shared: Make `shared_device` a warning. Only rank 0's value is used.
    """
    check_timeout(timeout)
    deadline = Deadline(timeout)
    pattern = _compile(require_name)
    if not isinstance(allow_shared, bool):
        raise TypeError(f"allow_shared must be a bool, not {allow_shared!r}")
    if device is not None:
        split(device)  # A malformed argument is the caller's mistake, not a finding.
    job = locate(store, rank, world_size)
    own = describe_rank(job.rank, device, deadline)
    verdict_on = functools.partial(
        judge, world_size=job.world_size, require_name=pattern, allow_shared=allow_shared
    )
    if job.world_size == 1:
        return verdict_on({0: own})
    deadline.keep_closing_time()
    return _exchange_in_time(job, own, verdict_on, deadline)


def _compile(require_name: str | re.Pattern[str] | None) -> re.Pattern[str] | None:
    if require_name is None:
        return None
    if not isinstance(getattr(require_name, "pattern", require_name), str):
        raise TypeError(f"require_name must be a regular expression, not {require_name!r}")
    try:
        return re.compile(require_name)
    except re.error as error:
        raise ValueError(f"require_name {require_name!r} is malformed: {error}") from None


def _exchange_in_time(job: Job, own: Record, verdict_on: Judge, deadline: Deadline) -> AuditReport:
    verdicts: list[AuditReport] = []

    def take_part() -> None:
        store = job.connect(deadline)
        exchange = Exchange(store, job.rank, job.world_size, deadline)
        verdicts.append(exchange.agree(own, verdict_on))
        with job.wait_for_store_to_close(store, deadline):
            exchange.leave()

    def keep_trying() -> str:
        """Returns the trouble as text: an exception would keep the store alive."""
        while True:
            try:
                take_part()
                return ""
            except (OSError, RuntimeError, ValueError) as error:
                # The store may have been that of a process group which rank 0 was just ending.
                if verdicts or not job.connects_to_rank_0 or time.monotonic() >= deadline.cutoff:
                    return str(error)
            time.sleep(0.1)

    try:
        # The extra moment lets the thread see the deadline for itself, and drop the store.
        trouble = call_in_time(keep_trying, deadline.left() + 0.1)
    except TimeoutError as error:
        trouble = str(error)
    finally:
        deadline.expire()
    return verdicts[0] if verdicts else _unreachable(job, own, trouble)


def _unreachable(job: Job, own: Record, trouble: str) -> AuditReport:
    if job.connects_to_rank_0:
        absent: tuple[int, ...] = (0,)
    else:
        absent = tuple(rank for rank in range(job.world_size) if rank != job.rank)
    cause = shorten(trouble.partition("\n")[0], 200)
    message = f"{job.store_name} could not be reached: {cause}"
    finding = Finding("missing_rank", "error", absent, message)
    return AuditReport(job.world_size, [finding], records=[own] * (job.rank == 0))
