"""Compiles C++ against the torch that is installed beside an interpreter."""

import os
import shlex
from collections.abc import Iterable
from pathlib import Path

from tools.commands import run

# Unused parameters are allowed, as in PyTorch's own build, since its headers have many.
_WARNINGS = ["-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror"]


def compile_cxx(
    *arguments: str | Path,
    torch: Path,
    patched: Path | None = None,
    libraries: Iterable[str] = ("c10",),
) -> None:
    """`torch` is the package's folder. The headers in the tree `patched` hide the package's."""
    headers = [f"-I{patched}", f"-I{patched}/aten/src"] if patched else []
    linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", *(f"-l{name}" for name in libraries)]
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    options = ["-std=c++20", "-fPIC", "-DNDEBUG", *_WARNINGS, *headers, f"-isystem{torch}/include"]
    run(*compiler, *options, *arguments, *linking)
