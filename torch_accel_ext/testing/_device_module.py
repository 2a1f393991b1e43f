"""`torch.sim`: what torch asks of the accelerator's module, even to train on the CPU."""

import torch

from .. import _native
from .._api import Device, get_device_name, get_device_properties

__all__ = ["get_device_name", "get_device_properties"]

Stream, Event = torch.Stream, torch.Event
current_device = torch.accelerator.current_device_index
current_stream = torch.accelerator.current_stream
set_device = torch.accelerator.set_device_index
synchronize = torch.accelerator.synchronize


class device:
    """Selects a device for a `with` block. torch.accelerator lacks such a class before 2.8."""

    def __init__(self, index: int | None) -> None:
        self.idx = index

    def __enter__(self) -> None:
        self._previous = current_device()
        if self.idx is not None:
            set_device(self.idx)

    def __exit__(self, *exception: object) -> None:
        set_device(self._previous)


def __getattr__(name: str) -> object:
    """empty_cache, memory_allocated and the like."""
    memory = getattr(torch.accelerator, "memory", None)
    if memory and name in memory.__all__:
        return getattr(memory, name)
    is_too_old = not memory and ("memory" in name or name == "empty_cache")
    raise AttributeError(f"torch.sim has no {name!r}" + ": it needs torch 2.9" * is_too_old)


def device_count() -> int:
    return _native.extension.guard_device_count(torch.device("privateuseone")) or 0


def is_available() -> bool:
    return device_count() > 0


def is_initialized() -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


# The devices draw no random numbers, so their generator's state is empty.


def manual_seed_all(seed: int) -> None:
    pass


def get_rng_state(device: Device = None) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu")


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    pass
