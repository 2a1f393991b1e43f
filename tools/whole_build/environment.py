"""A virtual environment in which this machine runs the built PyTorch.

The tests need /proc and /dev. So they run outside the build's system, on its Python and libraries.
"""

import shlex
from pathlib import Path

from tools.commands import run
from tools.patch_series import cache
from tools.whole_build import build, root


def create() -> None:
    folder = cache.folder() / "envs" / "whole_build"
    run(_launcher(), "-m", "venv", "--without-pip", folder)
    # The whole tree cannot go on the path, because it has a `tools` and a `test` of its own.
    (packages,) = folder.glob("lib/python*/site-packages")
    for name in ("torch", "torchgen", "functorch", "torch.egg-info"):
        (packages / name).unlink(missing_ok=True)
        (packages / name).symlink_to(root.outside(build.TREE) / name)
    (pip,) = root.outside("/usr/share/python-wheels").glob("pip-*.whl")
    run(folder / "bin" / "python", pip / "pip", "install", "--ignore-installed", "pip")


def _launcher() -> Path:
    """A script that starts that Python through its own system's loader.

    Unlike LD_LIBRARY_PATH, the loader's option does not reach the programs that Python starts.
    """
    (loader,) = root.outside("/usr/lib").glob("*-linux-gnu/ld-linux*")
    folders = [loader.parent / name for name in ("", "blas", "lapack")]
    folders.append(root.outside(build.TREE) / "torch" / "lib")  # Debian builds without an RPATH.
    start = shlex.join([str(loader), "--library-path", ":".join(map(str, folders))])
    python = shlex.quote(str(root.outside("/usr/bin/python3")))
    script = root.outside("/usr/bin/python-outside")
    script.write_text(f'#!/bin/sh\nexec {start} --argv0 "$0" {python} "$@"\n')
    script.chmod(0o755)
    return script
