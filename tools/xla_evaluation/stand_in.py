"""Loads stand_in.cpp, and adds the parts of a backend that are written in Python."""

import ctypes
import types
from collections.abc import Iterable

import torch
import torch.distributed as dist


def provide(library: str, abilities: Iterable[str]) -> None:
    """Switch these abilities on, in this order. setups.py lists them."""
    native = ctypes.CDLL(library)
    for ability in abilities:
        native.standInProvide(ability.encode())
        if ability == "device module":
            _register_device_module()
        elif ability == "RNG state" and hasattr(torch, "xla"):
            # The operators run on the CPU, and so use its generator.
            vars(torch.xla).update(
                get_rng_state=lambda device="xla": torch.get_rng_state(),
                set_rng_state=lambda state, device="xla": torch.set_rng_state(state),
            )
        elif ability == "process group backend":
            dist.Backend.register_backend("xla", _LoneRank, devices=["xla"])


def _register_device_module() -> None:
    module = types.ModuleType("torch.xla")
    vars(module).update(
        is_available=lambda: True,
        device_count=lambda: 4,
        current_device=torch.accelerator.current_device_index,
    )
    torch._register_device_module("xla", module)
    torch.get_device_module.cache_clear()


class _LoneRank(dist.ProcessGroup):
    """A process group in Python, as torch_xla's is. With one rank, it has nobody to wait for."""

    def __init__(self, store: object, rank: int, size: int, timeout: object) -> None:
        assert size == 1
        super().__init__(rank, size)  # type: ignore[call-arg]

    def barrier(self, opts: object = None) -> None:  # type: ignore[override]
        return None
