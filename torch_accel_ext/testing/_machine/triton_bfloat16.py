"""Triton's interpreter keeps a bfloat16 as its bits, and computes with those as an integer.

Here it computes in float32, and rounds the result as the card does.
"""

from collections.abc import Callable
from typing import Any

import torch

from .patches import Patches


def mend(patches: Patches, interpreter: Any) -> None:
    language, handle = interpreter.tl, interpreter.TensorHandle

    def is_narrow(value: object) -> bool:
        return isinstance(value, handle) and value.dtype.scalar == language.bfloat16

    def widen(value: Any) -> Any:
        if not is_narrow(value):
            return value
        return handle((value.data.astype("uint32") << 16).view("float32"), language.float32)

    def narrow(value: Any) -> Any:
        if value.data.dtype == bool:  # The result of a comparison.
            return value
        rounded = torch.tensor(value.data.astype("float32"), device="cpu").bfloat16()
        return handle(rounded.view(torch.uint16).numpy(), language.bfloat16)

    def in_float32(method: Callable[..., Any], rounds: bool = True) -> Callable[..., Any]:
        def call(*arguments: object) -> object:
            result = method(*map(widen, arguments))
            return narrow(result) if rounds and any(map(is_narrow, arguments)) else result

        return call

    def cast(self: object, value: Any, dtype: Any) -> object:
        if dtype.scalar == language.bfloat16:
            return narrow(plain_cast(self, widen(value), language.float32))
        return plain_cast(self, widen(value), dtype)

    def apply(self: object, values: Any) -> object:
        """A reduction or a scan."""
        given = values if isinstance(values, tuple) else (values,)
        if not any(is_narrow(value.handle) for value in given):
            return plain_apply(self, values)
        wide = tuple(v.to(language.float32) if is_narrow(v.handle) else v for v in given)
        found = plain_apply(self, wide)
        results = found if isinstance(found, tuple | list) else (found,)
        pairs = zip(results, given, strict=True)
        results = tuple(r.to(v.dtype) if is_narrow(v.handle) else r for r, v in pairs)
        return results if isinstance(values, tuple) else results[0]

    builder, folds = interpreter.InterpreterBuilder, interpreter.ReduceOps.__base__
    plain_cast, plain_apply = builder.cast_impl, folds.apply
    names = "unary_op", "binary_op", "ternary_op"
    patches.set(builder, **{name: in_float32(getattr(builder, name)) for name in names})
    patches.set(builder, cast_impl=cast, create_dot=in_float32(builder.create_dot, rounds=False))
    patches.set(folds, apply=apply)
