"""How the queries run while dynamo traces them: they fold into constants, and leave no node.

A constant would go stale after a device switch. So the traced code also reads the current index
through a function that dynamo guards on, and the frame is compiled again when that changes.
"""

import dataclasses
import itertools
import operator
from typing import Any

import torch

from . import _dispatch
from ._core import core
from ._dynamo_marks import constant_when_compiled
from ._errors import NoAcceleratorError, UnsupportedBackendError
from ._properties import DeviceProperties

# Dynamo turns an exception in a folded call into an internal error. These are passed out as
# values and raised in traced code, so that the user's `except` works.
_ERRORS = (NoAcceleratorError, UnsupportedBackendError, ValueError, TypeError)

_epochs = itertools.count(1)
# Dynamo guards on this too. It is a string because an int that changes would become symbolic.
_epoch = "0"


class _Uuids:
    """Holds each UUID as an attribute, for traced code to read like any other global.

    Dynamo cannot compare or print one that a folded call returns, and torch 2.9 cannot format
    one that traced code has built.
    """


def invalidate() -> None:
    """Make compiled code ask again, because a backend has been replaced."""
    global _epoch
    _epoch = str(next(_epochs))


def name(device: object = None, /) -> str:
    return properties(device).name


def properties(device: object) -> DeviceProperties:
    if isinstance(device, int) and not isinstance(device, bool):
        device = operator.index(device)  # Makes a symbolic int concrete.
    error, values = _fold(device, _epoch)
    if error is not None:
        raise _ERRORS[error](values)
    guard, type_name, index, name, uuid, *rest = values
    if guard == "accelerator":
        torch.accelerator.current_device_index()
    elif guard == "cuda":
        torch.cuda.current_device()
    elif guard == "xpu":
        torch.xpu.current_device()
    elif guard == "impossible":
        torch._dynamo.graph_break(
            msg=f"torch.compile cannot follow the current {type_name} device: pass an index"
        )
        return _ask_outside_the_graph(device)
    return DeviceProperties(
        torch.device(type_name) if index is None else torch.device(type_name, index),
        name,
        None if uuid is None else getattr(_Uuids, uuid),
        *rest,
    )


@torch._disable_dynamo
def _ask_outside_the_graph(device: object) -> DeviceProperties:
    return core.properties(device)


@constant_when_compiled
def _fold(device: object, epoch: str) -> tuple[int | None, Any]:
    """The answer, or the error, as plain constants."""
    try:
        found = core.properties(device)
    except _ERRORS as error:
        return next(i for i, kind in enumerate(_ERRORS) if isinstance(error, kind)), str(error)
    _, name, _, *rest = (getattr(found, field.name) for field in dataclasses.fields(found))
    guard = _guard_for(found.device) if _dispatch.parse(device)[1] is None else None
    uuid = None if found.uuid is None else f"uuid_{found.uuid.hex}"
    if uuid and not hasattr(_Uuids, uuid):
        setattr(_Uuids, uuid, found.uuid)
    return None, (guard, found.device.type, found.device.index, name, uuid, *rest)


def _guard_for(current: torch.device) -> str | None:
    """Which of the functions that dynamo guards on tells that this device is still current."""
    if current.type in ("cpu", "mps"):
        return None
    if torch.accelerator.current_accelerator() == torch.device(current.type):
        try:
            torch.accelerator.current_device_index()
        except (RuntimeError, ImportError):  # A plug-in without a guard or a module.
            return "impossible"
        return "accelerator"
    return current.type if current.type in ("cuda", "xpu") else "impossible"
