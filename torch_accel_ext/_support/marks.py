"""Marks that tell dynamo how to treat a function.

They stand in for torch's public decorators, which import dynamo and so take seconds.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from .releases import RELEASE

_Function = TypeVar("_Function", bound=Callable[..., object])


def constant_when_compiled(function: _Function) -> _Function:
    """Have dynamo call the function while it traces, as `assume_constant_result` does."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def _skip(function: _Function) -> _Function:
    with contextlib.suppress(AttributeError):
        frames: Any = torch._C._dynamo.eval_frame
        if RELEASE < (2, 7):
            frames.skip_code(function.__code__)  # This does not cover the callees.
        else:
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def never_compiled(function: _Function) -> _Function:
    """Keep dynamo from compiling the function, or its callees, when it runs after a graph break."""
    return _skip(function) if RELEASE >= (2, 7) else _with_dynamo_off(function)


def _with_dynamo_off(function: _Function) -> _Function:
    @functools.wraps(function)
    def call(*arguments: object, **options: object) -> object:
        switch = torch._C._dynamo.eval_frame.set_eval_frame
        before = switch(None)
        try:
            return function(*arguments, **options)
        finally:
            switch(before)

    return cast(_Function, _skip(call))


def traced_as(stand_in: Callable[..., object]) -> Callable[[_Function], _Function]:
    """Have dynamo trace another function in place of this one, at no cost to eager calls."""

    def mark(function: _Function) -> _Function:
        function._torchdynamo_inline = stand_in  # type: ignore[attr-defined]
        return _skip(function)

    return mark
