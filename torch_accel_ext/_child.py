"""Runs a program that may hang, under a time limit, and leaves no process behind."""

import contextlib
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence

from ._text import shorten

_MAX_OUTPUT = 16 * 2**20
_MAX_TIMEOUT = 10**6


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

    Raises a RuntimeError that begins with `label` if it cannot start, fails or takes too long.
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
        raise RuntimeError(f"{label} could not be started: {error.strerror}") from None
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
    except subprocess.TimeoutExpired:
        raise RuntimeError(f"{label} gave no answer within {timeout:g} s and was killed") from None
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        # A process that is stuck inside a kernel driver outlives even SIGKILL.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        process.stdout.close()
        process.stderr.close()
    if status == 0 and is_complete is None:
        return bytes(out)
    ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    last_words = (err.strip() or out.strip()).decode(errors="replace").splitlines()[-3:]
    raise RuntimeError(f"{label} {ending}: {shorten(' '.join(last_words) or 'no output', 400)}")
