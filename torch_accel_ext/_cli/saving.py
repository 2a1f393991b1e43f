"""Writes a file without destroying a stream or a log."""

import contextlib
import errno
import os
import shutil
import uuid
from pathlib import Path


def save(path: Path, text: str) -> None:
    """Add to what this process has open, replace any other file, and write to any other stream."""
    for descriptor in map(int, os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else "12"):
        if _writes_to(descriptor, path):
            with open(descriptor, "a", encoding="utf-8", closefd=False) as log:
                log.write(text)
            return
    if path.is_file() or not path.exists():
        try:
            return _replace(path.resolve(), text)
        except OSError as error:  # A file may be a mount, or its folder may be closed to us.
            if error.errno not in (errno.EBUSY, errno.EROFS, errno.EACCES, errno.EPERM):
                raise
    path.write_text(text, encoding="utf-8")


def _writes_to(descriptor: int, path: Path) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(path.stat(), os.fstat(descriptor)) and not os.write(descriptor, b"")
    return False


def _replace(target: Path, text: str) -> None:
    scratch = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        scratch.write_text(text, encoding="utf-8")
        if target.exists():
            shutil.copymode(target, scratch)
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)
