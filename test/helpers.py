"""Runs programs for the tests, and finds those in the docs."""

import concurrent.futures
import itertools
import multiprocessing
import os
import re
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import types
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
XLA_VARIABLES = {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1", "CPU_NUM_DEVICES": "4"}
# Programs that show which binary is in use, and whether one is.
ASK = """
import torch, torch_accel_ext as accel
accel.testing.simulate(["A", "B"])
torch.accelerator.set_device_index(1)
assert accel.current_device_name() == "B" and torch.accelerator.device_count() == 2
print(accel._C.__file__)
"""
IS_COMPILED = "import torch_accel_ext as accel; print(accel.has_extension())"


def code_blocks(page, language="python"):
    text = (ROOT / "docs" / page).read_text("utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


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


def python(cold=False):
    """An interpreter that has imported torch already, or with `cold` a wholly new one."""
    return sys.executable if cold else os.environ["WARM_PYTHON"]


def run_python(code, *, cold=False, **options):
    return run(python(cold), "-c", textwrap.dedent(code), **options)


def cli(*arguments, cold=False, **options):
    return run(python(cold), "-m", "torch_accel_ext", *arguments, **options)


def at_once(*values):
    """Like parametrize, for a test that mostly sleeps: all cases run at the same time.

    Each argument lists the values of one parameter, and each combination gets a process.
    """

    def decorate(test):
        def run_all():
            cases = list(itertools.product(*values))
            fork = multiprocessing.get_context("fork")
            processes = [fork.Process(target=test, args=case, name=str(case)) for case in cases]
            for process in processes:
                process.start()
            for process in processes:
                process.join()
            assert [process.name for process in processes if process.exitcode] == []

        return run_all

    return decorate


def in_fork(function, timeout=60):
    """Call a function in a forked child, and return what it returns or raises."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def child():
        try:
            sender.send(function())
        except Exception as error:
            sender.send(error)

    process = context.Process(target=child)
    process.start()
    try:
        assert receiver.poll(timeout), "the forked child hangs"
        return receiver.recv()
    finally:
        process.kill()
        process.join()


def in_threads(function, count, timeout=120):
    """Call function(0) ... function(count - 1) at once, and return the results."""
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        return list(pool.map(function, range(count), timeout=timeout))


def add_plugin(device_type, **functions):
    """Register a vendor's device module on PrivateUse1, as its plug-in would on import."""
    import torch

    module = types.ModuleType(f"torch_{device_type}")
    vars(module).update({"device_count": lambda: 2, "is_available": lambda: True, **functions})
    if device_type != "hpu":
        torch.utils.rename_privateuse1_backend(device_type)
    torch._register_device_module(device_type, module)
    return module


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_for(condition, timeout=120, pause=0.02):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def job_variables(world_size):
    """The environment of a job on loopback whose rank 0 hosts the store, less RANK."""
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": world_size}
