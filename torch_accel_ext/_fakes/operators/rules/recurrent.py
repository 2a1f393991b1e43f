"""Recurrent layers, which are cuDNN's on NVIDIA's cards."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from ...._support.releases import RELEASE
from ..table import Call, Scope, require, rule


@rule("lstm gru rnn_tanh rnn_relu", Scope.NVIDIA)
def _one_backward_and_only_in_training(call: Call) -> Any:
    data = "input" if "input" in call.arguments else "data"
    has_bfloat16 = RELEASE >= (2, 10) and (call.card.capability or (0,)) >= (8,)
    has_dtype = has_bfloat16 or call[data].dtype != torch.bfloat16
    if is_cudnns := torch.backends.cudnn.enabled and has_dtype:
        refuse_tangents("_cudnn_rnn", call.arguments)
    if not (is_cudnns and torch.is_grad_enabled()):
        return call.run()
    results = call.run(**{data: _once(call[data])}, params=[*map(_once, call["params"])])
    for result in () if call["train"] else results:
        _refuse(result, RuntimeError, "cudnn RNN backward can only be called in training mode")
    return results


def refuse_tangents(op: str, arguments: object) -> None:
    """For a fused kernel that has no derivative in forward mode."""
    tensors = filter(torch.is_tensor, tree_leaves(arguments))
    require(
        all(forward_ad.unpack_dual(tensor).tangent is None for tensor in tensors),
        f"Trying to use forward AD with {op} that does not support it because it has not been "
        "implemented yet.",
        NotImplementedError,
    )


def _once(tensor: Tensor) -> Tensor:
    """The same tensor, with a gradient that has no derivative."""

    def mark(gradient: Tensor | None) -> Tensor | None:
        if gradient is None or not gradient.requires_grad:
            return None
        words = "the derivative for '_cudnn_rnn_backward' is not implemented. Double backwards is "
        words += (
            "not supported for CuDNN RNNs: use `with torch.backends.cudnn.flags(enabled=False)`"
        )
        return _refuse(gradient.clone(), NotImplementedError, words)

    if tensor.requires_grad:
        (tensor := tensor.view_as(tensor)).register_hook(mark)
    return tensor


def _refuse(result: Tensor, kind: type[Exception], words: str) -> Tensor:
    """Any backward through it."""

    def hook(gradients: object) -> None:
        raise kind(words)

    if result.grad_fn:
        result.grad_fn.register_prehook(hook)
    return result
