"""The folder that keeps downloads between runs."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path


def folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home.absolute() / "torch_accel_ext"


def kept(name: str, make: Callable[[Path], Path]) -> Path:
    """The cached file or folder of this name. `make` creates it inside a scratch folder."""
    path = folder() / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # It gets its name by rename, so that an interrupted run leaves no part of it.
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            made = make(Path(scratch))
            if not path.exists():  # Another run may have been faster.
                made.replace(path)
    return path
