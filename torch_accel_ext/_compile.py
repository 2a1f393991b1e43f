"""The queries as dynamo traces them: they fold into constants, and leave no node.

A constant would go stale after a device switch. So the traced code also reads the current index
through a function that dynamo guards on, and the frame is compiled again when that changes.
"""

import operator
from typing import Any
from uuid import UUID

import torch

from . import _backends, _resolve
from ._backends import fake
from ._backends.base import TIMEOUT
from ._child import check_timeout
from ._errors import NoAcceleratorError, UnsupportedBackendError
from ._properties import TYPES, DeviceProperties
from ._torch_private import constant_when_compiled

# Dynamo turns an exception in a folded call into an internal error. These are passed out as
# values and raised in traced code, so that the user's `except` works.
_ERRORS = (NoAcceleratorError, UnsupportedBackendError, ValueError, TypeError)

_registrations = 0
# Dynamo guards on this too. It is a string because an int that changes would become symbolic.
_epoch = ""


class _Held:
    """Holds UUIDs and functions as attributes, for traced code to read like any other global.

    Dynamo cannot compare or print a UUID that a folded call returns, and torch 2.9 cannot format
    one that traced code has built.
    """


def _hold(key: str, value: object) -> str:
    if not hasattr(_Held, key):
        setattr(_Held, key, value)
    return key


def invalidate(*, for_good: bool = False) -> None:
    """Make compiled code ask again, because a backend has been replaced.

    Fakes count by their content, so that code compiled before or for an equal fake is reused.
    """
    global _epoch, _registrations
    _registrations += for_good
    _epoch = repr([_registrations, *((f.type, f.selected, f.devices) for f in fake.entered)])


def name(device: object = None) -> str:
    return properties(device).name


def uuid(device: object = None) -> UUID | None:
    return properties(device).uuid


def properties(device: object = None) -> DeviceProperties:
    device = _as_constant(device)
    reader, values = _result(_fold("properties", device, _epoch))
    if values is None:
        return getattr(_Held, reader)(device)  # type: ignore[no-any-return]
    if reader is not None:
        getattr(_Held, reader)()
    return _unpack(values)


def listing(*, timeout: float = TIMEOUT) -> list[DeviceProperties]:
    return [_unpack(values) for values in _result(_fold("listing", timeout, _epoch))]


def accelerator() -> torch.device | None:
    type_name = _result(_fold("accelerator", None, _epoch))
    return None if type_name is None else torch.device(type_name)


def is_accelerator(device: object) -> bool:
    return bool(_result(_fold("is_accelerator", _as_constant(device), _epoch)))


def _as_constant(device: Any) -> object:
    if isinstance(device, int) and not isinstance(device, bool):
        return operator.index(device)  # Makes a symbolic int concrete.
    if isinstance(device, torch.cuda.device):
        return "cuda" if device.idx == -1 else torch.device("cuda", operator.index(device.idx))
    return device


def _result(outcome: tuple[int | None, Any]) -> Any:
    error, value = outcome
    if error is not None:
        raise _ERRORS[error](value)
    return value


def _unpack(values: tuple[Any, ...]) -> DeviceProperties:
    type_name, index, name, uuid, *rest = values
    return DeviceProperties(
        torch.device(type_name) if index is None else torch.device(type_name, index),
        name,
        None if uuid is None else getattr(_Held, uuid),
        *rest,
    )


# What follows runs while dynamo traces, and is not traced itself.


@constant_when_compiled
def _fold(question: str, argument: Any, epoch: str) -> tuple[int | None, Any]:
    """The error's number and text, or None and the answer as plain constants."""
    try:
        if question == "properties":
            return None, _follow(argument)
        if question == "listing":
            check_timeout(argument)
            return None, tuple(map(_pack, _resolve.list_without_starting(argument)))
        if question == "accelerator":
            return None, getattr(_backends.accelerator(), "type", None)
        return None, _resolve.is_accelerator(argument)
    except _ERRORS as error:
        return next(i for i, kind in enumerate(_ERRORS) if isinstance(error, kind)), str(error)


def _follow(device: object) -> tuple[str | None, tuple[Any, ...] | None]:
    """The function to guard on and the answer, or else a function that breaks the graph."""
    found = _pack(_resolve.resolve(device))
    devices, index = _resolve.locate(device)
    if index is not None or devices.backend in fake.entered:  # The epoch has a fake's index.
        return None, found
    if devices.backend.dynamo_can_follow(devices.current_index):
        return _hold(f"reader_{id(devices.current_index)}", devices.current_index), found
    reason = "torch.compile cannot follow the current device of this type: pass an index"
    return _hold("eager", torch.compiler.disable(_resolve.resolve, reason=reason)), None


def _pack(found: DeviceProperties) -> tuple[Any, ...]:
    _, name, _, *rest = (getattr(found, field) for field in TYPES)
    uuid = found.uuid and _hold(f"uuid_{found.uuid.hex}", found.uuid)
    return found.device.type, found.device.index, name, uuid, *rest


invalidate()
