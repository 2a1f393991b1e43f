"""Runs other programs for the tools."""

import os
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path


class ToolError(Exception):
    """A failure whose message tells the user all that there is to know."""


def run(*command: str | Path, env: Mapping[str, str] | None = None, cwd: Path | None = None) -> str:
    """Return the command's output. `env` is added to this process's environment."""
    words = [str(word) for word in command]
    try:
        result = subprocess.run(
            words,
            env={**os.environ, **(env or {})},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    except OSError as error:
        raise ToolError(f"cannot run {words[0]}: {error.strerror}") from None
    if result.returncode != 0:
        raise ToolError(
            f"{shlex.join(words)} ended with status {result.returncode}:\n"
            f"{result.stdout}{result.stderr}"
        )
    return result.stdout


def git(tree: Path, *arguments: str | Path) -> str:
    """Run git without the user's settings, many of which change the bytes of a patch."""
    settings = {
        "GIT_CONFIG_GLOBAL": os.devnull,
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_COMMITTER_NAME": "scratch",
        "GIT_COMMITTER_EMAIL": "scratch@invalid",
    }
    return run("git", "-C", tree, *arguments, env=settings)
