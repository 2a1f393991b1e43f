"""Makes many variants of OpInfo's calls on whatever plays CUDA here, and notes what they give."""

import argparse
import contextlib
import functools
import itertools
import os
import signal
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torch_accel_ext.testing import fake_devices

from . import extra_calls, samples, steps, waiting
from .samples import OTHER_CARD, Change, Sample, moved

_DTYPES = "float16 bfloat16 float64 int64 int32 uint8 bool complex64"
_MOST_VALUES = 48
_options = argparse.Namespace()


def outcome(call: Callable[[], object], mode: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if _options.values:
        torch.default_generator.manual_seed(0)  # For the layers' weights.
    try:
        with waiting.noted(found), contextlib.ExitStack() as modes:
            if mode == "deterministic":
                modes.enter_context(deterministic())
            modes.enter_context(torch.autocast("cuda", enabled=mode == "autocast"))
            results = [leaf for leaf in tree_leaves(call()) if isinstance(leaf, Tensor)]
        if _options.values:
            torch.cuda.synchronize()  # An assert in a kernel shows only now.
    except Exception as error:
        return {"error": type(error).__name__, "words": str(error)[:200]}
    return {
        "waits": found.get("waits") == "ANNOUNCED",
        "device": [str(result.device) for result in results],
        "dtype": [str(result.dtype) for result in results],
        "shape": [result.shape for result in results],
        "strides": [strides_of(result) for result in results],
        "values": [values_of(result) for result in results if _options.values],
    }


def values_of(tensor: Tensor) -> list[float]:
    """A few that are spread evenly."""
    flat = tensor.detach().cpu().to_dense().flatten()
    flat = flat[:: -(-len(flat) // _MOST_VALUES) or 1]
    flat = torch.view_as_real(flat.resolve_conj()) if flat.is_complex() else flat
    return [float(f"{value:.6g}") for value in flat.double().flatten().tolist()]


def strides_of(tensor: Tensor) -> list[int]:
    """Those that have an effect."""
    if tensor.layout != torch.strided or not tensor.numel():
        return []
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    """The public switch imports Inductor."""
    torch._C._set_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


def _on_card(place: int, tensor: Tensor) -> Tensor:
    return moved(tensor)


def _only(place: int, change: Callable[[Tensor], Tensor]) -> Change:
    return lambda other, tensor: change(tensor) if other == place else moved(tensor)


def _variants(op: Any, sample: Sample, is_first: bool) -> Iterator[tuple[str, Callable[[], Any]]]:
    def vary(change: Change = _on_card, mode: str = "", function: Any = op) -> Callable[[], Any]:
        def step() -> dict[str, Any]:
            given = sample.changed(change)
            if function is None:
                return outcome(lambda: samples.with_gradients(op, given), mode)
            return outcome(lambda: function(*given.arguments, **given.options), mode)

        return step

    def into_the_cpu(*arguments: Any, **options: Any) -> object:
        given = sample.changed(lambda _, tensor: tensor.clone(), "cpu")
        return op(*arguments, **options, out=op(*given.arguments, **given.options))

    def halved(tensor: Tensor) -> Tensor:
        return moved(tensor, dtype=torch.half if tensor.is_floating_point() else None)

    tensors = sample.tensors
    yield "plain", vary()
    yield "deterministic", vary(mode="deterministic")
    yield "autocast", vary(mode="autocast")
    yield "autocast of half", vary(_only(0, halved), "autocast")
    if any(tensor.dim() in (4, 5) for tensor in tensors):
        yield "channels last", vary(lambda _, tensor: moved(samples.channels_last(tensor)))
    if tensors and tensors[0].dim() > 1:
        yield "transposed", vary(_only(0, lambda tensor: moved(tensor.mT.contiguous().mT)))
    if op.supports_autograd and tensors:
        yield "gradient", vary(function=None)
        yield "gradient, deterministic", vary(mode="deterministic", function=None)
    if op.supports_out and is_first and tensors:
        yield "out on the CPU", vary(function=into_the_cpu)
    for place, tensor in enumerate(tensors[:5] if len(tensors) > 1 else ()):
        on_cpu = _only(place, lambda tensor: moved(tensor, "cpu"))
        yield f"{place} on the CPU", vary(on_cpu)
        if tensor.dim() and place:
            yield f"{place} a CPU scalar", vary(_only(place, lambda t: t.flatten()[0].clone()))
        if op.inplace_variant and place < 2:
            yield f"{place} on the CPU, in place", vary(on_cpu, function=op.inplace_variant)
        if is_first:
            if torch.cuda.device_count() > 1:
                elsewhere = _only(place, lambda tensor: moved(tensor, OTHER_CARD))
                yield f"{place} on another card", vary(elsewhere)
            is_float = tensor.is_floating_point()
            for dtype in (torch.half, torch.double) if is_float else (torch.int32, torch.uint8):
                yield (
                    f"{place} of {dtype}",
                    vary(_only(place, functools.partial(moved, dtype=dtype))),
                )


@functools.cache
def _begin_afresh() -> None:
    """A fork can use fakes only in a block of its own."""
    if cards := os.environ.get("TORCH_ACCEL_EXT_FAKE_DEVICES"):
        fake_devices(cards, patch_torch=True).__enter__()


def _steps(ops: dict[str, Any], name: str) -> Iterator[steps.Step]:
    _begin_afresh()
    if name in extra_calls.CALLS:
        for kind, mode in itertools.product(extra_calls.DTYPES, ("", "autocast", "deterministic")):
            call = functools.partial(extra_calls.CALLS[name], samples.CARD, kind)
            yield f"{name}|{kind}|{mode or 'plain'}", functools.partial(outcome, call, mode)
        return
    op = ops[name]
    for dtype in _DTYPES.split():
        for sample in samples.of(op, getattr(torch, dtype), 1):
            for variant, step in _variants(op, sample, False):
                if variant == "plain" or (variant == "gradient" and "float16" in dtype):
                    yield f"{name}|{dtype}|{variant}", step
    for number, sample in enumerate(samples.of(op, samples.base_dtype(op), 3)):
        for variant, step in _variants(op, sample, number == 0):
            yield f"{name}|{number}|{variant}", step


def _while_the_card_works(ops: dict[str, Any], name: str) -> Iterator[steps.Step]:
    """After an assert in a kernel, only a new process can use it."""
    for step in _steps(ops, name):
        yield step
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            signal.raise_signal(signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("names", nargs="*", help="of the operators, in place of a share")
    parser.add_argument("--shares", type=int, default=1, help="how many the operators make")
    parser.add_argument("--share", type=int, default=0, help="which of them to take")
    parser.add_argument("--values", action="store_true", help="note some values of each result")
    parser.add_argument("--real", action="store_true", help="the card is a real one")
    parser.parse_args(namespace=_options)
    ops = samples.database()
    names = _options.names or [
        name
        for name in (*ops, *extra_calls.CALLS)
        if zlib.crc32(name.encode()) % _options.shares == _options.share
    ]
    if _options.real:
        steps.work_on_a_card(_options.file, names, functools.partial(_while_the_card_works, ops))
    else:
        steps.work(_options.file, names, functools.partial(_steps, ops))


if __name__ == "__main__":
    main()
