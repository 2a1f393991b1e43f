"""A text that changes with the backends. Compiled code with a folded answer is guarded on it."""

import contextlib
import os
from collections.abc import Iterator

from .._backends import fake
from .._support import marks

_KEY = "accel_ext_epoch"
_lasting_changes = 0
_now = ""


def read() -> str:
    """Dynamo takes a guard's value long after tracing, so a compilation keeps its first epoch."""
    compilation = marks.compilation()
    return _now if compilation is None else str(getattr(compilation, _KEY, _now))


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """Encloses the asking for an answer that dynamo will fold."""
    notes = vars(marks.compilation())
    began = notes.setdefault(_KEY, _now)
    marks.guard_on_result_of(__name__, "read")
    try:
        yield
    finally:
        if began != _now:  # Another thread got in between, so the answers may fit neither epoch.
            notes[_KEY] = _unique()


@contextlib.contextmanager
def changing(*, for_good: bool = False) -> Iterator[None]:
    """Fakes count by their content, so that code compiled before or for an equal fake is reused."""
    global _now, _lasting_changes
    _now = _unique()
    try:
        yield
    finally:
        _lasting_changes += for_good
        fakes = [(f.type, f.is_accelerator, f.selected, f.devices.installed) for f in fake.entered]
        _now = repr((os.getpid(), _lasting_changes, fakes))


def _unique() -> str:
    return os.urandom(8).hex()
