"""Operators, and modes of operators, that torch uses on a card and has no CPU kernel for."""

from typing import Any

import torch
from torch import Tensor

from ..patching.patches import Patches
from ..runtime import native
from . import attention, batch_norm
from .routing import dispatch_key
from .rules.recurrent import refuse_tangents
from .table import HALVES, Call, Scope, kernel, require, rule, type_name


def install(patches: Patches, device_type: str) -> None:
    """These stand above autograd, which follows the operators inside them."""
    key = dispatch_key(device_type)
    composites: dict[str, Any] = {
        "_thnn_fused_lstm_cell": _lstm_cell,
        "_thnn_fused_gru_cell": _gru_cell,
    }
    attention.install(patches, device_type)
    for layer in (f"Autograd{key}", key):
        patches.add_kernels(layer, composites)
    patches.add_kernels(key, {"resize_storage_bytes_": _resize_storage}, "inductor")


for _name, _function in batch_norm.KERNELS.items():
    kernel(f"{_name}.default")(_function)
for _name, _function in attention.KERNELS.items():
    kernel(f"{_name}.default", Scope.CUDA)(_function)
kernel("_lazy_clone")(torch.clone)
kernel("record_stream")(lambda tensor, s: native.record_stream(tensor.untyped_storage(), s))
kernel("_use_cudnn_ctc_loss _use_miopen_ctc_loss")(lambda *arguments: False)


def _resize_storage(tensor: Tensor, size: int) -> None:
    tensor.untyped_storage().resize_(size)


def _plus(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _check_cell(kind: str, gates: Tensor, *others: Tensor | None) -> None:
    if not gates.is_cuda:
        return
    refuse_tangents(f"_thnn_fused_{kind}_cell", (gates, others))
    for other in (tensor for tensor in others if tensor is not None):
        own, found = type_name(gates), type_name(other)
        require(own == found, f"expected scalar type {own} but found {found}")


def _lstm_cell(
    x: Tensor, h: Tensor, cell: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    _check_cell("lstm", x, h, cell, x_bias, h_bias)
    admit, forget, fresh, emit = (_plus(x, x_bias) + _plus(h, h_bias)).chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * fresh.tanh()
    return emit.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(
    x: Tensor, h: Tensor, state: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    _check_cell("gru", x, h, state, x_bias, h_bias)
    x_reset, x_keep, x_fresh = _plus(x, x_bias).chunk(3, 1)
    h_reset, h_keep, h_fresh = _plus(h, h_bias).chunk(3, 1)
    fresh = (x_fresh + (x_reset + h_reset).sigmoid() * h_fresh).tanh()
    return fresh + (x_keep + h_keep).sigmoid() * (state - fresh), state.new_empty(0)


@rule("_softmax _log_softmax", Scope.ANY, dtypes=HALVES)
def _softmax(call: Call) -> Any:
    """Autocast uses the mode in which a half input gives a float result."""
    if not (call["half_to_float"] and call["self"].dtype == torch.float16):
        return call.run()
    return call.run(self=call["self"].cpu().float(), half_to_float=False)


@rule("_softmax_backward_data.default _log_softmax_backward_data.default", Scope.ANY)
def _softmax_backward(call: Call) -> Any:
    return call.run(input_dtype=call["grad_output"].dtype).to(call["input_dtype"])
