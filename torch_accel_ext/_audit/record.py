"""What one rank says of itself. docs/audit.md describes the format."""

import contextlib
import json
import os
import socket
import time
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch

from .. import _resolve
from .._api import Device
from .._backends import BUILT_IN, VISIBILITY_VARIABLES
from .._errors import DriverError, NoAcceleratorError
from .._properties import DeviceProperties
from .._text import shorten
from .deadline import Deadline, call_in_time

Record: TypeAlias = dict[str, Any]

_NONE = type(None)
_FIELDS = {
    "rank": (int,),
    "local_rank": (int, _NONE),
    "host": (str,),
    "pid": (int,),
    "status": (str,),
    "error": (str, _NONE),
    "device": (dict, _NONE),
    "device_passed": (bool,),
    "torch_version": (str,),
    "runtime_version": (str, _NONE),
    "masks": (dict,),
}
_DEVICE_FIELDS = {
    "device": (str,),
    "name": (str,),
    "uuid": (str, _NONE),
    "vendor_id": (str, _NONE),
    "pci_bus_id": (str, _NONE),
    "total_memory": (int, _NONE),
}


def local_rank() -> int | None:
    text = os.environ.get("LOCAL_RANK", "")
    return int(text) if text.isdecimal() else None


def describe_rank(rank: int, device: Device, deadline: Deadline) -> Record:
    """Never raises for a device's sake: the other ranks are waiting for this record."""
    properties, status, message = None, "ok", None
    try:
        properties = _ask_in_time(device, deadline).to_dict()
    except NoAcceleratorError as error:
        status = "failed" if isinstance(error, DriverError) else "no_accelerator"
        message = shorten(error, 500)
    except Exception as error:
        status, message = "failed", shorten(f"{type(error).__name__}: {error}", 500)
    return {
        "rank": rank,
        "local_rank": local_rank(),
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "status": status,
        "error": message,
        "device": properties,
        "device_passed": device is not None,
        "torch_version": str(torch.__version__),
        "runtime_version": ", ".join(filter(None, (k.runtime_version() for k in BUILT_IN))) or None,
        "masks": {name: os.environ[name] for name in VISIBILITY_VARIABLES if name in os.environ},
    }


def _ask_in_time(device: Device, deadline: Deadline) -> DeviceProperties:
    """Only this thread knows its current device. What is apt to hang runs in another."""
    devices, index = _resolve.locate(device)
    seconds = max(deadline.cutoff - time.monotonic(), 0.1)
    call_in_time(lambda: devices.backend.start_driver(seconds + 1), seconds)
    if index is None:
        index = devices.current_index()
    else:
        # A plug-in may set up the thread that starts it. An error that matters recurs below.
        with contextlib.suppress(Exception):
            devices.backend.start()
    try:
        return call_in_time(lambda: devices.describe(index), deadline.cutoff - time.monotonic())
    except TimeoutError:
        raise
    except Exception:
        return devices.describe(index)  # Some plug-ins answer only in the thread that started them.


def decode(rank: int, raw: bytes) -> Record | None:
    """The record that a rank stored, or None if it is malformed."""
    try:
        record = json.loads(raw)
    except (ValueError, RecursionError):
        return None
    if not _has(record, _FIELDS) or record["rank"] != rank:
        return None
    if record["status"] == "ok":
        is_sound = _has(record["device"], _DEVICE_FIELDS)
    else:
        is_sound = record["status"] in ("no_accelerator", "failed") and record["device"] is None
    return record if is_sound else None


def _has(value: object, fields: Mapping[str, tuple[type, ...]]) -> bool:
    return isinstance(value, dict) and all(
        type(value.get(name, ...)) in types for name, types in fields.items()
    )
