"""Tells dynamo how to treat a function, without importing dynamo, which takes seconds."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., object])


def constant_when_compiled(function: _Function) -> _Function:
    """Have dynamo call the function while it traces, as `assume_constant_result` does."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def traced_as(stand_in: Callable[..., object]) -> Callable[[_Function], _Function]:
    """Have dynamo trace another function in place of calls to this one, at no cost outside it."""

    def mark(function: _Function) -> _Function:
        function._torchdynamo_inline = stand_in  # type: ignore[attr-defined]
        return function

    return mark


def never_compiled(function: _Function) -> _Function:
    """Keep dynamo from compiling the function, or its callees, when it runs after a graph break."""
    with contextlib.suppress(AttributeError):  # A private interface, so it may go.
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
