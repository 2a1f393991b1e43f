"""How the ranks reach one verdict through a store that may hold an earlier attempt's keys.

The store holds numbered rounds. A round is open until its `outcome` is set, which `compare_set`
lets happen only once. A rank stores its record, adds itself to the `arrivals` of the open round
and waits for the outcome:

LEAD       Rank 0 has come, and gathers the records of those who enter the next round.
ROLL_CALL  Time is up and rank 0 has not answered. Those who enter the next round are present.
a verdict  The result, for everyone in the round.

Nothing identifies an attempt, so freshness comes from order. Nobody enters a round before the
previous one has its outcome. A rank that saw round n open therefore knows that n's outcome, and
every arrival in round n + 1, was written after its own call began. Only such arrivals count.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import torch.distributed as dist

from . import record, report
from .deadline import Deadline
from .judge import missing
from .record import Record
from .report import AuditReport

LEAD, ROLL_CALL = b"lead", b"roll call"
# The key that a rank sets at its cutoff. Ranks of other releases know it by this text.
_DEADLINE_REACHED = "hurry"
# One multi_get takes time quadratic in the number of keys.
_BATCH = 256
_POLLS_PER_SECOND = 20_000
_IMPORTED_AT = time.time()

Judge = Callable[[Mapping[int, Record | None]], AuditReport]


def key(world_size: int, *parts: object) -> str:
    """Ranks that disagree on the job's size do not meet, and so report each other missing."""
    return "/".join(map(str, ("torch_accel_ext/audit", world_size, *parts)))


class Exchange:
    """One rank's part in one audit."""

    def __init__(self, store: dist.Store, rank: int, world_size: int, deadline: Deadline) -> None:
        self._store = store
        self._rank = rank
        self._world_size = world_size
        self._deadline = deadline
        self._round = 0
        self._records: list[Record] = []
        # Store.wait would block other users of the connection, and logs each timeout.
        self._interval = min(max(world_size / _POLLS_PER_SECOND, 0.01), deadline.closing / 8)

    def agree(self, own: Record, judge: Judge) -> AuditReport:
        """Take part until there is a verdict."""
        self._store.set(key(self._world_size, "record", self._rank), json.dumps(own))
        # Only a hint, which saves walking through the rounds of all earlier calls.
        self._round = int(self._read(key(self._world_size, "latest")) or 0)
        while self._store.check([self._key("outcome")]):
            self._round += 1
        outcome = self._propose(LEAD) if self._rank == 0 else self._follow(is_roll_call=False)
        while outcome in (LEAD, ROLL_CALL):
            self._round += 1
            self._deadline.sleep(0)
            is_roll_call = outcome == ROLL_CALL
            outcome = self._follow(is_roll_call) if self._rank else self._lead(judge, is_roll_call)
        verdict = self._decode(outcome)
        verdict.records.extend(self._records or [own] * (self._rank == 0))
        return verdict

    def leave(self) -> None:
        """Rank 0 may host the store, so it stays until the others have read the verdict."""
        if self._rank != 0:
            # TCPStore sends no reply to an append, so it is no matter if the store then goes.
            self._sign("read")
            return
        self._store.set(key(self._world_size, "latest"), str(self._round))
        others = len(self._arrivals() - {0})
        while self._read(self._key("read")).count(b",") < others:
            self._deadline.sleep(0.01)

    def _lead(self, judge: Judge, is_roll_call: bool) -> bytes:
        self._sign("arrivals")
        # Ranks that were waiting need a moment to follow into this round.
        earliest = time.monotonic() + max(0.25, 2 * self._interval)
        received: dict[int, Record | None] = {}
        offset = 0
        while not (outcome := self._read(self._key("outcome"))):
            now = time.monotonic()
            is_last_look = now >= earliest and (
                is_roll_call
                or now >= self._deadline.cutoff
                or self._store.check([self._key(_DEADLINE_REACHED)])
            )
            arrivals = self._store.get(self._key("arrivals"))
            new, offset = sorted(self._parse(arrivals[offset:])), len(arrivals)
            for start in range(0, len(new), _BATCH):
                batch = new[start : start + _BATCH]
                values = self._store.multi_get([key(self._world_size, "record", r) for r in batch])
                received.update(zip(batch, map(record.decode, batch, values), strict=True))
            if is_last_look or len(received) == self._world_size:
                verdict = judge(received)
                self._records = verdict.records
                return self._close(verdict, received)
            self._deadline.sleep(self._interval / 4)
        return outcome

    def _follow(self, is_roll_call: bool) -> bytes:
        cutoff, closing = self._deadline.cutoff, self._deadline.closing
        self._sign("arrivals")
        if outcome := self._await_outcome(cutoff):
            return outcome
        if is_roll_call:
            if outcome := self._await_outcome(time.monotonic() + closing / 4):
                return outcome
            present = self._arrivals() - {0}
            verdict = AuditReport(self._world_size, missing(present, self._world_size))
            return self._close(verdict, present)
        # Rank 0's deadline may be later than ours, and the earliest one holds for all.
        self._store.set(self._key(_DEADLINE_REACHED), ".")
        is_led = self._read(self._key("outcome", back=1)) == LEAD
        return (is_led and self._await_outcome(cutoff + 0.6 * closing)) or self._propose(ROLL_CALL)

    def _close(self, verdict: AuditReport, present: Collection[int]) -> bytes:
        fresh = json.dumps({**report.encode(verdict), "time": time.time()}).encode()
        return self._propose(self._verdict_that_missed(present) or fresh)

    def _verdict_that_missed(self, present: Collection[int]) -> bytes | None:
        """The previous verdict, if all who are here came too late for it and so should share it.

        It must be younger than this process, or it could be an earlier attempt's.
        """
        if len(present) == self._world_size:
            return None
        outcomes = (self._read(self._key("outcome", back)) for back in range(1, self._round + 1))
        previous = next((o for o in outcomes if o not in (LEAD, ROLL_CALL)), None)
        if not previous:
            return None
        findings = self._decode(previous).findings
        absent = {rank for f in findings if f.kind == "missing_rank" for rank in f.ranks}
        is_ours = absent.issuperset(present) and json.loads(previous)["time"] > _process_start()
        return previous if is_ours else None

    def _decode(self, verdict: bytes) -> AuditReport:
        try:
            return report.decode(json.loads(verdict), self._world_size)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"it holds a malformed verdict: {error}") from error

    def _propose(self, outcome: bytes) -> bytes:
        """Set the round's outcome unless it has one, and return the one that stands."""
        return self._store.compare_set(self._key("outcome"), "", outcome.decode())

    def _await_outcome(self, until: float) -> bytes:
        while not (outcome := self._read(self._key("outcome"))):
            if (left := until - time.monotonic()) <= 0:
                break
            self._deadline.sleep(min(self._interval, left))
        return outcome

    def _sign(self, name: str) -> None:
        """Add this rank to one of the round's lists."""
        self._store.append(self._key(name), f"{self._rank},")  # type: ignore[attr-defined]

    def _arrivals(self) -> set[int]:
        return self._parse(self._read(self._key("arrivals")))

    def _parse(self, arrivals: bytes) -> set[int]:
        ranks = (int(part) for part in arrivals.split(b",") if part.isdigit())
        return {rank for rank in ranks if rank < self._world_size}

    def _read(self, name: str) -> bytes:
        return self._store.get(name) if self._store.check([name]) else b""

    def _key(self, name: str, back: int = 0) -> str:
        return key(self._world_size, self._round - back, name)


def _process_start() -> float:
    """When this process began, as `time.time` counts. Never earlier than it really did."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19]) + 1
            age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
            return time.time() - age
    return _IMPORTED_AT
