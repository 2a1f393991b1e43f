"""Runs a program that may hang, under a time limit, and leaves no process behind."""

import contextlib
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence

from ._text import shorten

_MAX_OUTPUT = 16 * 2**20
_MAX_TIMEOUT = 10**6


class ChildError(RuntimeError):
    """A program could not start, failed or took too long. `output` is what it printed."""

    def __init__(self, message: str, output: bytes | bytearray = b"") -> None:
        super().__init__(message)
        self.output = output.decode(errors="replace")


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
) -> bytes:
    """The program's stdout, once it has exited with 0 or `is_complete` accepts the output.

    Raises a ChildError that begins with `label` if it cannot start, fails or takes too long.
    """
    deadline = time.monotonic() + timeout
    try:
        process = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except OSError as error:
        raise ChildError(f"{label} could not be started: {error.strerror}") from None
    assert process.stdout is not None
    assert process.stderr is not None
    out, err = bytearray(), bytearray()
    try:
        with selectors.DefaultSelector() as pipes:
            pipes.register(process.stdout, selectors.EVENT_READ, out)
            pipes.register(process.stderr, selectors.EVENT_READ, err)
            while pipes.get_map():
                if (left := deadline - time.monotonic()) <= 0:
                    raise subprocess.TimeoutExpired(command, timeout)
                for pipe, _ in pipes.select(left):
                    if chunk := os.read(pipe.fd, 65536):
                        pipe.data.extend(chunk)
                        del pipe.data[:-_MAX_OUTPUT]
                    else:
                        pipes.unregister(pipe.fileobj)
                if is_complete and is_complete(bytes(out)):
                    return bytes(out)
        status = process.wait(deadline - time.monotonic())
    except (subprocess.TimeoutExpired, KeyboardInterrupt) as error:
        # ninja gives each compiler a process group of its own, and must get the time to end them.
        _signal_group(process, signal.SIGTERM)
        time.sleep(0.2)
        if isinstance(error, KeyboardInterrupt):
            raise
        raise ChildError(f"{label} gave no answer within {timeout:g} s and was killed") from None
    finally:
        _signal_group(process, signal.SIGKILL)
        # A process that is stuck inside a kernel driver outlives even SIGKILL.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        process.stdout.close()
        process.stderr.close()
    if status == 0 and is_complete is None:
        return bytes(out)
    ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    lines = (err.strip() or out.strip()).decode(errors="replace").splitlines()
    gist = shorten(" ".join(lines[-3:]) or "no output", 400)
    raise ChildError(f"{label} {ending}: {gist}", out + err)


def _signal_group(process: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
