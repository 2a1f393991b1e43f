"""Where a card rounds half precision otherwise than the CPU, by much more than a last digit."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..table import HALVES, Call, Scope, rule

_INTEGERS = torch.int32, torch.int64
_WIDER = torch.float32, torch.float64, *_INTEGERS
_MIXED = [*itertools.product(HALVES, _WIDER), *itertools.product(HALVES, _WIDER, HALVES + _WIDER)]


def _in_float32(call: Call, written: tuple[str, ...], read: str = "") -> Any:
    """For an operator that works in place. The copies are the host's, and count against no card."""
    given = {name: call[name] for name in (*written, read) if name}
    wide = tree_map_only(Tensor, lambda tensor: tensor.cpu().float(), given)
    result = call.run(**wide)
    for name in written:
        for own, copy in zip(tree_leaves(given[name]), tree_leaves(wide[name]), strict=True):
            own.copy_(copy)
    return result if result is None else call["self"]


@rule("_fused_sgd_", Scope.ANY, dtypes=HALVES)
def _every_element(call: Call) -> Any:
    """In older releases, the CPU's kernel leaves most of them as they were."""
    lists = "self", "grads", "momentum_buffer_list"
    is_half = all(t.dtype in HALVES for name in lists for t in call[name])
    return _in_float32(call, lists) if is_half else call.run()


@rule("_index_put_impl_", Scope.CUDA, dtypes=HALVES)
def _repeated_indices_sum_in_float32(call: Call) -> Any:
    data, values = call["self"], call["values"]
    if not (call["accumulate"] and data.dtype == values.dtype and data.dtype in HALVES):
        return call.run()
    indices = (t.cpu() for t in call["indices"] if t is not None and t.dtype in _INTEGERS)
    repeats = any(index.unique().numel() < index.numel() for index in indices)
    is_shared = data.untyped_storage().data_ptr() == values.untyped_storage().data_ptr()
    overlaps = is_shared or 0 in data.stride()  # A copy would hide that.
    return _in_float32(call, ("self",), "values") if repeats and not overlaps else call.run()


@rule("mul mul_ div div_", Scope.CUDA, signatures=_MIXED)
def _a_scalar_on_the_card_is_rounded_first(call: Call) -> Any:
    """So a loss scale of 65536 is infinite in float16. Only the CPU's scalars stay as they are."""
    data, other = call["self"], call["other"]
    is_scalar = torch.is_tensor(other) and other.is_cuda and not other.dim()
    is_half = torch.is_tensor(data) and data.dim() and data.dtype in HALVES
    if is_scalar and is_half and not other.is_complex():
        return call.run(other=other.cpu().to(data.dtype))
    return call.run()


@rule("scalar_tensor.default", Scope.CUDA)
def _no_overflow(call: Call) -> Any:
    """As for `where(mask, -1e9, halves)`. The CPU checks a number only for larger tensors."""
    if (call["dtype"] or torch.get_default_dtype()) == torch.float16:
        torch.full((2,), call["s"], dtype=torch.float16, device="cpu")
    return call.run()
