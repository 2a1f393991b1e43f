"""Runs every probe in one setup, under whichever torch this interpreter has.

Arguments: the file for the results, the library that replaces `getAccelerator`, the stand-in, and
the stand-in's abilities. The first library may be empty. So may the second, which means torch_xla.
"""

import ctypes
import importlib
import json
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

_TIME_LIMIT = 120


def _isolated(probe: Callable[[], str | None]) -> tuple[str, str]:
    """The outcome and the error of a probe. It gets its own process, which it may well ruin."""
    with tempfile.TemporaryFile("w+") as report:
        child = os.fork()
        if child == 0:
            try:
                signal.alarm(_TIME_LIMIT)
                try:
                    result = [probe() or "works", ""]
                except Exception as error:
                    result = ["fails", f"{type(error).__name__}: {error}".partition("\n")[0]]
                json.dump(result, report)
                report.flush()
            finally:
                os._exit(0)
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            return "crashes", f"exit status {status}"
        report.seek(0)
        outcome, cause = json.load(report)
        return outcome, cause


def main(output: str, interposer: str, stand_in_library: str, *abilities: str) -> None:
    if interposer:
        ctypes.CDLL(interposer, ctypes.RTLD_GLOBAL)  # This must come before torch.

    from tools.xla_evaluation import probes, stand_in

    if stand_in_library:
        stand_in.provide(stand_in_library, abilities)
    else:
        importlib.import_module("torch_xla")
    importlib.import_module("torch._dynamo")  # Once, not in each child.
    results = {row: _isolated(probe) for row, probe in probes.PROBES.items()}
    Path(output).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
