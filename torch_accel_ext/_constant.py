"""`torch.compiler.assume_constant_result` without importing dynamo, which takes seconds."""

from collections.abc import Callable
from typing import TypeVar

_Function = TypeVar("_Function", bound=Callable[..., object])


def constant_when_compiled(function: _Function) -> _Function:
    """Have dynamo call the function while it traces, and keep the result as a constant."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
