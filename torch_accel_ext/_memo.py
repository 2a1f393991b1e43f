"""Puts a memo in front of `resolve`, the extension's where there is one, and defines the ops."""

import os
import sys
from collections.abc import Callable
from sys import modules
from typing import TypeVar
from uuid import UUID

import torch

from . import _compile, _native, _resolve
from ._backends import fake
from ._backends.xla import XLA_MODULE
from ._properties import DeviceProperties
from ._resolve import resolve
from ._torch_private import binding_behind, never_compiled
from ._torchs_accelerator import torchs_accelerator

_Value = TypeVar("_Value")

name: Callable[..., str]
uuid: Callable[..., UUID | None]
properties: Callable[..., DeviceProperties]


def _python_memo(
    pick: Callable[[DeviceProperties], _Value], only_name: bool = False
) -> Callable[..., _Value]:
    """A part of `resolve`'s answer, remembered for as long as the accelerator stays the same."""
    read_accelerator = binding_behind(torchs_accelerator)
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
        answer, devices = pick(resolve(None, only_name)), _resolve.locate(None)[0]
        known = {index: pick(found) for index, found in devices.described.copy().items()}
        last = devices.type, binding_behind(devices.current_index), known
        return answer

    return never_compiled(ask)


@never_compiled
def _answer(device: object, only_name: bool = False) -> tuple[object, ...]:
    """The extension's one callback. csrc/memo.h names the items."""
    found = resolve(device, only_name)
    # The memo follows the real accelerator and its guard, so it must not keep a fake's answer.
    key = found.device if _resolve.is_kept(found) and not fake.entered else None
    is_current = _resolve.split(device)[1] is None
    return found, found.name, found.uuid, found.uuid and str(found.uuid), key, is_current


def reset() -> None:
    """Drop all answers, and take the extension into use if it has been loaded."""
    global name, uuid, properties
    _resolve.forget()
    _compile.invalidate()
    if extension := _native.extension:
        extension.reset(_answer)
        name = extension._accelerator_getDeviceName
        uuid = extension._accelerator_getDeviceUuid
        properties = extension._accelerator_getDeviceProperties
    else:
        name = _python_memo(lambda found: found.name, only_name=True)
        uuid = _python_memo(lambda found: found.uuid)
        properties = _python_memo(lambda found: found)


reset()
# A runtime may not survive a fork, and the backend must get the chance to say so.
if sys.platform != "win32":
    os.register_at_fork(after_in_child=reset)

if _native.extension:
    _native.extension.define_ops()
else:
    # csrc/ops.cpp gives the reasons for these schemas.
    _library = torch.library.Library("torch_accel_ext", "FRAGMENT")
    for _schema, _kernel in [
        ("get_device_name(Any? device=None) -> str", lambda device=None: name(device)),
        ("get_device_uuid(Any? device=None) -> str?", lambda device=None: _answer(device)[3]),
    ]:
        _op = _library.define(_schema, alias_analysis="CONSERVATIVE")
        _library.impl(_op, _kernel, "CompositeImplicitAutograd")
