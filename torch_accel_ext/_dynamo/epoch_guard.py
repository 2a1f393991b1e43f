"""Has a frame with a folded answer compiled again when the backends change."""

import contextlib
from collections.abc import Iterator

from .._query import epoch
from . import tracer

_KEY = "accel_ext_epoch"


def read() -> str:
    """Dynamo takes a guard's value long after tracing, so a compilation keeps its first epoch."""
    return str(tracer.notes().get(_KEY, epoch.now))


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """Encloses the asking for an answer that dynamo will fold."""
    began = tracer.notes().setdefault(_KEY, epoch.now)
    tracer.guard_on_result_of(__name__, "read")
    try:
        yield
    finally:
        if began != epoch.now:  # Another thread got in between, so the answers may fit neither.
            tracer.notes()[_KEY] = epoch.unique()
