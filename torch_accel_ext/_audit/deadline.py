"""The one deadline of an audit."""

import queue
import threading
import time
from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")
_TOO_LATE = "no answer within the timeout"


class Deadline:
    """Ranks may arrive until `cutoff`. From there to `end` they agree on the verdict.

    That `closing` time is the last tenth of the timeout, but at least a second, which a busy
    machine needs. All times are those of `time.monotonic`.
    """

    def __init__(self, timeout: float) -> None:
        self.cutoff = time.monotonic() + 0.9 * timeout
        self.closing = max(0.1 * timeout, 1.0)

    @property
    def end(self) -> float:
        return self.cutoff + self.closing

    def left(self) -> float:
        return self.end - time.monotonic()

    def keep_closing_time(self) -> None:
        """Let a rank whose driver used up the timeout still learn the verdict."""
        self.cutoff = max(self.cutoff, time.monotonic())

    def expire(self) -> None:
        self.cutoff = time.monotonic() - self.closing

    def sleep(self, seconds: float) -> None:
        if self.left() <= 0:
            raise TimeoutError(_TOO_LATE)
        time.sleep(seconds)


def call_in_time(function: Callable[[], _Result], seconds: float) -> _Result:
    """Call from a thread that can be abandoned: a frozen store or driver ignores every timeout."""
    outcomes: queue.SimpleQueue[tuple[_Result] | BaseException] = queue.SimpleQueue()

    def call() -> None:
        try:
            outcomes.put((function(),))
        except BaseException as error:
            outcomes.put(error)

    threading.Thread(target=call, name="torch_accel_ext.audit", daemon=True).start()
    try:
        outcome = outcomes.get(timeout=max(seconds, 0.1))
    except queue.Empty:
        raise TimeoutError(_TOO_LATE) from None
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome[0]
