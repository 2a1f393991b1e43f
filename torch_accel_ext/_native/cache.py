"""Finds, builds and opens the binary that matches this torch."""

import contextlib
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import torch

from .._text import shorten
from .recipe import PACKAGE, binary_name, compile_in

_LOCK_WAIT = 180
_ABANDONED_AFTER = 24 * 3600
# A compiler that was killed or ran out of room may well succeed next time.
_PASSING_TROUBLE = re.compile(
    r"Killed|Terminated|interrupted|code=(130|137|143)|No space left|quota exceeded|allocate memory"
)


class BuildError(Exception):
    """Why there is no binary. `output` is what the compiler printed."""

    def __init__(self, cause: str, output: str = "") -> None:
        super().__init__(cause)
        self.output = output


def open_existing() -> ModuleType | None:
    """The module from the first matching binary that loads."""
    for folder in (PACKAGE, *_cache_folders()):
        if os.path.isfile(folder / binary_name()) and _is_trusted(folder):
            with contextlib.suppress(ImportError):
                return _open(folder / binary_name())
    return None


def build(*, retry: bool) -> ModuleType:
    """Compile into the cache and open the result. With `retry`, ignore an earlier failure."""
    toolchain = _identify_toolchain()
    folder = _writable_folder()
    target = folder / binary_name()
    # Kept per compiler, so that one bare container cannot disable a shared home.
    failure = target.with_suffix(f".{toolchain}.failed")
    with _lock(target.with_suffix(".lock")):
        if module := open_existing():
            return module
        if not retry and failure.exists():
            raise BuildError(f"an earlier build failed: {_gist(failure.read_text('utf-8'))}")
        try:
            module = _compile_and_open(target)
        except BuildError as error:
            if error.output and not _PASSING_TROUBLE.search(error.output):
                with contextlib.suppress(OSError):
                    failure.write_text(error.output, "utf-8")
            raise
        failure.unlink(missing_ok=True)
        return module


def copy_into_package(binary: Path) -> Path:
    """Publish a binary inside the installed package, where every user finds it."""
    with tempfile.TemporaryDirectory(dir=PACKAGE) as scratch:
        copy = Path(shutil.copy(binary, scratch))
        copy.chmod(0o755)
        return copy.replace(PACKAGE / binary.name)


def _open(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("torch_accel_ext._C", path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _compile_and_open(target: Path) -> ModuleType:
    if sys.stderr is not None:
        sys.stderr.write(f"torch_accel_ext: compiling once for torch {torch.__version__}\n")
        sys.stderr.flush()
    for folder in target.parent.glob("build-*"):
        with contextlib.suppress(OSError):
            if time.time() - folder.stat().st_mtime > _ABANDONED_AFTER:
                shutil.rmtree(folder)
    with tempfile.TemporaryDirectory(
        prefix="build-", dir=target.parent, ignore_cleanup_errors=True
    ) as scratch:
        result = compile_in(Path(scratch))
        if result.returncode < 0:
            raise BuildError(f"the build was killed by signal {-result.returncode}")
        if result.returncode != 0:
            raise BuildError(f"the build failed: {_gist(result.stdout)}", result.stdout)
        Path(scratch, target.name).replace(target)
    try:
        return _open(target)
    except ImportError as error:
        raise BuildError(f"the binary does not load: {error}", str(error)) from error


def _gist(output: str) -> str:
    lines = output.strip().splitlines() or ["no output"]
    return shorten(next((line for line in lines if "error:" in line), lines[-1]), 300)


def _identify_toolchain() -> str:
    """Tell one compiler set-up from another without running it."""
    command = os.environ.get("CXX", "c++")
    compiler = shutil.which(next(iter(shlex.split(command)), ""))
    if compiler is None:
        raise BuildError(f"there is no C++ compiler {command!r}; install one, or set CXX")
    stat = os.stat(compiler)
    facts = (
        (command, os.path.realpath(compiler), stat.st_size, stat.st_mtime_ns),
        [os.environ.get(name) for name in ("CXXFLAGS", "LDFLAGS")],
        os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")),
        [importlib.util.find_spec(name) is None for name in ("ninja", "setuptools")],
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def _cache_folders() -> list[Path]:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or os.path.join(user_cache, "torch_extensions")
    return [Path(root, "torch_accel_ext").absolute(), _last_resort()]


def _last_resort() -> Path:
    return Path(os.environ.get("TMPDIR") or "/tmp", f"torch_accel_ext-{os.getuid()}").absolute()


def _is_trusted(folder: Path) -> bool:
    """Anyone can make a folder in /tmp, and put code of their own there for us to load."""
    if folder != _last_resort():
        return True
    stat = folder.lstat()
    return stat.st_uid == os.getuid() and not stat.st_mode & 0o022


def _writable_folder() -> Path:
    for folder in _cache_folders():
        with contextlib.suppress(OSError):
            folder.mkdir(0o700 if folder == _last_resort() else 0o777, parents=True, exist_ok=True)
            if _is_trusted(folder):
                tempfile.TemporaryFile(dir=folder).close()
                return folder
    tried = " or ".join(map(str, _cache_folders()))
    raise BuildError(f"cannot write to {tried}; set TORCH_EXTENSIONS_DIR to a writable folder")


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[None]:
    """Spare ranks from all compiling. Builds are safe without it, so go on if it fails."""
    import filelock  # Slow to import, and only a build needs it.

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):  # A timeout is an OSError.
            stack.enter_context(filelock.FileLock(path, timeout=_LOCK_WAIT))
        yield
