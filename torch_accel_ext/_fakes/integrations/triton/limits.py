"""What Triton's launcher and the card's driver refuse of a kernel that has compiled."""

import importlib
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ...runtime.machine import Machine

_THREADS = 1024  # Of a block, on all of NVIDIA's and AMD's cards.
_NVIDIAS_GRID = 65535  # Along y and z.


class _Settled(dict[str, Any]):
    """The arguments that an autotuner keeps for one call, once a configuration has fitted."""


def _threads(compiled: Any) -> int:
    return int(compiled.metadata.num_warps * compiled.metadata.target.warp_size)


def check_resources(machine: Machine, compiled: Any) -> None:
    """As Triton does when it loads a kernel. `compiled` is None where it has no compiler."""
    if compiled is None:
        return
    metadata, card = compiled.metadata, machine.card()
    columns = 576 if metadata.target.arch == 107 else 512
    needs = {
        "shared memory": (metadata.shared, card.shared_memory_per_block),
        "tensor memory": (getattr(metadata, "tmem_size", None) or 0, columns),
    }
    if "n_max_threads" in compiled._init_handles.__code__.co_names:  # Else the driver finds it.
        needs["threads"] = _threads(compiled), _THREADS
    for name, (need, limit) in needs.items():
        if limit is not None and need > limit:
            raise importlib.import_module("triton").OutOfResources(need, limit, name)


def check_pointers(machine: Machine, arguments: Iterable[object]) -> None:
    """A kernel runs on the current card, wherever its tensors are."""
    for place, values in enumerate(arguments):
        for tensor in (t for t in tree_leaves(values) if isinstance(t, torch.Tensor) and t.numel()):
            is_elsewhere = tensor.is_cuda and tensor.device != machine.device()
            if is_elsewhere or (tensor.is_cpu and not tensor.is_pinned()):
                raise ValueError(
                    f"Pointer argument (at {place}) cannot be accessed from Triton (cpu tensor?)"
                )


def check_launch(machine: Machine, compiled: Any, grid: tuple[int, ...]) -> None:
    if compiled is None:
        return
    if any(size >= 2**31 for size in grid):  # The launcher takes each as an int of C.
        raise OverflowError("signed integer is greater than maximum")
    _ask_for_scratch(compiled.metadata, math.prod(grid))
    is_nvidia = machine.vendor == "nvidia"
    is_too_wide = is_nvidia and any(size > _NVIDIAS_GRID for size in grid[1:])
    if math.prod(grid) > 0 and (is_too_wide or _threads(compiled) > _THREADS):
        runtime = "[CUDA]:" if is_nvidia else "[HIP]:  Code: 1, Messsage:"
        raise RuntimeError(f"Triton Error {runtime} invalid argument")


def _ask_for_scratch(metadata: Any, blocks: int) -> None:
    """A kernel that makes tensor descriptors needs the program to have set an allocator."""
    if size := getattr(metadata, "global_scratch_size", 0):
        allocator = importlib.import_module("triton.runtime._allocation")._allocator
        allocate = allocator.get() if hasattr(allocator, "get") else allocator
        stream = torch.cuda.current_stream().cuda_stream
        allocate(blocks * metadata.num_ctas * size, metadata.global_scratch_align, stream)


def bench(machine: Machine) -> Callable[..., list[float]]:
    """Stands for the autotuner's timing. The first configuration that fits takes no time."""

    def time(tuner: Any, /, *arguments: Any, config: Any, **named: Any) -> list[float]:
        if isinstance(tuner.nargs, _Settled):  # Compiling the others would only take long.
            return [1.0] * 3
        errors = vars(importlib.import_module("triton.compiler.errors"))
        errors = errors | vars(importlib.import_module("triton.runtime.errors"))
        names = "OutOfResources", "CompileTimeAssertionFailure", "PTXASError"
        skipped = tuple(errors[name] for name in names if name in errors)
        named |= config.all_kwargs()
        if config.pre_hook:
            config.pre_hook(tuner.nargs | named)
        try:
            check_resources(machine, tuner.fn.run(*arguments, **named | {"warmup": True}))
        except skipped:
            return [math.inf] * 3
        tuner.nargs = _Settled(tuner.nargs)
        return [0.0] * 3

    return time
