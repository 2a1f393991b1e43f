"""What one rank sees. docs/audit.md describes the format."""

import functools
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import torch

from .. import _resolve
from .._backends import BUILT_IN, VISIBILITY_VARIABLES, fake
from .._backends.cpu import boot_id
from .._backends.cuda import loaded_nccl_version
from .._errors import DriverError, NoAcceleratorError
from .._text import shorten
from . import launchers
from .deadline import TOO_LATE, Deadline, call_in_time, is_from_a_signal
from .schema import Record

_Result = TypeVar("_Result")
# In place of a device: the one that a script, which has yet to run, would take by its local rank.
BY_LOCAL_RANK = object()
FINAL = 2


class OwnRecord:
    """This rank's record, in three stages: no answer yet, its own device, and all that it sees.

    Each says what has not answered. So a rank whose driver hangs is not taken for missing, and
    one that sees another rank's hung card does not fail.
    """

    def __init__(self, rank: int, local_rank: int | None, deadline: Deadline) -> None:
        self.is_final, self._deadline, self._count = threading.Event(), deadline, 0
        self.stage = 0
        runtimes = filter(None, (kind.runtime_version() for kind in BUILT_IN))
        self.value: Record = {
            "rank": rank,
            "local_rank": local_rank,
            "host": (host := socket.gethostname()),
            "node": launchers.node_name() or host,
            "machine_id": boot_id(),
            "pid": os.getpid(),
            "began": round(time.time(), 3),
            "status": "failed",
            "error": f"TimeoutError: {TOO_LATE}",
            "device": None,
            "device_passed": False,
            "device_known": True,
            "fake": bool(fake.entered),
            "visible": [],
            "visible_error": None,
            "torch_version": str(torch.__version__),
            "runtime_version": ", ".join(runtimes) or None,
            "driver_version": None,
            "nccl_version": loaded_nccl_version(),
            "lacks_kernels": [],
            "masks": {n: os.environ[n] for n in VISIBILITY_VARIABLES if n in os.environ},
        }

    def complete(self, device: object, is_alone: bool, needs_all: bool) -> None:
        """Never raises for a device's sake: the other ranks are waiting for this record."""
        own = {"device_passed": device is not None, **_try(lambda: self._own(device, is_alone))}
        if self._count:
            self.value, self.stage = self.value | own | self._sight(f"TimeoutError: {TOO_LATE}"), 1
            seconds = self._deadline.until_cutoff() / 2
            failure = _try(lambda: self._ask(self._describe_all, seconds, may_wait=needs_all))
            own |= self._sight(failure.get("error"))
        self.value, self.stage = self.value | own, FINAL
        self.is_final.set()

    def _sight(self, error: str | None) -> Record:
        seen = [found for _, found in sorted(self._devices.described.copy().items())]
        sight = {"visible": [found.to_dict() for found in seen], "visible_error": error}
        kernels = _try(lambda: {"lacks_kernels": self._devices.backend.lacking_kernels(seen)})
        return sight | {"lacks_kernels": kernels.get("lacks_kernels", [])}

    def _own(self, device: object, is_alone: bool) -> Record:
        """Only this thread knows its current device. What is apt to hang runs in another."""
        remembered, index = _resolve.locate(0 if device is BY_LOCAL_RANK else device)
        devices = self._devices = _resolve.Devices(remembered.type)  # It remembers nothing yet.
        backend, seconds = devices.backend, self._deadline.until_cutoff()
        call_in_time(lambda: backend.start_driver(max(seconds, 0) + 1), seconds)
        if index is None:
            index = devices.current_index()
        else:  # A plug-in may set up the thread that starts it. An error that matters recurs below.
            _try(backend.start)

        def describe() -> Record:
            count, own, is_known = backend.count(), index, True
            self._count = min(count or 0, _resolve.MAX_DEVICES) * (backend.type != "cpu")
            if device is BY_LOCAL_RANK and count != 1:
                local_rank = self.value["local_rank"]
                local_rank = 0 if local_rank is None and is_alone else local_rank
                is_known = local_rank is not None and (count is None or local_rank < count)
                own = local_rank if is_known else 0  # The judge deals the visible devices anew.
                if count is None and not is_known:
                    raise backend.unsupported("cannot count its devices, and LOCAL_RANK is not set")
            found = {"status": "ok", "error": None, "device": self._describe(own)}
            return found | {"device_known": is_known, "driver_version": backend.driver_version(own)}

        return self._ask(describe, self._deadline.until_cutoff(), may_wait=True)

    def _describe_all(self) -> None:
        steps = (functools.partial(self._describe, index) for index in range(self._count))
        if errors := [failure["error"] for failure in map(_try, steps) if "error" in failure]:
            raise RuntimeError(errors[0])

    def _describe(self, index: int) -> Record:
        return self._devices.describe(index).to_dict()

    def _ask(self, question: Callable[[], _Result], seconds: float, may_wait: bool) -> _Result:
        """Ask in another thread. With `may_wait`, a plug-in that fails there is asked here too."""
        try:
            return call_in_time(question, seconds)
        except Exception as error:
            is_over = not may_wait or isinstance(error, TimeoutError) or is_from_a_signal(error)
            if is_over or not self._devices.backend.may_need_its_own_thread():
                raise
        return question()


def _try(step: Callable[[], Record | None]) -> Record:
    """What a step adds to the record, or how it failed."""
    try:
        return step() or {}
    except Exception as error:
        if is_from_a_signal(error):
            raise
        if not isinstance(error, NoAcceleratorError):
            return {"error": shorten(f"{type(error).__name__}: {error}", 500)}
        status = "failed" if isinstance(error, DriverError) else "no_accelerator"
        return {"status": status, "error": shorten(error, 500)}
