"""Times the queries against torch's own, and checks the targets. Needs a CUDA build of torch.

It uses the GPU where there is one, and otherwise the simulated driver of the tests.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import torch
from tabulate import tabulate

import torch_accel_ext as accel

ROUNDS = 41
FLOOR = "torch._C._cuda_getDevice()"

Row = tuple[str, str, str, bool]


def nanoseconds(statements: set[str]) -> dict[str, float]:
    """The median of each statement over rounds in which they take turns, about 10 ms each."""
    timers = {}
    for text in statements:
        # The function is bound to a name first, so that attribute look-ups count for no side.
        function, _, arguments = text.partition("(")
        setup = f"function = {function}; function({arguments}"
        timers[text] = timeit.Timer(f"function({arguments}", setup, globals=globals())
    counts = {text: int(0.01 / (timer.timeit(1000) / 1000)) for text, timer in timers.items()}
    samples: dict[str, list[float]] = {text: [] for text in statements}
    for _ in range(ROUNDS):
        for text, timer in timers.items():
            samples[text].append(timer.timeit(counts[text]) / counts[text] * 1e9)
    return {text: statistics.median(values) for text, values in samples.items()}


def calls() -> list[Row]:
    index = min(1, torch.cuda.device_count() - 1)
    contests = [
        ("accel.current_device_name()", "torch.cuda.get_device_name()", 25),
        (f"accel.get_device_name({index})", f"torch.cuda.get_device_name({index})", 15),
        ("accel.get_device_uuid()", "torch.cuda.get_device_properties()", 15),
        ("accel.get_device_properties()", "torch.cuda.get_device_properties()", 15),
    ]
    ns = nanoseconds({FLOOR, *(text for contest in contests for text in contest[:2])})
    rows = [
        (
            f"`{ours}`",
            f"{ns[ours]:.0f} ns, {ns[theirs] / ns[ours]:.0f} times as fast as "
            f"`{theirs}` ({ns[theirs]:,.0f} ns)",
            f"at least {target} times",
            ns[theirs] / ns[ours] >= target,
        )
        for ours, theirs, target in contests
    ]
    ratio = ns[contests[0][0]] / ns[FLOOR]
    result = f"{ratio:.2f} times the floor, `{FLOOR}` ({ns[FLOOR]:.0f} ns)"
    return [rows[0], (rows[0][0], result, "at most 2 times", ratio <= 2), *rows[1:]]


def seconds_in_new_process(setup: str, statement: str, runs: int = 5, **env: str) -> float:
    code = f"from time import time; {setup}; t = time(); {statement}; print(time() - t)"
    with tempfile.TemporaryDirectory() as empty:
        command = [sys.executable, "-c", code]
        return statistics.median(
            float(subprocess.check_output(command, cwd=empty, env={**os.environ, **env}))
            for _ in range(runs)
        )


def one_time_costs() -> list[Row]:
    loading = seconds_in_new_process("import torch", "import torch_accel_ext")
    listing = seconds_in_new_process("import torch_accel_ext as accel", "accel.list_devices()")
    driver = seconds_in_new_process("import ctypes", "ctypes.CDLL('libcuda.so.1').cuInit(0)")
    with tempfile.TemporaryDirectory() as cold:
        build = seconds_in_new_process(
            "import torch", "import torch_accel_ext", 1, TORCH_EXTENSIONS_DIR=cold
        )
        has_built = any(Path(cold).rglob("*.so"))
    beyond = f"{listing - driver:.2f} s beyond the driver's start"
    return [
        ("import after torch", f"{loading * 1e3:.0f} ms", "at most 30 ms", loading <= 0.03),
        ("first `list_devices()`", beyond, "at most 0.3 s", listing - driver <= 0.3),
        ("one-time build", f"{build:.0f} s", "at most 25 s", has_built and build <= 25),
    ]


def main() -> int:
    if not torch.version.cuda or not hasattr(accel, "_C"):
        sys.exit("This benchmark needs a CUDA build of torch and the compiled extension.")
    is_simulated = "SIMULATED_CUDA_GPUS" in os.environ
    if not is_simulated and not accel.list_devices():
        sys.path.append(str(Path(__file__).parent.parent / "test"))
        import simulated_cuda

        os.execve(sys.executable, sys.orig_argv, {**os.environ, **simulated_cuda.variables()})
    rows = calls() + one_time_costs()
    print(
        f"torch {torch.__version__}, Python {sys.version.split()[0]}, {os.cpu_count()} cores of "
        f"{accel.get_device_name('cpu')}, "
        f"{'SIMULATED driver' if is_simulated else accel.current_device_name()}\n"
    )
    table = [(*row[:3], "yes" if row[3] else "NO") for row in rows]
    print(tabulate(table, ["what", "measured", "target", "met"], "github"))
    return 0 if all(row[3] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
