"""Which backend the card takes for attention, and torch's words for why not the others.

Each rule yields its objections, of which torch gives only the first. The rules that torch has in a
header change with the release that changed them. The rest were read from torch 2.6, 2.9, 2.11
and 2.16, and another release follows the nearest of those.
"""

import dataclasses
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...._support.releases import RELEASE
from ...patching.patches import Patches
from ...runtime import refusals
from ...runtime.machine import Machine, machine_of
from ..table import HALVES

LIKE_2_9, LIKE_2_11, LIKE_2_16 = ((2, minor) <= RELEASE for minor in (8, 11, 13))
_MATH, _FLASH, _EFFICIENT, _CUDNN = range(4)
_CUDNN_NAME = "cuDNN" if LIKE_2_9 else "CuDNN"
_DTYPE_NAMES = {
    torch.float16: ("Half", "c10::Half"),
    torch.bfloat16: ("BFloat16", "c10::BFloat16"),
    torch.float32: ("Float", "float"),
    torch.float64: ("Double", "double"),
}
_EXPAND = (
    " instead. To broadcast dense inputs, try using unsqueeze and expand_to before passing them "
    "into the kernel."
)
_Objections = Iterator[str]
Capability = tuple[int, int]


def capability(machine: Machine, index: int) -> Capability | None:
    """None for a card that NVIDIA's limits do not bind, or whose capability is unknown."""
    is_nvidia = machine.vendor == "nvidia" and index < len(machine.cards)
    return machine.cards[index].capability if is_nvidia else None


def alignment(sm: Capability | None, dtype: torch.dtype) -> int:
    """In elements, what efficient attention needs of a head's size and address."""
    if sm is None or sm < (7, 0):
        return 1
    return 8 if dtype in HALVES else 4 if sm >= (8, 0) else 1


@dataclasses.dataclass
class _Call:
    machine: Machine
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    dropout: float
    is_causal: bool
    enable_gqa: bool

    def __post_init__(self) -> None:
        # torch asks the current card, even if the tensors are on another.
        self.sm = capability(self.machine, self.machine.get_device())
        self.inputs = self.query, self.key, self.value
        self.is_dense = not any(tensor.is_nested for tensor in self.inputs)
        self.is_training = torch.is_grad_enabled() and any(t.requires_grad for t in self.inputs)

    def sizes(self, dim: int) -> list[int]:
        return [tensor.size(dim) for tensor in self.inputs]


def _holds(condition: Any) -> bool:
    """While compiling, a size may depend on data. What torch cannot prove is then false."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental import symbolic_shapes

    return bool(getattr(symbolic_shapes, "guard_or_false", bool)(condition))


def _flash(call: _Call) -> _Objections:
    if not torch._C._get_flash_sdp_enabled():
        yield "Flash attention has been runtime disabled."
    yield from _device(call)
    yield from _dimensions(call)
    if call.mask is not None:
        yield "Flash Attention does not support non-null attn_mask."
    size, *others = call.sizes(-1)
    if any(other != size for other in others) or size > (256 if call.sm else 512):
        yield (
            "Flash attention requires q,k,v to have the same last dimension and to be less than or "
            f"equal to 256. {_head_sizes(call)}"
        )
    yield from _hardware(call, "Flash attention", 80)
    is_small = call.sm and ((8, 6) <= call.sm <= (8, 9) or call.sm[0] == 12)
    if call.sm and is_small and call.is_training and size > 192 and (size <= 224 or call.dropout):
        cards = "gpu architectures in the range[sm86, sm89]"
        yield (
            "Flash attention currently doesn't support training with head_dim ∈ (192, 224] or "
            "(head_dim ∈ (224, 256] and dropout > 0.0) on "
            f"{'SM86-SM89 or SM120-SM121' if LIKE_2_16 else cards}.Attempting to run with dropout "
            f"set to: {call.dropout:g}and head_dim: {size} on a sm {call.sm[0]}.{call.sm[1]} gpu."
        )
    if call.is_causal and call.is_dense and not _holds(call.query.size(2) == call.key.size(2)):
        yield (
            "Flash attention does not support the is_causal flag when seqlen_q != seqlen_k. Got "
            f"seqlen_q: {call.query.size(2)} seqlen_k: {call.key.size(2)}. If you would like to "
            "use causal attention with non-square masks, please see CausalAttnMask."
        )
    yield from _dtypes(call, *HALVES)
    if call.is_dense:
        yield from _batch_and_heads(call, has_groups=True, pairs_heads=True)
        yield from _grid(call, "Flash attention")
        yield from _lengths(call)
        yield from _last_strides(call, excuses_size_1=True)


def _efficient(call: _Call) -> _Objections:
    if not torch._C._get_mem_efficient_sdp_enabled():
        yield "Memory Efficient attention has been runtime disabled."
    yield from _device(call)
    yield from _hardware(call, "Mem Efficient Attention", 50)
    yield from _dimensions(call)
    step, (size, of_key, of_value) = alignment(call.sm, call.query.dtype), call.sizes(-1)
    if size != of_key or any(n % step != 0 or n == 0 for n in (size, of_value)):
        yield (
            "Mem efficient attention requires last dimension of inputs to be divisible by "
            f"{step}. {_head_sizes(call)}"
        )
    if call.is_dense:
        yield from _lengths(call)
        yield from _last_strides(call, excuses_size_1=False)
        yield from _batch_and_heads(call, has_groups=LIKE_2_16, pairs_heads=True)
        yield from _addresses(call, step)
    dtypes = torch.bool, call.query.dtype
    if call.machine.vendor == "amd" and call.mask is not None and call.mask.dtype not in dtypes:
        yield (
            "Efficient attention on ROCM requires attn_mask be boolean, or has the same datatype "
            "as of q,k,v"
        )
    yield from _dtypes(call, torch.float16, torch.float32, torch.bfloat16)


def _cudnn(call: _Call) -> _Objections:
    if call.machine.vendor == "amd":
        yield "Torch was not compiled with cuDNN attention."
    if not torch._C._get_cudnn_sdp_enabled():
        yield f"{_CUDNN_NAME} attention has been runtime disabled."
    if not LIKE_2_9 and call.is_dense:
        yield from _lengths(call)
        yield from _last_strides(call, excuses_size_1=True)
    yield from _device(call)
    yield from _dimensions(call)
    if not LIKE_2_9:
        yield from _cudnn_sizes(call)
    if (
        torch._C._get_deterministic_algorithms()
        > torch._C._get_deterministic_algorithms_warn_only()
    ):
        yield "cuDNN SDPA is not deterministic."
    yield from _dtypes(call, *HALVES)
    yield from _cudnn_mask(call)
    yield from _hardware(call, "cuDNN MHA", 80)
    if LIKE_2_16 and call.dropout * 16 % 1:
        yield (
            "cuDNN dropout probability resolution is limited to 1/16.Use a dropout probability "
            "that is a multiple of 1/16 to select the cuDNN backend"
        )
    if LIKE_2_9 and call.is_dense:
        yield from _lengths(call)
        yield from _last_strides(call, excuses_size_1=True)
        yield from _batch_and_heads(call, has_groups=True, pairs_heads=False)
        yield from _grid(call, "cuDNN SDPA")
        yield from _cudnn_sizes(call)


def _cudnn_sizes(call: _Call) -> _Objections:
    """For the cuDNN that comes with the release's wheel on PyPI."""
    size, _, of_value = call.sizes(3)
    has_more = call.sm is None or call.sm == (9, 0) or call.sm[0] == 10
    limit = 256 if LIKE_2_11 and has_more else 128
    if size > limit or of_value > limit:
        yield f"head_dim should be no more than {limit}"
    if size % 8 != 0 or of_value % 8 != 0:
        yield "head_dim should be a multiple of 8"
    one_query, one_key, _ = (_holds(length == 1) for length in call.sizes(2))
    if not LIKE_2_9 and (one_query or one_key):
        yield "cudnn SDPA does not support sequence length 1."
    if one_key:
        yield "cudnn SDPA does not support key/value sequence length 1."
    if one_query and call.dropout:
        yield "cudnn SDPA does not support query sequence length 1 with dropout."
    is_large = (size > 128 or of_value > 128) and (size, of_value) not in ((192, 128), (256, 256))
    if LIKE_2_16 and call.is_training and is_large:
        yield (
            "cuDNN SDPA on SM 9.0/10.x does not support backward with these head dimensions. "
            f"Got d_qk: {size}, d_v: {of_value}"
        )


def _cudnn_mask(call: _Call) -> _Objections:
    if call.mask is None:
        return
    if call.mask.requires_grad:
        yield ""  # torch gives no reason.
    whole = *call.query.shape[:3], call.key.size(2)
    sizes = [call.mask.size(dim) for dim in range(-max(2, min(call.mask.dim(), 4)), 0)]
    pairs = zip(sizes, whole[-len(sizes) :], strict=True)
    fits = [_holds(size == full) or _holds(size == 1) for size, full in pairs]
    if not all(fits[-2:]):
        yield ""
    if call.mask.dim() not in (2, 4) or not all(fits):
        yield (
            "Please use the following attn mask shapes: 2d - ({Q_seq_len, 1}  x {KV_seq_len, 1}); "
            "4d - ({Batch, 1} x {Num_heads, 1} x {Q_seq_len, 1}  x {KV_seq_len, 1})"
        )


def _device(call: _Call) -> _Objections:
    if not call.query.is_cuda:
        yield (
            f"All tensors need to be on cuda device. Got query on device: {call.query.device}, "
            f"key on device: {call.key.device}, value on device: {call.value.device}"
        )
    if _is_strided_and_nested(call):
        yield "The fakes have no fused attention for nested tensors of the strided layout."


def _is_strided_and_nested(call: _Call) -> bool:
    return any(tensor.is_nested and tensor.layout == torch.strided for tensor in call.inputs)


def _dimensions(call: _Call) -> _Objections:
    if any(tensor.dim() != 4 for tensor in call.inputs):
        yield (
            "All fused kernels requires query, key and value to be 4 dimensional, but got Query "
            "dim: {}, Key dim: {}, Value dim: {} instead."
        ).format(*(tensor.dim() for tensor in call.inputs))


def _hardware(call: _Call, backend: str, oldest: int) -> _Objections:
    newest = 121 if RELEASE >= (2, 7) else 90  # The first wheels for Blackwell are of 2.7.
    if call.sm and not oldest <= 10 * call.sm[0] + call.sm[1] <= newest:
        yield (
            f"{backend} only supports gpu architectures in the range [sm{oldest}, sm{newest}]. "
            f"Attempting to run on a sm {call.sm[0]}.{call.sm[1]} gpu."
        )


def _head_sizes(call: _Call) -> str:
    words = "Got Query.size(-1): {}, Key.size(-1): {}, Value.size(-1): {} instead."
    return words.format(*call.sizes(-1))


def _dtypes(call: _Call, *allowed: torch.dtype) -> _Objections:
    if call.sm and call.sm < (8, 0):
        allowed = tuple(dtype for dtype in allowed if dtype != torch.bfloat16)
    found = [tensor.dtype for tensor in call.inputs]
    if len(set(found)) > 1 or found[0] not in allowed:
        names = ", ".join(_DTYPE_NAMES[dtype][0] for dtype in allowed)
        query, key, value = (_DTYPE_NAMES.get(dtype, [dtype])[-1] for dtype in found)
        yield (
            f"Expected query, key and value to all be of dtype: {{{names}}}. Got Query dtype: "
            f"{query}, Key dtype: {key}, and Value dtype: {value} instead."
        )


def _batch_and_heads(call: _Call, has_groups: bool, pairs_heads: bool) -> _Objections:
    batches, (heads, of_key, of_value) = call.sizes(0), call.sizes(1)
    is_recent = RELEASE >= (2, 15)
    if not all(_holds(size == batches[0]) for size in batches[1:]):
        new = "Got Query batch_size: {}, Key batch_size: {}, Value batch_size: {}"
        old = "Query.sizes(): {}, Key.sizes(): {}, Value.sizes(): {}"
        yield (
            "For dense inputs, both fused kernels require query, key and value to have the same "
            f"batch_size. {new.format(*batches) if is_recent else _shapes(call, old)}{_EXPAND}"
        )
    if call.enable_gqa and has_groups:
        new = f"Got Key num_heads: {of_key}, Value num_heads: {of_value}, Query num_heads: {heads}"
        if pairs_heads and of_key != of_value:
            old = " and batch_size but got: Key sizes: {1}, Value sizes: {2}, Query sizes: {0}"
            yield (
                "Both fused kernels require key and value to have the same num_heads"
                f"{'. ' + new if is_recent else _shapes(call, old)} instead."
            )
        if any(count == 0 or heads % count != 0 for count in (of_key, of_value)):
            start = "FlashAttentionV2 only supports grouped query attention, where the"
            old = f"Got input Key sizes(): {of_key}, Value sizes(): {of_value}, Query sizes(): "
            yield (
                f"{'The' if RELEASE >= (2, 8) else start} number of heads in key/value must divide "
                f"number of heads in query.{new if is_recent else f'{old}{heads}'} instead."
            )
    elif not heads == of_key == of_value and not (RELEASE >= (2, 14) and of_key == of_value == 1):
        new = f"Got Query num_heads: {heads}, Key num_heads: {of_key}, Value num_heads: {of_value}"
        old = "Query.sizes(): {}, Key sizes(): {}, Value sizes(): {}"
        yield (
            "For dense input, both fused kernels require query, key and value to have the same "
            f"num_heads. {new if is_recent else _shapes(call, old)}{_EXPAND}"
        )


def _shapes(call: _Call, words: str) -> str:
    return words.format(*(list(tensor.shape) for tensor in call.inputs))


def _grid(call: _Call, backend: str) -> _Objections:
    batch, heads = call.query.shape[:2]
    if LIKE_2_16 and call.sm and not (_holds(batch <= 65535) and _holds(heads <= 65535)):
        yield (
            f"{backend} does not support batch size or num_heads greater than 65535. "
            f"Got batch size: {batch}, num_heads: {heads}"
        )


def _lengths(call: _Call) -> _Objections:
    if not (_holds(call.query.size(-2) != 0) and _holds(call.key.size(-2) != 0)):
        yield "All fused kernels do not support zero seq_len_q or seq_len_kv."


def _last_strides(call: _Call, excuses_size_1: bool) -> _Objections:
    strides = [tensor.stride(-1) for tensor in call.inputs]
    is_unit = all(_holds(s == 1) for s in strides) or (excuses_size_1 and call.query.size(-1) == 1)
    if not is_unit or (call.mask is not None and not _holds(call.mask.stride(-1) == 1)):
        words = (
            "All fused kernels require the last dimension of the input to have stride 1. Got "
            "Query.stride(-1): {}, Key.stride(-1): {}, Value.stride(-1): {}"
        ).format(*strides)
        if call.mask is not None:
            words += f", Attn_mask.stride(-1): {call.mask.stride(-1)}"
        if RELEASE < (2, 8):
            words += " instead."
        elif call.mask is not None:
            words += (
                " (GPU backends require attn_mask's last dimension to have stride 1 while the CPU "
                "does not)."
            )
        yield words


def _addresses(call: _Call, step: int) -> _Objections:
    if not (RELEASE >= (2, 16) and call.sm and call.sm >= (8, 0)):
        return
    for tensor in call.inputs:
        strides = (tensor.stride(dim) for dim in range(3) if _holds(tensor.size(dim) > 1))
        is_off = any(_holds(n % step != 0) for n in (tensor.storage_offset(), *strides))
        if is_off and not _holds(tensor.numel() == 0):
            places = (
                f"offset {t.storage_offset()} and strides {[*t.stride()]}" for t in call.inputs
            )
            yield (
                "Mem efficient attention on sm80 or newer requires q, k, and v storage offsets and "
                "strides * element_size to be aligned to {} bytes. Got query storage {}, key "
                "storage {}, value storage {}, with element_size {}."
            ).format(step * tensor.element_size(), *places, tensor.element_size())


# In the order in which torch explains itself.
_BACKENDS = {
    _EFFICIENT: ("Memory efficient", _efficient),
    _FLASH: ("Flash attention", _flash),
    _CUDNN: (f"{_CUDNN_NAME} attention", _cudnn),
}


@dataclasses.dataclass
class _Block:
    has_chosen: bool = False
    replaced: list[int] | None = None  # The priorities from before cuDNN came first.


_blocks: list[_Block] = []


def own_priorities(patches: Patches) -> None:
    """On some cards, a process's first choice puts cuDNN first. Here that lasts for one block."""

    def leave() -> None:
        replaced = _blocks.pop().replaced
        if earlier := outer or replaced:
            torch._C._set_sdp_priority_order(earlier)

    outer = None
    if plain := next((block.replaced for block in _blocks if block.replaced), None):
        outer = torch._C._get_sdp_priority_order()
        torch._C._set_sdp_priority_order(plain)
    _blocks.append(_Block())
    patches.callback(leave)


def _priorities(sm: Capability | None) -> list[int]:
    block, order = _blocks[-1], torch._C._get_sdp_priority_order()
    is_first, block.has_chosen = not block.has_chosen, True
    is_wanted = is_first and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1"
    if LIKE_2_11 and is_wanted and sm in ((9, 0), (10, 0), (10, 3)):
        block.replaced, order = order, [_CUDNN, _FLASH, _EFFICIENT, _MATH, *order[4:]]
        torch._C._set_sdp_priority_order(order)
    return order


def choose(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> int:
    machine = machine_of("cuda")
    kinds = "math", "flash", "mem_efficient", "cudnn"
    is_on = [getattr(torch._C, f"_get_{kind}_sdp_enabled")() for kind in kinds]
    if not any(is_on):
        raise RuntimeError(
            "No viable backend for scaled_dot_product_attention was found. This is likely due to "
            "turning off both the math kernel and the fused kernels."
        )
    call = _batched(_Call(machine, query, key, value, attn_mask, dropout_p, is_causal, enable_gqa))
    for backend in _priorities(call.sm):
        if backend in _BACKENDS:
            if next(_BACKENDS[backend][1](call), None) is None:
                return backend
        elif backend == _MATH:
            if is_on[_MATH]:
                return _MATH
        elif torch._C._get_overrideable_sdp_enabled():
            raise RuntimeError("Invalid backend")
    if _is_strided_and_nested(call):
        raise refusals.needs_real_device("fused attention on strided nested tensors")
    for name, rule in _BACKENDS.values():
        for words in filter(None, (f"{name} kernel not used because:", next(rule(call), None))):
            warnings.warn(words, stacklevel=2)
    raise RuntimeError("No available kernel. Aborting execution.")


def _batched(call: _Call) -> _Call:
    if RELEASE < (2, 14) or not call.is_dense or any(t.dim() != 3 for t in call.inputs):
        return call
    query, key, value = (tensor.unsqueeze(0) for tensor in call.inputs)
    mask = call.mask if call.mask is None else call.mask[(None,) * (4 - call.mask.dim())]
    return dataclasses.replace(call, query=query, key=key, value=value, mask=mask)


def bindings(machine: Machine) -> dict[str, Callable[..., bool]]:
    """The functions of torch._C behind those of torch.backends.cuda."""

    def can_use(rule: Callable[[_Call], _Objections], params: Any, debug: bool) -> bool:
        names = "query", "key", "value", "attn_mask", "dropout", "is_causal", "enable_gqa"
        objection = next(rule(_Call(machine, *(getattr(params, name) for name in names))), None)
        if debug and objection:  # torch prints it, and does not turn it into Python's warning.
            print(f"Warning: {objection}", file=sys.stderr)
        return objection is None

    rules = {"flash": _flash, "mem_efficient": _efficient, "cudnn": _cudnn}
    found: dict[str, Callable[..., bool]] = {"_is_flash_attention_available": lambda: True}
    if hasattr(torch._C, "_is_cudnn_attention_decode_disabled"):
        found["_is_cudnn_attention_decode_disabled"] = lambda: False
    return found | {
        f"_can_use_{k}_attention": functools.partial(can_use, r) for k, r in rules.items()
    }
