"""Times the queries against torch's own, and checks the targets. Needs a CUDA build of torch.

It uses the GPU where there is one, and otherwise the simulated driver of the tests.
"""

import multiprocessing
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import timeit
from pathlib import Path
from unittest import mock

import torch
from tabulate import tabulate

import torch_accel_ext as accel
from torch_accel_ext._native import binary

ROUNDS = 41
FLOOR = "torch._C._cuda_getDevice()"
LISTINGS = "accel.is_available()", "accel.device_count()", "accel.list_devices()"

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


def calls_before_cuda_starts() -> list[Row]:
    ns = nanoseconds({*LISTINGS})
    assert not torch.cuda.is_initialized()
    return [
        (
            f"`{text}` before CUDA starts",
            f"{ns[text] / 1e3:.1f} µs",
            "at most 20 µs",
            ns[text] <= 2e4,
        )
        for text in LISTINGS
    ]


def calls() -> list[Row]:
    torch.cuda.init()
    index = min(1, torch.cuda.device_count() - 1)
    current, torchs = "accel.current_device_name()", "torch.cuda.get_device_name()"
    if not accel.has_extension():
        ns = nanoseconds({current, torchs})
        return [(f"`{current}` without the extension", *contest(ns, current, torchs, 8))]
    contests = [
        (current, torchs, 1),  # It is held to its floor: torch's own time varies by machine.
        *(
            (f"accel.get_device_name({device!r})", f"torch.cuda.get_device_name({device!r})", times)
            for device, times in [(index, 15), (f"cuda:{index}", 20)]
        ),
        ("accel.get_device_uuid()", "torch.cuda.get_device_properties()", 15),
        ("accel.get_device_properties()", "torch.cuda.get_device_properties()", 15),
        *((text, "torch.cuda.is_available()", 1) for text in LISTINGS),
        ("torch.ops.torch_accel_ext.get_device_name()", torchs, 2),
        ("torch.ops.torch_accel_ext.get_device_uuid()", "torch.cuda.get_device_properties()", 2),
    ]
    ns = nanoseconds({FLOOR, *(text for row in contests for text in row[:2])})
    rows = [(f"`{row[0]}`", *contest(ns, *row)) for row in contests]
    ratio = ns[current] / ns[FLOOR]
    result = f"{ratio:.2f} times the floor, `{FLOOR}` ({ns[FLOOR]:.0f} ns)"
    return [rows[0], (rows[0][0], result, "at most 1.2 times", ratio <= 1.2), *rows[1:]]


def contest(ns: dict[str, float], ours: str, theirs: str, target: float) -> tuple[str, str, bool]:
    ratio = ns[theirs] / ns[ours]
    result = f"{ns[ours]:.0f} ns, {ratio:.1f} times as fast as `{theirs}` ({ns[theirs]:,.0f} ns)"
    return result, f"at least {target} times", ratio >= target


def calls_without_the_extension() -> list[Row]:
    context = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, TORCH_ACCEL_EXT_NATIVE="off"), context.Pool(1) as pool:
        return pool.apply(calls)


def seconds_in_new_process(setup: str, statement: str) -> float:
    code = f"from time import time; {setup}; t = time(); {statement}; print(time() - t)"
    with tempfile.TemporaryDirectory() as empty:
        command = [sys.executable, "-c", code]
        return statistics.median(
            float(subprocess.check_output(command, cwd=empty)) for _ in range(5)
        )


def seconds_to_build() -> float:
    """The command, once torch is imported, in a copy of the package that has no binary."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "torch_accel_ext")
        shutil.copytree(binary.PACKAGE, copy, ignore=shutil.ignore_patterns("*.so", "csrc"))
        shutil.copytree(binary.SOURCES, copy / "csrc")
        env = {**os.environ, "TORCH_EXTENSIONS_DIR": f"{folder}/cache", "TMPDIR": folder}
        env["TORCH_ACCEL_EXT_NATIVE"] = "auto"  # Under `require`, the import would compile.
        code = "from time import time; from torch_accel_ext._cli import main; t = time()"
        command = [sys.executable, "-c", f"{code}; main(['build']); print(time() - t)"]
        result = subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True)
        assert b"compiling" in result.stderr
        return float(result.stdout.splitlines()[-1])


def seconds_for_headers() -> float:
    """The floor of a build: the slower of its two sets of headers, with no code of ours."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    folders = sysconfig.get_path("include"), f"{torch.__path__[0]}/include"
    options = ["-std=c++20", "-O3", *(f"-isystem{folder}" for folder in folders)]
    command = [*compiler, *options, "-c", "-xc++", "-", "-o", os.devnull]

    def seconds(header: str) -> float:
        source = f"#include <{header}>".encode()
        return timeit.timeit(lambda: subprocess.run(command, input=source, check=True), number=1)

    return max(map(seconds, ["torch/csrc/distributed/c10d/Backend.hpp", "torch/library.h"]))


def build_cost() -> str:
    build, headers = seconds_to_build(), seconds_for_headers()
    return f"{build:.1f} s, {build / headers:.1f} times the headers alone ({headers:.1f} s)"


def one_time_costs() -> list[Row]:
    loading = seconds_in_new_process("import torch", "import torch_accel_ext")
    listing = seconds_in_new_process("import torch_accel_ext as accel", "accel.list_devices()")
    driver = seconds_in_new_process("import ctypes", "ctypes.CDLL('libcuda.so.1').cuInit(0)")
    beyond = f"{listing - driver:.2f} s beyond the driver's start"
    return [
        ("import after torch", f"{loading * 1e3:.0f} ms", "at most 30 ms", loading <= 0.03),
        ("first `list_devices()`", beyond, "at most 0.3 s", listing - driver <= 0.3),
    ]


def main() -> int:
    if not torch.version.cuda or not accel.has_extension():
        sys.exit("This benchmark needs a CUDA build of torch and the compiled extension.")
    is_simulated = "SIMULATED_CUDA_GPUS" in os.environ
    if not is_simulated and not accel.list_devices():
        sys.path.append(str(Path(__file__).parent.parent / "test"))
        import simulated_cuda

        os.execve(sys.executable, sys.orig_argv, {**os.environ, **simulated_cuda.variables()})
    rows = calls_before_cuda_starts() + calls() + calls_without_the_extension() + one_time_costs()
    print(
        f"torch {torch.__version__}, Python {sys.version.split()[0]}, {os.cpu_count()} cores of "
        f"{accel.get_device_name('cpu')}, "
        f"{'SIMULATED driver' if is_simulated else accel.current_device_name()}\n"
    )
    table = [(*row[:3], "yes" if row[3] else "NO") for row in rows]
    print(tabulate(table, ["what", "measured", "target", "met"], "github"))
    print(f"\n`torch-accel-ext build`: {build_cost()}")
    return 0 if all(row[3] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
