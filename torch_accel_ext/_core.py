"""The cache that the public functions call: the compiled one, or its stand-in."""

from . import _dispatch
from ._native import HAVE_NATIVE, native

if HAVE_NATIVE:
    native.connect(_dispatch)
    core = native
else:
    from . import _fallback as core  # type: ignore[no-redef]

__all__ = ["core"]
