"""OpInfo's samples, and copies of their tensors in other places and forms."""

import contextlib
import itertools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

CARD, OTHER_CARD = "cuda:0", "cuda:1"
# Gets a tensor's place among those of a call, and the tensor.
Change = Callable[[int, Tensor], Tensor]


class Sample(NamedTuple):
    arguments: list[Any]
    options: dict[str, Any]

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves(tuple(self)) if isinstance(leaf, Tensor)]

    def changed(self, change: Change, device: str = CARD) -> "Sample":
        places = itertools.count()
        arguments, options = tree_map_only(Tensor, lambda t: change(next(places), t), tuple(self))
        return Sample(arguments, options | {"device": device} if "device" in options else options)


def database() -> dict[str, Any]:
    """It decides at its import which dtypes the card has. Jiterator's entries compile kernels."""
    from torch.testing._internal.common_methods_invocations import op_db

    named = {f"{op.name}.{op.variant_test_name}".rstrip("."): op for op in op_db}
    return {n: op for n, op in named.items() if "jiterator" not in n and "sparse" not in n}


def base_dtype(op: Any) -> torch.dtype:
    choices = torch.float32, torch.int64, torch.complex64, torch.float16
    return next((d for d in choices if d in op.supported_dtypes("cuda")), torch.float32)


def of(op: Any, dtype: torch.dtype, count: int, among: int = 40) -> list[Sample]:
    """Dense ones without an empty tensor: that with most tensors, and others that are spread."""
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(0)
    found = []
    with contextlib.suppress(Exception):  # Not each operator has samples of each dtype.
        for given in itertools.islice(op.sample_inputs_func(op, "cpu", dtype, False), among):
            sample = Sample([given.input, *given.args], dict(given.kwargs))
            if all(t.is_cpu and t.layout == torch.strided and t.numel() for t in sample.tensors):
                found.append(sample)
    if not found:
        return []
    best = max(found, key=lambda s: (len(s.tensors), sum(t.dim() > 0 for t in s.tensors)))
    rest = [sample for sample in found[:: max(len(found) // count, 1)] if sample is not best]
    return [best, *rest[::-1][: count - 1]]


def moved(tensor: Tensor, device: str = CARD, dtype: torch.dtype | None = None) -> Tensor:
    """A copy with the same strides. It is converted on the CPU, whose kernels do their work."""
    tensor = tensor.detach().to(dtype or tensor.dtype).resolve_conj().resolve_neg()
    whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    form = tensor.shape, tensor.stride(), tensor.storage_offset()
    return whole.to(device, copy=True).as_strided(*form).detach()


def channels_last(tensor: Tensor) -> Tensor:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.contiguous(memory_format=formats.get(tensor.dim(), torch.contiguous_format))


def with_gradients(function: Callable[..., object], sample: Sample, most: int = 1) -> object:
    """The gradients of the first tensors that can have one."""
    inputs = [t.requires_grad_() for t in sample.tensors if t.is_floating_point()][:most]
    results = tree_leaves(function(*sample.arguments, **sample.options))
    outputs = [t for t in results if isinstance(t, Tensor) and t.requires_grad]
    ones = [torch.ones_like(output) for output in outputs]
    return torch.autograd.grad(outputs, inputs, ones, allow_unused=True) if outputs else ()
