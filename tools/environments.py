"""The environments of noxfile.py. They take about 27 GB, so they are kept outside the checkout.

`begin` queues any of these steps for one thread, which takes only the time that tests leave idle.
"""

import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path

import nox.command

from tools import commands

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torch_accel_ext"
ENVS = CACHE / "envs"
STRICT = "-Wall -Wextra -Wpedantic -Wsuggest-override -Werror"
SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"
# These come from conda-forge. Each other has a file in requirements/.
_CONDA = {
    "python3.10": ["python=3.10"],
    "python3.14": ["python=3.14", "pytorch=2.10.0=cpu_generic*", "pip"],
    "python3.14t": ["python=3.14.*=*_cp314t"],
    "libcuda": ["--no-deps", "cuda-compat-impl=595.45.04"],
    "windows": ["--platform=win-64", "python=3.11"],
}
_PYTHONS = {"torch2.6": "python3.10", "free-threaded": "python3.14t"}
_CXXFLAGS = {
    **dict.fromkeys(["xla", "suites", "python3.14"], "-O0"),  # For a quicker build.
    "free-threaded": "-Wno-maybe-uninitialized",  # GCC 12 suspects pybind's enums there.
}
_IDLE = {"CXX": str(Path(__file__).with_name("idle-c++")), "TORCH_ACCEL_EXT_BUILD_TIMEOUT": "3600"}
# On Linux, `nice` applies to one thread and its children. This pool drops its queue at exit.
_thread = ThreadPool(1, os.nice, (19,))


@functools.cache
def begin(step: Callable[[str], object], name: str) -> "AsyncResult[object]":
    return _thread.apply_async(step, (name,))


def after(step: Callable[[str], object], name: str) -> Path:
    """The environment's folder, once the step is done."""
    begin(step, name).get()
    return ENVS / name


def python(name: str) -> Path:
    return ENVS / name / "bin" / "python"


def variables(name: str) -> dict[str, str]:
    """Those that activate it."""
    path = f"{python(name).parent}{os.pathsep}{os.environ['PATH']}"
    return {"PATH": path, "TORCH_EXTENSIONS_DIR": str(ENVS / name / "extensions")}


def run(*command: str | Path, **env: str) -> None:
    nox.command.run([*map(str, command)], env={**os.environ, **env}, external=True)


def pip_install(name: str, *arguments: str | Path, **env: str) -> None:
    run(python(name), "-m", "pip", "install", "-q", *arguments, **variables(name) | env)


def _uv_install(name: str, requirements: str) -> None:
    uv = sys.executable, "-m", "uv", "pip", "install", f"--python={python(name)}"
    run(*uv, "-q", f"-rrequirements/{requirements}.txt")


@functools.cache
def set_up(name: str) -> None:
    folder = ENVS / name
    if arguments := _CONDA.get(name):
        stamp = folder / "arguments"
        if not stamp.exists() or stamp.read_text() != repr(arguments):
            shutil.rmtree(folder, ignore_errors=True)
            channel = "--override-channels", "--channel=conda-forge"
            run("micromamba", "create", "-qy", "-p", folder, *channel, *arguments)
            stamp.write_text(repr(arguments))
        return
    if base := _PYTHONS.get(name):
        set_up(base)
    if not python(name).exists():
        run(python(base) if base else sys.executable, "-m", "venv", folder)
    # uv is much faster, but only pip's settings can offer a CPU build of torch in place of PyPI's.
    if name in ("cpu", "suites"):
        pip_install(name, "-rrequirements/cpu.txt")
    _uv_install(name, name)


def _install_a_copy(name: str, *options: str | Path, **env: str) -> None:
    """pip writes into the source, from which a session may be installing meanwhile."""
    with tempfile.TemporaryDirectory() as folder:
        junk = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "*.so")
        source = shutil.copytree(".", Path(folder, "source"), ignore=junk)
        pip_install(name, *options, f"{source}[test]", **env)


@functools.cache
def add_project(name: str) -> None:
    """That compiles it, with warnings as errors."""
    set_up(name)
    flags = f"{STRICT} {_CXXFLAGS.get(name, '')}"
    _install_a_copy(name, CXXFLAGS=flags, TORCH_ACCEL_EXT_NATIVE="require", **_IDLE)


def add_libraries(name: str) -> None:
    set_up(name)
    pip_install(name, "-rrequirements/library_imports.txt")
    pip_install(name, "--no-deps", "-rrequirements/libraries.txt")


def add_patch_tools(name: str) -> None:
    set_up(name)
    pip_install(name, "--no-deps", "-rrequirements/patches.txt")


def add_programs(name: str) -> None:
    set_up(name)
    _uv_install(name, "fit")


def sanitized(name: str) -> dict[str, str]:
    """The variables that select an instrumented copy of the package."""
    # Python is not linked with libstdc++, and ASan must find it at the start to see exceptions.
    runtimes = (
        commands.run("c++", f"-print-file-name={n}") for n in ("libasan.so", "libstdc++.so")
    )
    return {
        "PYTHONPATH": str(folder := ENVS / name / "sanitized"),
        "TORCH_EXTENSIONS_DIR": str(folder / "extensions"),
        "LD_PRELOAD": " ".join(path.strip() for path in runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python and torch leak by design.
    }


def add_sanitized(name: str) -> None:
    add_project(name)
    shutil.rmtree(folder := ENVS / name / "sanitized", ignore_errors=True)
    _install_a_copy(name, "--no-deps", "--target", folder, TORCH_ACCEL_EXT_NATIVE="off")
    flags = {"CXXFLAGS": f"{SANITIZERS} -Og -g1", "LDFLAGS": SANITIZERS}
    run(python(name).with_name("torch-accel-ext"), "build", **sanitized(name), **flags, **_IDLE)


def add_windows_packages(name: str) -> None:
    for each in (name, "lint"):  # Any pip of this system will do.
        set_up(each)
    folder = ENVS / name
    shutil.rmtree(folder / "lib", ignore_errors=True)  # Wine would take it for Lib.
    wanted, stamp = Path("requirements/windows.txt"), folder / "requirements.txt"
    if not stamp.exists() or stamp.read_text() != wanted.read_text():
        target = "--platform=win_amd64", "--python-version=3.11", "--only-binary=:all:", "--no-deps"
        pip_install("lint", "-U", *target, "--target", folder / "Lib/site-packages", "-r", wanted)
        shutil.copy(wanted, stamp)
