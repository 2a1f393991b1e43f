"""What a card checks inside its kernels, where the CPU raises an error of its own."""

import re
from typing import Any

import torch

from ...runtime.machine import Machine
from ..table import Call, Scope, explains, rule

# Not those about a dimension, which the host checks for the card too.
_BAD_VALUE = re.compile(
    r"(?<!Dimension )out of range|out of bounds(?! for dimension with size 0)|between 0 and 1|"
    r"valid (max )?index|valid range|idx >= 0|Expected idx|offsets\[-1\]|number of ones in mask|"
    r"invalid (multinomial|Poisson)|probability tensor|p_in >= 0|match required size"
)


@explains(
    """index index_select _index_put_impl_ index_add index_add_ index_copy index_copy_ index_fill_
    index_reduce index_reduce_ gather scatter scatter_ scatter_add scatter_add_ scatter_reduce
    scatter_reduce_ take put_ nll_loss_forward nll_loss2d_forward multi_margin_loss
    binary_cross_entropy _embedding_bag _embedding_bag_forward_only embedding_renorm_
    masked_scatter_ max_unpool2d max_unpool3d repeat_interleave multinomial bernoulli_ poisson""",
    Scope.CUDA,
)
def _device_side_assert(machine: Machine, op: str, words: str) -> Exception | None:
    return _failed_assert(machine, op, words) if _BAD_VALUE.search(words) else None


@explains("_assert_async", Scope.CUDA)
def _unless_it_is_ambiguous(machine: Machine, op: str, words: str) -> Exception | None:
    return None if "is ambiguous" in words else _failed_assert(machine, op, words)


def _failed_assert(machine: Machine, op: str, words: str) -> Exception:
    """A real card would be of no use afterwards. That would only hide the next test's result."""
    kind: type[Exception] = getattr(torch, "AcceleratorError", RuntimeError)
    return kind(f"{machine.runtime} error: device-side assert triggered\nIn {op}: {words}")


@rule("triu_indices.default tril_indices.default", Scope.ANY)
def _in_any_dtype(call: Call) -> Any:
    return call.run(dtype=torch.int64).to(call["dtype"] or torch.int64)
