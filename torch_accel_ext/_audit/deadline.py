"""The one deadline of an audit."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

_Result = TypeVar("_Result")
TOO_LATE = "no answer within the timeout"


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

    def expire(self) -> None:
        self.cutoff = time.monotonic() - self.closing

    def sleep(self, seconds: float) -> None:
        if self.left() <= 0:
            raise TimeoutError(TOO_LATE)
        time.sleep(seconds)


def in_background(function: Callable[[], _Result]) -> Future[_Result]:
    """Call from a thread that can be abandoned: a frozen store or driver ignores every timeout."""
    outcome: Future[_Result] = Future()

    def call() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=call, name="torch_accel_ext.audit", daemon=True).start()
    return outcome


def result_in_time(outcome: Future[_Result], seconds: float) -> _Result:
    if not wait([outcome], max(seconds, 0.1)).done:
        raise TimeoutError(TOO_LATE)
    return outcome.result()


def call_in_time(function: Callable[[], _Result], seconds: float) -> _Result:
    return result_in_time(in_background(function), seconds)
