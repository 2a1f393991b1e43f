"""Work that goes on after a crash: host code may not survive the values of empty kernels."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TextIO

Step = tuple[str, Callable[[], Any]]  # A key, and what gives its value as JSON.
Steps = Callable[[str], Iterable[Step]]  # Of one part of the work.
_SECONDS_PER_STEP = 5  # Of the processor. Host code may loop on a value that was not computed.
_SECONDS_ON_A_CARD = 120  # A step may be the first to load or compile its kernels.


def collect(module: str, arguments: Iterable[str], variables: Mapping[str, str]) -> dict[str, Any]:
    """Runs a module that calls `work`. A step that ended its process has the value None."""
    with tempfile.TemporaryDirectory() as folder:
        log, root = Path(folder, "log"), Path(__file__).parents[2]
        command = [sys.executable, "-m", module, str(log), *arguments]
        log.touch()
        while True:
            before = log.stat().st_size
            result = subprocess.run(
                command, env=variables, cwd=root, capture_output=True, text=True
            )
            if not result.returncode:
                break
            if result.returncode > 0 or log.stat().st_size == before:
                raise RuntimeError(f"{module} failed:\n{result.stderr[-5000:]}")
        return {key: value for key, value in dict(_entries(log.open())).items() if "|" in key}


def _entries(file: TextIO) -> Iterable[tuple[str, Any]]:
    return map(json.loads, file.readlines())


def work(log: Path, parts: Iterable[str], steps: Steps) -> None:
    """A step's key has a `|`, and a part's name has none."""
    warnings.simplefilter("ignore")
    left, done = list(parts), set[str]()
    with log.open("a", buffering=1) as file, log.open() as written:
        while left := [part for part in left if part not in done]:
            # Importing OpInfo takes seconds and starts CUDA. torch does not hear of this fork.
            if (child := ctypes.PyDLL(None)._Fork()) == 0:
                try:
                    _take(left, steps, done, file, _SECONDS_PER_STEP)
                except Exception:
                    traceback.print_exc()
                    os._exit(1)
                os._exit(0)
            status, before = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), len(done)
            done.update(key for key, _ in _entries(written))
            if status > 0 or len(done) == before:
                sys.exit(f"cannot make the calls of {next(p for p in left if p not in done)}")


def work_on_a_card(log: Path, parts: Iterable[str], steps: Steps) -> None:
    """A real driver serves no fork. So after a crash, `collect` starts the whole process again."""
    warnings.simplefilter("ignore")
    with log.open("a", buffering=1) as file, log.open() as written:
        done = {key for key, _ in _entries(written)}
        _take([part for part in parts if part not in done], steps, done, file, _SECONDS_ON_A_CARD)


def _take(parts: list[str], steps: Steps, done: set[str], file: TextIO, seconds: int) -> None:
    for part in parts:
        for key, step in steps(part):
            if key not in done:
                done.add(key)
                signal.setitimer(signal.ITIMER_PROF, seconds)
                print(json.dumps([key, None]), file=file)
                print(json.dumps([key, step()]), file=file)
                signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps([part, None]), file=file)
