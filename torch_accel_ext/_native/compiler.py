"""The child process that compiles the module _C in FOLDER. Arguments: SOURCES FOLDER COMPILER...

It imports nothing from the package.
"""

import contextlib
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path

# Nearly all the time goes into headers. One unit reads pybind's, and the other torch's.
_UNITS = {
    "python": ("module", "query/core", "fake/bindings", "fake/work", "fake/c10d"),
    "torch": (
        *("query/ops", "fake/install"),
        *("fake/runtime/calls", "fake/runtime/order", "fake/runtime/graphs"),
    ),
}
# GCC stops inlining once a unit has grown by 40%, which slows each operator on a fake. clang
# ignores this option, and must not warn of that.
_INLINE = "--param=inline-unit-growth=300", "-Wno-unused-command-line-argument"


def compile_extension(sources: Path, folder: Path, compiler: list[str]) -> None:
    from torch import distributed
    from torch.utils import cpp_extension

    # torch looks for ninja on PATH, which misses a virtual environment that was not activated.
    with contextlib.suppress(ImportError):
        import ninja

        os.environ["PATH"] = os.pathsep.join(filter(None, [*os.get_exec_path(), ninja.BIN_DIR]))

    os.environ.update(CXX=Path(compiler[0]).name, TORCH_NO_COMPILER_WRAPPER="1")
    os.chdir(folder)
    if sys.platform != "win32":
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ninja must be able to wait.
        # Some releases of torch take CXX as one word and others as several. A script suits both.
        Path("cxx").write_bytes(os.fsencode(f'#!/bin/sh\nexec {shlex.join(compiler)} "$@"\n'))
        Path("cxx").chmod(0o755)
        os.environ["CXX"] = "./cxx"
        # torch puts this path on the linker's command line unquoted.
        cpp_extension.TORCH_LIB_PATH = shlex.quote(cpp_extension.TORCH_LIB_PATH)
    is_msvc = any(Path(word).stem.lower() in ("cl", "clang-cl") for word in compiler)
    flags = ["/O2", "/DNDEBUG"] if is_msvc else ["-O3", "-DNDEBUG", "-fvisibility=hidden", *_INLINE]
    if not distributed.is_available():
        flags.append("-DWITHOUT_DISTRIBUTED")
    # conda keeps some of torch's headers, such as pybind11's, in the environment's own folder.
    if Path(sys.prefix, "conda-meta").is_dir():
        msvc, other = (
            f'/I"{sys.prefix}/Library/include"',
            shlex.quote(f"-isystem{sys.prefix}/include"),
        )
        flags.append(msvc if is_msvc else other)

    shutil.copytree(sources, "csrc", copy_function=shutil.copyfile)
    for unit, names in _UNITS.items():
        Path(f"{unit}.cpp").write_text("".join(f'#include "csrc/{name}.cpp"\n' for name in names))
    # Only the compiling and the trial import of `load` are used. Its cache ignores the version
    # of torch, and its lock can outlive a killed build, so it gets a folder of its own.
    cpp_extension.load(
        "_C",
        [f"{unit}.cpp" for unit in _UNITS],
        extra_cflags=[*flags, os.environ.get("CXXFLAGS", "")],
        extra_ldflags=[os.environ.get("LDFLAGS", "")],
        build_directory=str(folder),
        with_cuda=False,
    )


if __name__ == "__main__":
    try:
        compile_extension(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
    except (ImportError, OSError, RuntimeError) as error:
        sys.exit(str(error))
    print("\ntorch_accel_ext: built", flush=True)
    os._exit(0)  # Shutting torch down would take another third of a second.
