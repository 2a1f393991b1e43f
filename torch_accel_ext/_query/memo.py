"""Puts a memo in front of `resolve`, the extension's where there is one."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from sys import modules
from typing import TypeVar
from uuid import UUID

import torch

from .. import _native
from .._backends import accelerator, fake
from .._backends.xla import XLA_MODULE
from .._properties import DeviceProperties
from .._support.accelerator import torchs_accelerator
from .._support.marks import never_compiled
from . import epoch, ops, resolving
from .resolving import resolve

_Value = TypeVar("_Value")

name: Callable[..., str]
uuid: Callable[..., UUID | None]
properties: Callable[..., DeviceProperties]
listing: Callable[[float], list[DeviceProperties]]

# A process has one set of ops and may have one binary, however often the package is imported.
_shared = vars(torch.ops.torch_accel_ext)


def _binding_behind(function: Callable[[], _Value]) -> Callable[[], _Value]:
    """The binding that one of torch's functions wraps, which takes about half the time."""
    bindings: dict[object, str] = {
        torch.accelerator.current_accelerator: "_accelerator_getAccelerator",
        torch.accelerator.current_device_index: "_accelerator_getDeviceIndex",
        torch.cuda.current_device: "_cuda_getDevice",
    }
    return getattr(torch._C, bindings.get(function, ""), function)


def _python_memo(
    pick: Callable[[DeviceProperties], _Value], only_name: bool = False
) -> Callable[..., _Value]:
    """A part of `resolve`'s answer, remembered for as long as the accelerator stays the same."""
    read_accelerator = _binding_behind(torchs_accelerator)
    is_faked = bool(fake.entered)
    last: tuple[torch.device, Callable[[], int], dict[int, _Value]] | None = None

    def ask(device: object = None) -> _Value:
        nonlocal last
        if device is not None or is_faked:
            return pick(resolve(device, only_name))
        if last is not None:
            device_type, read_index, known = last
            if read_accelerator() == device_type and XLA_MODULE not in modules:
                index = read_index()
                if index in known:
                    return known[index]
        answer, devices = pick(resolve(None, only_name)), resolving.locate(None)[0]
        known = {index: pick(found) for index, found in devices.described.copy().items()}
        last = devices.type, _binding_behind(devices.current_index), known
        return answer

    return never_compiled(ask)


@never_compiled
def _answer(device: object, only_name: bool = False) -> tuple[object, ...]:
    """The extension's one callback. csrc/query/memo.h names the items."""
    found = resolve(device, only_name)
    # The memo follows the real accelerator and its guard, so it must not keep a fake's answer.
    key = found.device if resolving.is_kept(found) and not fake.entered else None
    is_current = resolving.split(device)[1] is None
    return found, found.name, found.uuid, found.uuid and str(found.uuid), key, is_current


def _listing_memo() -> Callable[[float], list[DeviceProperties]]:
    """The devices, remembered while the backend vouches for them. Do not change the list."""
    read_accelerator = _binding_behind(torchs_accelerator)
    last: tuple[torch.device | None, Callable[[], bool], list[DeviceProperties]] | None = None

    def ask(timeout: float) -> list[DeviceProperties]:
        nonlocal last
        if last is not None:
            device_type, holds, devices = last
            if read_accelerator() == device_type and XLA_MODULE not in modules and holds():
                return devices
        device_type = read_accelerator()
        watch = resolving.locate(None)[0].backend.watch_listing() if accelerator() else lambda: True
        devices = resolving.list_without_starting(timeout)
        last = watch and (device_type, watch, devices)
        return devices

    return never_compiled(ask)


@contextlib.contextmanager
def changing(*, for_good: bool = False) -> Iterator[None]:
    """Encloses a change of the backends, and drops all answers at its end."""
    global listing
    with epoch.changing(for_good=for_good):
        yield
        resolving.forget()
        listing = _listing_memo()
        _take_over()


def reset() -> None:
    with changing():
        pass


def _answer_in_python() -> None:
    global name, uuid, properties
    name = _python_memo(lambda found: found.name, only_name=True)
    uuid = _python_memo(lambda found: found.uuid)
    properties = _python_memo(lambda found: found)


def _take_over() -> None:
    """Have the ops ask this copy of the package, and the extension too if it has been loaded."""
    global name, uuid, properties
    _shared.get("accel_ext_give_way", _answer_in_python)()
    _shared["accel_ext_give_way"] = _answer_in_python
    _shared["accel_ext_have_ops_ask"](_answer)
    if extension := _native.extension:
        extension.reset(_answer)
        name = extension._accelerator_getDeviceName
        uuid = extension._accelerator_getDeviceUuid
        properties = extension._accelerator_getDeviceProperties
    else:
        _answer_in_python()


if "accel_ext_have_ops_ask" not in _shared:
    _shared["accel_ext_have_ops_ask"] = ops.define()

reset()
# A runtime may not survive a fork, and the backend must get the chance to say so.
if sys.platform != "win32":
    os.register_at_fork(after_in_child=reset)
