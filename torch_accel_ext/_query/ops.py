"""Defines the queries as ops of torch.library."""

from collections.abc import Callable

import torch

from .. import _native


class _PythonOps:
    """The ops without the extension. csrc/query/ops.cpp gives the reasons for their schemas."""

    def __init__(self) -> None:
        self._library = torch.library.Library("torch_accel_ext", "FRAGMENT")
        for schema, kernel in [
            ("get_device_name(Any? device=None) -> str", lambda d=None: self._ask(d, True)[1]),
            ("get_device_uuid(Any? device=None) -> str?", lambda d=None: self._ask(d, False)[3]),
        ]:
            op = self._library.define(schema, alias_analysis="CONSERVATIVE")
            self._library.impl(op, kernel, "CompositeImplicitAutograd")

    def reset(self, ask: Callable[[object, bool], tuple[object, ...]]) -> None:
        self._ask = ask


def define() -> Callable[..., None]:
    """Returns the function that tells the ops whom to ask."""
    if _native.extension:
        _native.extension.define_ops()
    return (_native.extension or _PythonOps()).reset
