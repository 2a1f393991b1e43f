"""Loads the compiled extension as `native`, which is None where it cannot be had."""

import os
import sys
import warnings
from types import ModuleType
from typing import TYPE_CHECKING

from . import cache


def _is_build_command() -> bool:
    """The package is imported before its command line runs, and `build` reports for itself."""
    launcher = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1][-1:]
    names = ("torch-accel-ext", "torch_accel_ext", "-mtorch_accel_ext")
    return sys.argv[1:2] == ["build"] and any(os.path.basename(x) in names for x in launcher)


def _load() -> ModuleType | None:
    mode = os.environ.get("TORCH_ACCEL_EXT_NATIVE") or "auto"
    if mode not in ("auto", "require", "off"):
        raise ValueError(f"TORCH_ACCEL_EXT_NATIVE must be auto, require or off, not {mode!r}")
    if mode == "off" or _is_build_command():
        return None
    try:
        module = cache.open_existing() or cache.build(retry=False)
    except (cache.BuildError, OSError) as error:
        message = (
            f"torch_accel_ext has no compiled extension: {error}. "
            "`torch-accel-ext build` tries again and shows the compiler's output."
        )
        if mode == "require":
            raise ImportError(f"{message} TORCH_ACCEL_EXT_NATIVE=require is set.") from None
        warnings.warn(
            f"{message} Slower Python code answers instead; "
            "set TORCH_ACCEL_EXT_NATIVE=off to choose it without this warning.",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
    sys.modules["torch_accel_ext._C"] = module
    vars(sys.modules["torch_accel_ext"])["_C"] = module
    return module


if TYPE_CHECKING:
    from .. import _C as native
else:
    native = _load()

HAVE_NATIVE: bool = native is not None

__all__ = ["HAVE_NATIVE", "native"]
