"""`torch.sim`: what torch asks of the accelerator's module."""

import sys

import torch

from ..._api import Device, get_device_name, get_device_properties
from ..._query.resolving import split
from ..._support.accelerator import privateuse1_name
from ..runtime.machine import NativeMachine, machine_of

__all__ = ["get_device_name", "get_device_properties"]

Stream, Event = torch.Stream, torch.Event
current_device = torch.accelerator.current_device_index
current_stream = torch.accelerator.current_stream
set_device = torch.accelerator.set_device_index
synchronize = torch.accelerator.synchronize


def _machine() -> NativeMachine:
    return machine_of(privateuse1_name())


def register(device_type: str) -> None:
    torch._register_device_module(device_type, sys.modules[__name__])
    bindings = vars(torch._C)
    bindings["_accelerator_emptyHostCache"] = lambda: None  # torch 2.13 would crash without one.
    bindings["_accelerator_getMemoryInfo"] = lambda index: _machine().memory_info(index)


class device:
    """Selects a device for a `with` block. torch.accelerator lacks such a class before 2.8."""

    def __init__(self, device: Device) -> None:
        self.idx = split(device)[1]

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
    return len(_machine().cards)


def is_available() -> bool:
    return device_count() > 0


def is_initialized() -> bool:
    return True


def _lazy_init() -> None:
    """Without it, torch 2.10 takes the device for unused, and skips each synchronize."""


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def _is_in_bad_fork() -> bool:
    return False


def _generator(device: Device) -> torch.Generator:
    index = split(device)[1]
    return _machine().default_generator(-1 if index is None else index)


def manual_seed_all(seed: int) -> None:
    for index in range(device_count()):
        _generator(index).manual_seed(seed)


def get_rng_state(device: Device = None) -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    _generator(device).set_state(new_state)
