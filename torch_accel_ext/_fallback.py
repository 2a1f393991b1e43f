"""The compiled core's cache and ops in Python, for where the extension cannot be built."""

import os
from uuid import UUID

import torch

from . import _dispatch
from ._dynamo_marks import never_compiled
from ._properties import DeviceProperties

_tables: dict[torch.device, dict[int, DeviceProperties]] = {}
os.register_at_fork(after_in_child=_tables.clear)


@never_compiled
def properties(device: object, /) -> DeviceProperties:
    device_type, index = _dispatch.parse(device)
    device_type = device_type or _dispatch.require_accelerator()
    table = _tables.setdefault(device_type, {})
    if index is None:
        index = _dispatch.current_index(device_type)
    if index not in table:
        table[index] = _dispatch.describe(device_type, index)
    return table[index]


def current_name() -> str:
    return properties(None).name


def name(device: object = None, /) -> str:
    return properties(device).name


def uuid(device: object, /) -> UUID | None:
    return properties(device).uuid


def forget(device_type: torch.device, /) -> None:
    _tables.pop(device_type, None)


def _uuid_text(device: object = None) -> str | None:
    found = uuid(device)
    return None if found is None else str(found)


# csrc/ops.cpp gives the reasons for these schemas.
_library = torch.library.Library("torch_accel_ext", "FRAGMENT")
for _schema, _kernel in [
    ("get_device_name(Any? device=None) -> str", name),
    ("get_device_uuid(Any? device=None) -> str?", _uuid_text),
]:
    _op = _library.define(_schema, alias_analysis="CONSERVATIVE")
    _library.impl(_op, _kernel, "CompositeImplicitAutograd")
