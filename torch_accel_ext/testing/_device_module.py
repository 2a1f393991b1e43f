"""`torch.sim`: what torch asks of the accelerator's module, even to train on the CPU."""

import torch

from .. import _native
from .._api import Device, get_device_name, get_device_properties

__all__ = ["get_device_name", "get_device_properties"]

Stream, Event = torch.Stream, torch.Event
device = torch.accelerator.device_index
current_device = torch.accelerator.current_device_index
current_stream = torch.accelerator.current_stream
set_device = torch.accelerator.set_device_index
synchronize = torch.accelerator.synchronize
# empty_cache, memory_allocated and the like.
if memory := getattr(torch.accelerator, "memory", None):
    globals().update({name: getattr(memory, name) for name in memory.__all__})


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
