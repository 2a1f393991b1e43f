"""Reads files of PyTorch 2.6.0 from Debian's source package, which it downloads once."""

import os
import platform
import tarfile
import tempfile
from collections.abc import Collection
from pathlib import Path

from tools.commands import ToolError, run

SUITE = "trixie"
ARCHIVE = "pytorch_2.6.0+dfsg.orig.tar.xz"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def read(paths: Collection[str]) -> dict[str, str]:
    """The text of each of these files, by its path in PyTorch's tree."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    folder = cache / "torch_accel_ext" / "debian"
    unpacked = folder / ARCHIVE.removesuffix(".tar.xz")
    if missing := {path for path in paths if not (unpacked / path).exists()}:
        folder.mkdir(parents=True, exist_ok=True)
        # Files get their final names by rename, so that an interrupted run leaves no part of one.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            if not (folder / ARCHIVE).exists():
                _download(Path(scratch)).replace(folder / ARCHIVE)
            for path, content in _extract(folder / ARCHIVE, missing).items():
                (unpacked / path).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, "file").write_bytes(content)
                Path(scratch, "file").replace(unpacked / path)
    return {path: (unpacked / path).read_text("utf-8") for path in paths}


def _extract(archive: Path, paths: set[str]) -> dict[str, bytes]:
    found = {}
    with tarfile.open(archive, "r|xz") as members:
        for member in members:
            path = member.name.partition("/")[2]
            if path in paths and (content := members.extractfile(member)):
                found[path] = content.read()
    if absent := paths - found.keys():
        raise ToolError(f"{ARCHIVE} has no {', '.join(sorted(absent))}")
    return found


def _mirror() -> str:
    if mirror := os.environ.get("DEBIAN_MIRROR"):
        return mirror
    system = platform.freedesktop_os_release()
    if system["ID"] == "debian":
        layout = "$(RELEASE) $(REPO_URI)"
        targets = run("apt-get", "indextargets", "--no-release-info", "--format", layout)
        for target in targets.splitlines():
            release, _, address = target.partition(" ")
            if release == system.get("VERSION_CODENAME"):
                return address
    raise ToolError("apt's settings name no Debian mirror: set DEBIAN_MIRROR to one's address")


def _download(scratch: Path) -> Path:
    """Let apt fetch and verify the package, with lists of its own in place of the system's."""
    sources = scratch / "sources.list"
    sources.write_text(f"deb-src [signed-by={KEYRING}] {_mirror()} {SUITE} main\n")
    settings = {"Dir::Etc::SourceList": sources}
    for name in ("Dir::Etc::SourceParts", "Dir::State::Lists", "Dir::Cache"):
        settings[name] = scratch / name.rpartition(":")[2]
        settings[name].mkdir()
    apt = ["apt-get", *(f"-o{name}={value}" for name, value in settings.items())]
    run(*apt, "update", "--error-on=any")
    run(*apt, "source", "--download-only", "--tar-only", "pytorch", cwd=scratch)
    if not (scratch / ARCHIVE).exists():
        raise ToolError(f"Debian {SUITE}'s pytorch package no longer holds {ARCHIVE}")
    return scratch / ARCHIVE
