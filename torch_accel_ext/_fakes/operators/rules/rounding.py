"""Where a card rounds half precision otherwise than the CPU, by much more than a last digit."""

import itertools
import math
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


def _fits_a_warp(call: Call, indexed: list[int]) -> bool:
    """Only for such slices does `index_put_` sum in float32, as Indexing.cu has it."""
    first = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else -1
    sizes = (n for d, n in enumerate(call["self"].shape) if d > first and d not in indexed)
    return math.prod(sizes) <= (call.card.warp_size or 32)


@rule("_index_put_impl_", Scope.CUDA, dtypes=HALVES)
def _repeated_indices_sum_in_float32(call: Call) -> Any:
    data, values = call["self"], call["values"]
    if not (call["accumulate"] and data.dtype == values.dtype and data.dtype in HALVES):
        return call.run()
    indexed, dims = list[int](), itertools.count()
    for index in call["indices"]:
        is_mask = index is not None and index.dtype not in _INTEGERS
        covered = [*itertools.islice(dims, index.dim() if is_mask else 1)]
        if index is not None:
            indexed += covered
    is_shared = data.untyped_storage().data_ptr() == values.untyped_storage().data_ptr()
    overlaps = is_shared or 0 in data.stride()  # A copy would hide that.
    if overlaps or not indexed or not _fits_a_warp(call, indexed):
        return call.run()
    indices = (t.cpu() for t in call["indices"] if t is not None and t.dtype in _INTEGERS)
    repeats = any(index.unique().numel() < index.numel() for index in indices)
    return _in_float32(call, ("self",), "values") if repeats else call.run()


def _places_and_terms(call: Call, strides: tuple[int, ...], dim: int) -> tuple[Tensor, Tensor]:
    """What a scatter or an `index_add` adds, and where in the flat result."""
    index = torch.atleast_1d(call["index"].cpu().long())
    if "source" in call.arguments:
        terms = call["source"].cpu()
        index = index.view(-1, *[1] * (len(strides) - dim - 1)).expand(terms.shape)
    elif "src" in call.arguments:
        terms = torch.atleast_1d(call["src"].cpu())[tuple(map(slice, index.shape))]
    else:
        terms = torch.full_like(index, call["value"], dtype=call["self"].dtype)
    places = index * strides[dim]
    axes = torch.meshgrid([torch.arange(n, device="cpu") for n in index.shape], indexing="ij")
    for other in set(range(len(strides))) - {dim}:
        places += axes[other] * strides[other]
    return places.flatten(), terms.flatten()


@rule("index_add index_add_ scatter_add scatter_add_", Scope.CUDA, dtypes=HALVES)
@rule("scatter scatter_ scatter_reduce scatter_reduce_", Scope.CUDA, dtypes=HALVES)
def _atomic_sums_round_each_term(call: Call) -> Any:
    """So ones stop at 256 in bfloat16. Deterministic mode goes through `index_put_`."""
    data, dim = call["self"], call["dim"]
    how = call.arguments.get("reduce", "sum" if "_add" in call.op else None)
    if data.dtype not in HALVES or how not in ("add", "sum", "mean"):
        return call.run()
    total = data.to("cpu", copy=True, memory_format=torch.contiguous_format)
    result = call.run()
    if not (data.dim() and data.numel() and call["index"].numel()):
        return result
    places, terms = _places_and_terms(call, total.stride(), dim := dim % data.dim())
    is_sorted = torch.are_deterministic_algorithms_enabled() and "value" not in call.arguments
    is_wide = is_sorted and ("src" in call.arguments or _fits_a_warp(call, [dim]))

    def summed(start: Tensor, terms: Tensor) -> Tensor:
        """In one dimension, the CPU rounds each term too."""
        start = start.view(-1).float() if is_wide else start.view(-1)
        if not call.arguments.get("include_self", True):
            start[places] = 0
        alpha = call.arguments.get("alpha", 1)
        return start.index_add_(0, places, terms.to(start), alpha=alpha).to(data.dtype)

    total = summed(total, terms)
    if how == "mean":
        total /= summed(torch.ones_like(total), torch.ones_like(terms))
    return result.copy_(total.view(result.shape))


@rule("cumsum cumsum_ cumprod cumprod_", Scope.CUDA)
def _outer_scans_round_each_step(call: Call) -> Any:
    """One thread walks each column, as in ScanUtils.cuh. The other scans are trees."""
    data, dim = call["self"], call["dim"]
    dtype = call["dtype"] or call.arguments.get("out", data).dtype
    if dtype not in HALVES or dim in (-1, data.dim() - 1) or data.dim() < 2:
        return call.run()
    rows, result = data.to("cpu", dtype, copy=True), call.run()
    if rows.numel() <= rows.size(dim):
        return result
    step = Tensor.add_ if call.op.startswith("cumsum") else Tensor.mul_
    for last, row in itertools.pairwise(rows.unbind(dim)):
        step(row, last)
    return result.copy_(rows)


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
