"""Writes a file without destroying a stream or a log."""

import contextlib
import os
import shutil
import sys
import uuid
from pathlib import Path


def save(path: Path, text: str) -> None:
    """Replace an ordinary file atomically. Add to a stream, or to a file that we have open."""
    if path.exists():
        for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
            if stream and _is_open_as(path, descriptor):
                print(text, end="", file=stream, flush=True)
                return
        descriptors = os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else []
        if not path.is_file() or any(_is_open_as(path, int(n)) for n in descriptors):
            with open(path, "a", encoding="utf-8") as file:
                file.write(text)
            return
    target = Path(os.path.realpath(path))
    scratch = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(scratch, "x", encoding="utf-8") as file:
            if target.exists():
                shutil.copymode(target, scratch)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def _is_open_as(path: Path, descriptor: int) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    return False
