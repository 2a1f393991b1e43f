"""The queries as dynamo traces them: they fold into constants, and leave no node.

A constant would go stale after a device switch. So the traced code also reads the current index
through a function that dynamo guards on, and the frame is compiled again when that changes.
"""

import dataclasses
import itertools
import operator
from typing import Any
from uuid import UUID

import torch

from . import _resolve
from ._errors import NoAcceleratorError, UnsupportedBackendError
from ._properties import DeviceProperties
from ._torch_private import constant_when_compiled

# Dynamo turns an exception in a folded call into an internal error. These are passed out as
# values and raised in traced code, so that the user's `except` works.
_ERRORS = (NoAcceleratorError, UnsupportedBackendError, ValueError, TypeError)

_epochs = itertools.count(1)
# Dynamo guards on this too. It is a string because an int that changes would become symbolic.
_epoch = "0"


class _Held:
    """Holds UUIDs and functions as attributes, for traced code to read like any other global.

    Dynamo cannot compare or print a UUID that a folded call returns, and torch 2.9 cannot format
    one that traced code has built.
    """


def _hold(key: str, value: object) -> str:
    if not hasattr(_Held, key):
        setattr(_Held, key, value)
    return key


def invalidate() -> None:
    """Make compiled code ask again, because a backend has been replaced."""
    global _epoch
    _epoch = str(next(_epochs))


def name(device: object = None) -> str:
    return properties(device).name


def uuid(device: object = None) -> UUID | None:
    return properties(device).uuid


def properties(device: object = None) -> DeviceProperties:
    if isinstance(device, int) and not isinstance(device, bool):
        device = operator.index(device)  # Makes a symbolic int concrete.
    outcome, values = _fold(device, _epoch)
    if outcome == "error":
        raise _ERRORS[values[0]](values[1])
    if outcome == "break":
        return getattr(_Held, values)(device)  # type: ignore[no-any-return]
    reader, type_name, index, name, uuid, *rest = values
    if reader is not None:
        getattr(_Held, reader)()
    return DeviceProperties(
        torch.device(type_name) if index is None else torch.device(type_name, index),
        name,
        None if uuid is None else getattr(_Held, uuid),
        *rest,
    )


@constant_when_compiled
def _fold(device: object, epoch: str) -> tuple[str, Any]:
    """The answer, the error or the function that breaks the graph, as plain constants."""
    try:
        found = _resolve.resolve(device)
    except _ERRORS as error:
        kind = next(i for i, kind in enumerate(_ERRORS) if isinstance(error, kind))
        return "error", (kind, str(error))
    devices, index = _resolve.locate(device)
    reader = None
    if index is None:
        if not devices.backend.dynamo_can_follow(devices.current_index):
            reason = "torch.compile cannot follow the current device of this type: pass an index"
            return "break", _hold("eager", torch.compiler.disable(_resolve.resolve, reason=reason))
        reader = _hold(f"reader_{id(devices.current_index)}", devices.current_index)
    _, name, _, *rest = (getattr(found, field.name) for field in dataclasses.fields(found))
    uuid = found.uuid and _hold(f"uuid_{found.uuid.hex}", found.uuid)
    return "answer", (reader, found.device.type, found.device.index, name, uuid, *rest)
