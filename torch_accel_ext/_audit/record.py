"""What one rank says of itself. docs/audit.md describes the format."""

import contextlib
import itertools
import json
import operator
import os
import socket
import threading
import time
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import torch

from .. import _resolve
from .._backends import BUILT_IN, VISIBILITY_VARIABLES
from .._errors import DriverError, NoAcceleratorError
from .._text import clean, shorten
from .deadline import TOO_LATE, Deadline, call_in_time

Record: TypeAlias = dict[str, Any]

_NONE = type(None)


class OwnRecord:
    """This rank's record. Until the device has answered, it says that the device has not.

    So a rank whose driver hangs can still take part, and is not taken for missing.
    """

    def __init__(self, rank: int, local_rank: int | None) -> None:
        self.is_final = threading.Event()
        self.value: Record = {
            "rank": rank,
            "local_rank": local_rank,
            "host": socket.gethostname(),
            "machine_id": _boot_id(),
            "pid": os.getpid(),
            "status": "failed",
            "error": f"TimeoutError: {TOO_LATE}",
            "device": None,
            "device_passed": False,
            "torch_version": str(torch.__version__),
            "runtime_version": ", ".join(filter(None, (k.runtime_version() for k in BUILT_IN)))
            or None,
            "driver_version": None,
            "masks": {
                name: os.environ[name] for name in VISIBILITY_VARIABLES if name in os.environ
            },
        }
        # Tells this call from any other.
        host = urllib.parse.quote(clean(str(self.value["host"])), safe="")
        self.signature = f"{host}@{os.getpid()}@{os.urandom(3).hex()}"

    def complete(self, ask: Callable[[], Record]) -> None:
        """Never raises for a device's sake: the other ranks are waiting for this record."""
        try:
            news = {"status": "ok", "error": None, **ask()}
        except NoAcceleratorError as error:
            status = "failed" if isinstance(error, DriverError) else "no_accelerator"
            news = {"status": status, "error": shorten(error, 500)}
        except Exception as error:
            news = {"error": shorten(f"{type(error).__name__}: {error}", 500)}
        self.value = {**self.value, **news}
        self.is_final.set()

    def describe(self, device: object, deadline: Deadline) -> Record:
        """Only this thread knows its current device. What is apt to hang runs in another."""
        self.value = {**self.value, "device_passed": device is not None}
        devices, index = _resolve.locate(device)
        if not devices.described:
            seconds = max(deadline.cutoff - time.monotonic(), 0.1)
            call_in_time(lambda: devices.backend.start_driver(seconds + 1), seconds)
        if index is None:
            index = devices.current_index()
        else:
            # A plug-in may set up the thread that starts it. An error that matters recurs below.
            with contextlib.suppress(Exception):
                devices.backend.start()

        def ask() -> Record:
            found = devices.describe(index)
            version = devices.backend.driver_version(found.device.index or 0)
            return {"device": found.to_dict(), "driver_version": version}

        if index in devices.described:
            return ask()
        try:
            return call_in_time(ask, deadline.cutoff - time.monotonic())
        except TimeoutError:
            raise
        except Exception:
            return ask()  # Some plug-ins answer only in the thread that started them.


def _boot_id() -> str | None:
    """The same in all containers on a machine, and different on machines with one name."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text("ascii", "replace").strip() or None
    return None


class _Shape:
    """Checks the types of a dict's values, fast enough for 100,000 records."""

    def __init__(self, required: dict[str, tuple[type, ...]], later: dict[str, type]) -> None:
        """`later` has the keys that an older release leaves out."""
        self._required = operator.itemgetter(*required)
        self._later = tuple(later)
        options = [*required.values(), *((kind, _NONE) for kind in later.values())]
        self._signatures = set(itertools.product(*options))

    def fits(self, value: Any) -> bool:
        try:
            values = *self._required(value), *map(value.get, self._later)
        except (KeyError, TypeError):
            return False
        return tuple(map(type, values)) in self._signatures


_RECORD = _Shape(
    {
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
    },
    {"machine_id": str, "driver_version": str},
)
_DEVICE = _Shape(
    {
        "device": (str,),
        "name": (str,),
        "uuid": (str, _NONE),
        "vendor_id": (str, _NONE),
        "pci_bus_id": (str, _NONE),
        "total_memory": (int, _NONE),
    },
    {"architecture": str, "vendor": str, "compute_units": int, "is_integrated": bool},
)


def is_sound(record: Any) -> bool:
    """Whether the judge can rely on every value that it reads."""
    if not _RECORD.fits(record):
        return False
    if record["status"] == "ok":
        return _DEVICE.fits(record["device"])
    return record["status"] in ("no_accelerator", "failed") and record["device"] is None


def decode(rank: int, raw: bytes) -> Record | None:
    """The record that a rank stored, or None if it is malformed."""
    try:
        record: Record = json.loads(raw.decode())
    except (ValueError, RecursionError):
        return None
    return record if is_sound(record) and record["rank"] == rank else None
