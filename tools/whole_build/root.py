"""A folder with a Debian system that can build PyTorch 2.6.0. Nothing is mounted in it."""

import shlex
import subprocess
from pathlib import Path

from tools.commands import ToolError, run
from tools.patch_series import cache, debian

NAME = "whole_build/root"
PACKAGES = "clang", "mold", "git", "python3-venv"


def outside(path: str) -> Path:
    """Where this machine sees a path of that system."""
    return cache.folder() / NAME / path.lstrip("/")


def execute(*command: str, cwd: str = "/", **env: str) -> None:
    """Run a command in that system, with none of this process's environment."""
    env = {"PATH": "/usr/sbin:/usr/bin", "HOME": "/root", "LC_ALL": "C.UTF-8"} | env
    settings = [f"{name}={value}" for name, value in env.items()]
    words = ["chroot", str(outside("/")), "env", "-i", f"--chdir={cwd}", *settings, *command]
    print("$", shlex.join(command), flush=True)
    if status := subprocess.run(words, stdin=subprocess.DEVNULL).returncode:
        raise ToolError(f"{shlex.join(command)} ended with status {status}")


def prepare() -> None:
    cache.kept(NAME, _bootstrap)
    apt = "apt-get", "-qq", "--no-install-recommends"
    for command in (
        ("dpkg", "--configure", "--pending"),  # What an interrupted run left undone.
        (*apt, "update", "--error-on=any"),
        (*apt, "build-dep", "pytorch"),
        (*apt, "install", *PACKAGES),
    ):
        execute(*command, DEBIAN_FRONTEND="noninteractive")


def _bootstrap(scratch: Path) -> Path:
    # Unlike debootstrap, mmdebstrap can leave /proc, /sys and /dev unmounted.
    options = "--mode=root", "--variant=apt", "--skip=chroot/mount", f"--keyring={debian.KEYRING}"
    sources = (f"{kind} {debian.mirror()} {debian.SUITE} main" for kind in ("deb", "deb-src"))
    run("mmdebstrap", *options, debian.SUITE, scratch / "root", *sources)
    return scratch / "root"
