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

A rank whose device is slow stores a record that is marked as pending, and later stores and enters
again. Each entry is the rank, and then the rank with a signature, which shows up a second process
with that rank. Ranks that disagree on the job's size are in different rounds. They find each other
through the `leader` key, which is the same for all sizes.
"""

from __future__ import annotations

import collections
import contextlib
import json
import os
import re
import sys
import time
import urllib.parse
from collections.abc import Collection

import torch.distributed as dist

from . import record, report
from .deadline import Deadline
from .judge import Claim, Judge
from .launchers import process_stat
from .record import OwnRecord, Record
from .report import AuditReport

LEAD, ROLL_CALL = b"lead", b"roll call"
# The key that a rank sets at its cutoff. Ranks of other releases know it by this text.
_DEADLINE_REACHED = "hurry"
# One multi_get takes time quadratic in the number of keys.
_BATCH = 256
# What all waiting ranks together ask of the store. Every 16th poll may add two requests.
_POLLS_PER_SECOND = 16_000
_LEADER = "torch_accel_ext/audit/leader"
_SECONDS_TO_REPORT = 10
_SECONDS_TO_REPEAT = 2
_SIGNED = re.compile(rb"(\d+)@([^,]*),")
_OBJECTION = re.compile(rb"(\d+)/" + _SIGNED.pattern)
_IMPORTED_AT = time.time()


def key(world_size: int, *parts: object) -> str:
    return "/".join(map(str, ("torch_accel_ext/audit", world_size, *parts)))


def _poll_interval(world_size: int) -> float:
    """Up to half a second, a longer pause saves the store more time than it costs the job."""
    return max(world_size / _POLLS_PER_SECOND, min(world_size / 2000, 0.5), 0.01)


class Exchange:
    """One rank's part in one audit."""

    def __init__(
        self,
        store: dist.Store,
        own: OwnRecord,
        judge: Judge,
        deadline: Deadline,
        disputes: list[Claim],
    ) -> None:
        """`disputes` gets what this rank alone learns of conflicts, which outlasts a lost store."""
        self._store, self._own, self._judge, self._deadline = store, own, judge, deadline
        self._disputes = disputes
        self._rank: int = own.value["rank"]
        self._world_size = judge.world_size
        self._round = 0
        self._has_stored_final = False
        self._records: list[Record] = []
        # Store.wait would block other users of the connection, and logs each timeout.
        self._interval = _poll_interval(self._world_size)

    def agree(self) -> AuditReport:
        """Take part until there is a verdict."""
        self._own.is_final.wait(min(self._deadline.closing / 4, 1))
        self._store_record()
        self._find_open_round()
        if self._rank == 0:
            leader = self._world_size, self._own.value["host"], self._own.signature, time.time()
            self._store.set(_LEADER, json.dumps(leader))
        outcome = self._propose(LEAD) if self._rank == 0 else self._follow(is_roll_call=False)
        while outcome in (LEAD, ROLL_CALL):
            self._round += 1
            self._deadline.sleep(0)
            is_roll_call = outcome == ROLL_CALL
            outcome = self._follow(is_roll_call) if self._rank else self._lead(is_roll_call)
        verdict = self._decode(outcome)
        verdict.records.extend(self._records or [self._own.value] * (self._rank == 0))
        return verdict

    def leave(self, wait_for_readers: bool, wait_for_rank_0: bool) -> None:
        """Rank 0 may host the store. The others' exit may make the launcher kill rank 0."""
        if self._rank != 0:
            until = time.monotonic() + _SECONDS_TO_REPORT * wait_for_rank_0
            while time.monotonic() < until and not self._store.check([self._key("reported")]):
                self._deadline.sleep(self._interval)
            # TCPStore sends no reply to an append, so it is no matter if the store then goes.
            self._append("read", f"{self._rank},")
            return
        self._store.set(self._key("reported"), ".")
        self._store.set(key(self._world_size, "latest"), str(self._round))
        others = len(self._arrivals() - {0}) if wait_for_readers else 0
        while self._read(self._key("read")).count(b",") < others:
            self._deadline.sleep(self._interval / 4)

    def repeat(self, verdict: AuditReport) -> None:
        """Rank 0 tells those who come back, because the store closed before they had read it."""
        until = time.monotonic() + _SECONDS_TO_REPEAT
        while time.monotonic() < until:
            self._find_open_round()
            if self._arrivals():
                self._propose(_encode(verdict))
            self._deadline.sleep(self._interval)

    def _find_open_round(self) -> None:
        # Only a hint, which saves walking through the rounds of all earlier calls.
        self._round = int(self._read(key(self._world_size, "latest")) or 0)
        while self._store.check([self._key("outcome")]):
            self._round += 1

    def _store_record(self) -> None:
        self._has_stored_final = self._own.is_final.is_set()
        value = self._own.value if self._has_stored_final else {**self._own.value, "pending": True}
        self._store.set(key(self._world_size, "record", self._rank), json.dumps(value))

    def _enter(self) -> None:
        self._append("arrivals", f"{self._rank},{self._rank}@{self._own.signature},")

    def _pause(self, seconds: float) -> None:
        """Sleep, but pass on the device's answer as soon as it comes."""
        self._deadline.sleep(seconds if self._has_stored_final else 0)
        if not self._has_stored_final and self._own.is_final.wait(seconds):
            self._store_record()
            self._enter()

    def _lead(self, is_roll_call: bool) -> bytes:
        self._enter()
        # Ranks that were waiting need a moment to follow into this round.
        earliest = time.monotonic() + max(0.25, min(2 * self._interval, self._deadline.closing / 4))
        received: dict[int, Record | None] = {}
        pending: set[int] = set()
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
            pending.difference_update(new)
            stem = key(self._world_size, "record", "")
            for start in range(0, len(new), _BATCH):
                batch = new[start : start + _BATCH]
                values = self._store.multi_get([f"{stem}{rank}" for rank in batch])
                for rank, value in zip(batch, values, strict=True):
                    received[rank] = entry = record.decode(rank, value)
                    if entry and entry.pop("pending", False):
                        pending.add(rank)
            is_complete = len(received) == self._world_size and not pending
            if is_last_look or (
                is_complete and (now >= earliest or self._have_all_followed(arrivals))
            ):
                verdict = self._judge_round(received, self._store.get(self._key("arrivals")))
                self._records = verdict.records
                return self._close(verdict, received)
            self._pause(min(self._interval / 4, self._deadline.closing / 16))
        return outcome

    def _have_all_followed(self, arrivals: bytes) -> bool:
        """Whether all who waited in the last round are in this one. Two may claim one rank."""
        waiting = self._read(self._key("arrivals", back=1)).split(b",")
        return not waiting[1:] or set(arrivals.split(b",")).issuperset(waiting)

    def _judge_round(self, received: dict[int, Record | None], arrivals: bytes) -> AuditReport:
        signed = set(_SIGNED.findall(arrivals))
        claims = []
        if len(signed) > len(dict(signed)) or not all(received.values()):
            claims = [Claim(int(rank), _host(who), self._world_size) for rank, who in signed]
        counts = collections.Counter(claim.rank for claim in claims)
        disputes = [claim for claim in claims if counts[claim.rank] > 1]
        objections = _OBJECTION.findall(self._read(f"{_LEADER}/{self._own.signature}"))
        disputes += [Claim(int(rank), _host(who), int(size)) for size, rank, who in objections]
        return self._judge.verdict(received, {c.rank: c.host for c in claims}, disputes)

    def _follow(self, is_roll_call: bool) -> bytes:
        cutoff, closing = self._deadline.cutoff, self._deadline.closing
        self._enter()
        if outcome := self._await_outcome(cutoff):
            return outcome
        if is_roll_call:
            # Low ranks go first, which spares most of the others reading the arrivals.
            patience = closing * (0.25 + 0.1 * self._rank / self._world_size)
            if outcome := self._await_outcome(time.monotonic() + patience):
                return outcome
            present = self._arrivals() - {0}
            return self._close(self._judge.report(self._judge.missing(present)), present)
        # Rank 0's deadline may be later than ours, and the earliest one holds for all.
        self._store.set(self._key(_DEADLINE_REACHED), ".")
        self._look_for_another_size()
        is_led = self._read(self._key("outcome", back=1)) == LEAD
        return (is_led and self._await_outcome(cutoff + 0.6 * closing)) or self._propose(ROLL_CALL)

    def _look_for_another_size(self) -> None:
        """Tell a rank 0 that has another size."""
        if self._disputes or not (leader := self._read(_LEADER)):
            return
        with contextlib.suppress(ValueError, TypeError):
            size, host, signature, began = json.loads(leader)
            if size != self._world_size and began > _process_start():
                self._disputes.append(Claim(0, str(host), int(size)))
                objection = f"{self._world_size}/{self._rank}@{self._own.signature},"
                self._store.append(f"{_LEADER}/{signature}", objection)  # type: ignore[attr-defined]

    def _close(self, verdict: AuditReport, present: Collection[int]) -> bytes:
        return self._propose(self._verdict_that_missed(present) or _encode(verdict))

    def _verdict_that_missed(self, present: Collection[int]) -> bytes | None:
        """The previous verdict, if all who are here came too late for it and so should share it.

        It must be younger than this process, or it could be an earlier attempt's.
        """
        if len(present) == self._world_size:
            return None
        outcomes = ((b, self._read(self._key("outcome", b))) for b in range(1, self._round + 1))
        back, previous = next((o for o in outcomes if o[1] not in (LEAD, ROLL_CALL)), (0, b""))
        if not previous:
            return None
        findings = self._decode(previous).findings
        if json.loads(previous).get("time", 0) <= _process_start():
            return None
        # We may also be late because another process has taken our place.
        process = self._own.signature.rpartition("@")[0].encode()
        for rank, who in _SIGNED.findall(self._read(self._key("arrivals", back))):
            if int(rank) == self._rank and who.rpartition(b"@")[0] != process:
                hosts = _host(who), self._own.value["host"]
                self._disputes += [Claim(self._rank, host, self._world_size) for host in hosts]
        absent = {rank for f in findings if f.kind == "missing_rank" for rank in f.ranks}
        return previous if absent.issuperset(present) else None

    def _decode(self, verdict: bytes) -> AuditReport:
        try:
            return report.decode(json.loads(verdict), self._world_size)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"it holds a malformed verdict: {error}") from error

    def _propose(self, outcome: bytes) -> bytes:
        """Set the round's outcome unless it has one, and return the one that stands."""
        return self._store.compare_set(self._key("outcome"), "", outcome.decode())

    def _await_outcome(self, until: float) -> bytes:
        polls = 0
        while not (outcome := self._read(self._key("outcome"))):
            if (left := until - time.monotonic()) <= 0:
                break
            self._pause(min(self._interval, left))
            if (polls := polls + 1) % 16 == 0:
                self._look_for_another_size()
        return outcome

    def _append(self, name: str, text: str) -> None:
        """Add to one of the round's lists."""
        self._store.append(self._key(name), text)  # type: ignore[attr-defined]

    def _arrivals(self) -> set[int]:
        return self._parse(self._read(self._key("arrivals")))

    def _parse(self, arrivals: bytes) -> set[int]:
        ranks = (int(part) for part in arrivals.split(b",") if part.isdigit())
        return {rank for rank in ranks if rank < self._world_size}

    def _read(self, name: str) -> bytes:
        return self._store.get(name) if self._store.check([name]) else b""

    def _key(self, name: str, back: int = 0) -> str:
        return key(self._world_size, self._round - back, name)


def _encode(verdict: AuditReport) -> bytes:
    return json.dumps({**report.encode(verdict), "time": time.time()}).encode()


def _host(signature: bytes) -> str:
    return urllib.parse.unquote(signature.partition(b"@")[0])


def _process_start() -> float:
    """When this process began, as `time.time` counts. Never earlier than it really did."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            ticks = process_stat("self", 22) + 1
            age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
            return time.time() - age
    return _IMPORTED_AT
