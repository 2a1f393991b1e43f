"""What the extension's binary is called and how it is compiled.

setup.py and the compiling child process run this file alone, so it imports nothing from the
package.
"""

import contextlib
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

PACKAGE = Path(__file__).resolve().parent.parent
# Inside the package once installed, beside it in a checkout.
SOURCES = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"
_GUARD_HEADER = Path(torch.__file__).parent / "include/c10/core/impl/DeviceGuardImplInterface.h"


@functools.cache
def binary_name() -> str:
    """A file name that changes with everything the binary depends on.

    The slots of c10's guard vtable move between releases. A binary for another torch loads
    without complaint and then calls the wrong method, so it must never be opened.
    """
    facts = (
        str(torch.__version__),
        torch.version.git_version,
        torch.version.debug,
        torch.compiled_with_cxx11_abi(),
        sorted(item for item in vars(torch._C).items() if item[0].startswith("_PYBIND11_")),
        sysconfig.get_config_var("SOABI"),
        sys.platform,
        platform.machine(),
        platform.libc_ver(),
    )
    digest = hashlib.sha256(repr(facts).encode())
    # The header is here because a patched torch keeps its version.
    for path in (*sorted(SOURCES.glob("*.[ch]*")), Path(__file__), _GUARD_HEADER):
        with contextlib.suppress(FileNotFoundError):
            digest.update(path.read_bytes())
    return f"_C_{digest.hexdigest()[:20]}.so"


def compile_in(folder: Path) -> subprocess.CompletedProcess[str]:
    """Compile `folder / binary_name()` in a child process, and return all that it printed."""
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "CUDA_VISIBLE_DEVICES": "",  # Importing cpp_extension starts the driver.
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    }
    return subprocess.run(
        [sys.executable, __file__, folder.resolve()],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


def _compile_here(folder: Path) -> None:
    from torch.utils import cpp_extension

    # torch looks for ninja on PATH, which misses a virtual environment that was not activated.
    with contextlib.suppress(ImportError):
        import ninja

        os.environ["PATH"] = os.pathsep.join(filter(None, [*os.get_exec_path(), ninja.BIN_DIR]))

    # torch puts this path on the linker's command line unquoted.
    cpp_extension.TORCH_LIB_PATH = shlex.quote(cpp_extension.TORCH_LIB_PATH)
    name = binary_name()
    flags = ["-O2", "-DNDEBUG", "-fvisibility=hidden", os.environ.get("CXXFLAGS", "")]
    # Nearly all the time goes into headers. One unit reads pybind's and the other torch's.
    module, rest = SOURCES / "module.cpp", folder / "rest.cpp"
    others = sorted(set(SOURCES.glob("*.cpp")) - {module})
    rest.write_bytes(b"".join(b'#include "%s"\n' % bytes(path) for path in others))
    # Only the compiling and the trial import of `load` are used. Its cache ignores the version
    # of torch, and its lock can outlive a killed build, so it gets a folder of its own.
    cpp_extension.load(
        "_C",
        [str(module), str(rest)],
        extra_cflags=flags,
        extra_ldflags=["-ldl", os.environ.get("LDFLAGS", "")],
        build_directory=str(folder),
        with_cuda=False,
    )
    with open(folder / "_C.so", "rb") as binary:
        os.fsync(binary.fileno())
    (folder / "_C.so").rename(folder / name)


if __name__ == "__main__":
    try:
        _compile_here(Path(sys.argv[1]))
    except (ImportError, OSError, RuntimeError) as error:
        sys.exit(str(error))
