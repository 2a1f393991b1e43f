"""A text that changes with the backends. Compiled code with a folded answer is guarded on it."""

import contextlib
import os
from collections.abc import Iterator

from .._backends import fake

_lasting_changes = 0
now = ""


@contextlib.contextmanager
def changing(*, for_good: bool = False) -> Iterator[None]:
    """Fakes count by their content, so that code compiled before or for an equal fake is reused."""
    global now, _lasting_changes
    now = unique()
    try:
        yield
    finally:
        _lasting_changes += for_good
        fakes = [(f.type, f.is_accelerator, f.selected, f.devices.installed) for f in fake.entered]
        now = repr((os.getpid(), _lasting_changes, fakes))


def unique() -> str:
    return os.urandom(8).hex()
