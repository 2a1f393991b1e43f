"""The one deadline of an audit."""

import time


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
            raise TimeoutError("no answer within the timeout")
        time.sleep(seconds)
