"""Runs programs for the tests."""

import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
XLA_VARIABLES = {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1", "CPU_NUM_DEVICES": "4"}


def environment(changes=None):
    """This process's environment with some changes; None removes a variable."""
    merged = {**os.environ, **(changes or {})}
    return {name: str(value) for name, value in merged.items() if value is not None}


def run(*command, env=None, status=0, timeout=300, cwd=None):
    """Run a command outside the checkout and check its exit status, unless that is None."""
    with tempfile.TemporaryDirectory() as empty:
        result = subprocess.run(
            [str(part) for part in command],
            env=environment(env),
            cwd=cwd or empty,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
        )
    assert status in (None, result.returncode), (
        f"exit status {result.returncode}\n{result.stdout}\n{result.stderr}"
    )
    return result


def run_python(code, **options):
    return run(sys.executable, "-c", textwrap.dedent(code), **options)
