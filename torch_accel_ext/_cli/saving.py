"""Writes a file without destroying a stream or a log."""

import contextlib
import errno
import os
import shutil
import sys
import uuid
from pathlib import Path

# Why a file that can be written cannot be replaced: it is a mount, or its folder is closed to us.
_FIXED_IN_PLACE = errno.EBUSY, errno.EROFS, errno.EACCES, errno.EPERM


def save(path: Path, text: str) -> None:
    """Replace an ordinary file, atomically if we can. Add to a stream, or to a log of ours."""
    if path.exists():
        for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
            if stream and _is_open_as(path, descriptor):
                print(text, end="", file=stream, flush=True)
                return
        descriptors = map(int, os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else [])
        ours = [descriptor for descriptor in descriptors if _is_open_as(path, descriptor)]
        if ours or not path.is_file():
            # A file that is open for reading may be locked, and a new one would not be.
            is_log = not path.is_file() or any(map(_is_for_writing, ours))
            with open(path, "a" if is_log else "w", encoding="utf-8") as file:
                file.write(text)
            return
    try:
        _replace(Path(os.path.realpath(path)), text)
    except OSError as error:
        if error.errno not in _FIXED_IN_PLACE:
            raise
        path.write_text(text, encoding="utf-8")


def _replace(target: Path, text: str) -> None:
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


def _is_for_writing(descriptor: int) -> bool:
    if sys.platform == "win32":  # For mypy: Windows has no /dev/fd, so it never comes here.
        return True
    import fcntl

    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR))


def _is_open_as(path: Path, descriptor: int) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    return False
