"""Runs a program that may hang, under a time limit, and leaves no process behind."""

import contextlib
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired

from .text import shorten

_MAX_OUTPUT = 16 * 2**20
_MAX_TIMEOUT = 10**6


class ChildError(RuntimeError):
    """A program could not start, failed or took too long. Only one that ended has `output`."""

    def __init__(self, message: str, output: bytes | None = None) -> None:
        super().__init__(message)
        self.output = None if output is None else output.decode(errors="replace")


def interpreter() -> str | None:
    """A Python like this one. sys.executable may be a frozen program, or a server such as uWSGI."""
    if getattr(sys, "frozen", False):
        return None
    installed = os.path.join(sys.exec_prefix, "bin", "python{}.{}".format(*sys.version_info))
    for path in (sys.executable or "", installed):
        is_python = re.match("(platform-)?python|pypy", os.path.basename(path), re.IGNORECASE)
        if is_python and os.path.exists(path):
            return path
    return None


def python_variables() -> dict[str, str]:
    """What makes a child interpreter import what this one does, but not the extension."""
    return {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "PYTHONSAFEPATH": "1",
        "TORCH_ACCEL_EXT_NATIVE": "off",
    }


def check_timeout(timeout: float) -> None:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    if not 0 < timeout <= _MAX_TIMEOUT:
        raise ValueError(f"timeout must be above 0 and at most {_MAX_TIMEOUT} s, not {timeout!r}")


def run(
    label: str,
    command: Sequence[str],
    timeout: float,
    env: Mapping[str, str] | None = None,
    is_complete: Callable[[bytes], object] | None = None,
    began: float | None = None,
) -> bytes:
    """The program's stdout, once it has exited with 0 or `is_complete` accepts the output.

    Raises a ChildError that begins with `label` if it cannot start, fails or takes too long.
    The time counts from `began`, by default from now.
    """
    deadline = (began or time.monotonic()) + timeout
    try:
        process = Popen(
            command, env=env, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, start_new_session=True
        )
    except OSError as error:
        raise ChildError(f"{label} could not be started: {error.strerror}") from None
    try:
        while True:
            try:
                out, err = process.communicate(timeout=0.05)
                break
            except TimeoutExpired as partial:
                out, err = partial.stdout or b"", partial.stderr or b""
            # A helper that the program started may keep the pipes open.
            if is_complete and is_complete(out):
                return out
            if len(out) + len(err) > _MAX_OUTPUT:
                raise ChildError(f"{label} printed without end and was killed")
            if time.monotonic() >= deadline:
                raise ChildError(f"{label} gave no answer within {timeout:g} s and was killed")
    finally:
        _end(process)
    status = process.returncode
    if is_complete(out) if is_complete else status == 0:
        return out
    ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    lines = (err.strip() or out.strip()).decode(errors="replace").splitlines()
    gist = shorten(" ".join(lines[-3:]) or "no output", 400)
    raise ChildError(f"{label} {ending}: {gist}", out + err)


def _end(process: Popen[bytes]) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
                time.sleep(0.2)  # ninja must end its compilers, which have groups of their own.
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    with contextlib.suppress(TimeoutExpired):
        process.wait(5)  # A process that is stuck in a driver outlives even that.
