"""The slow path of a query: checks the argument and asks the backend.

The compiled core and `_fallback` both call it when their cache has no answer. A device type is
passed around as a `torch.device` without an index.
"""

import contextlib
import dataclasses
import functools
import numbers
import re

import torch

from . import _backends
from ._backends import xla
from ._backends.base import Backend
from ._backends.registered import RegisteredBackend
from ._dynamo_marks import never_compiled
from ._errors import NoAcceleratorError
from ._native import HAVE_NATIVE, native
from ._properties import DeviceProperties
from ._text import clean

SURVEY_TIMEOUT = 60.0
# c10 keeps an index in eight signed bits, and wraps a larger one around to a valid device.
MAX_DEVICES = 127
_XLA = torch.device("xla")

Query = tuple[torch.device | None, int | None]


def privateuse1_name() -> str:
    return torch._C._get_privateuse1_backend_name()


@never_compiled
def accelerator() -> torch.device | None:
    """Torch's accelerator, or XLA where that ranks higher. Starts no runtime."""
    own = torch.accelerator.current_accelerator()
    plugin = xla.plugin()
    if plugin is None or (own and own.type in (privateuse1_name(), "mtia", "xla")):
        return own
    # torch_xla falls back to its CPU plugin, which is no reason to overlook a real GPU.
    if own and plugin in ("CPU", "") and _backends.built_in(own).survey_count(SURVEY_TIMEOUT):
        return own
    return _XLA


@never_compiled
def require_accelerator() -> torch.device:
    if found := accelerator():
        return found
    raise NoAcceleratorError(
        f"there is no accelerator: torch {torch.__version__} was built without one, "
        "and no plug-in has been imported"
    )


@never_compiled
def parse(device: object) -> Query:
    """`split`, with an index that c10 can hold."""
    device_type, index = split(device)
    if index is not None and not 0 <= index < MAX_DEVICES:
        raise _out_of_any_range(device_type, index)
    return device_type, index


@never_compiled
def split(device: object) -> Query:
    """A device argument's type and index. None in either place means the current one."""
    if device is None:
        return None, None
    if isinstance(device, str):
        return _parse_string(device)
    if isinstance(device, torch.device):
        return torch.device(device.type), device.index
    if isinstance(device, numbers.Integral) and not isinstance(device, bool):
        return None, int(device)
    raise TypeError(
        f"device must be None, an int, a str or a torch.device, not {type(device).__name__}"
    )


@functools.lru_cache(maxsize=256)
def _parse_string(text: str) -> Query:
    # Not left to torch, which reads "cuda:256" as "cuda:0".
    if match := re.fullmatch(r"([^:]+)(?::(0|-?[1-9][0-9]{0,99}))?", text):
        with contextlib.suppress(RuntimeError, UnicodeError):
            return torch.device(match[1]), None if match[2] is None else int(match[2])
    raise ValueError(
        f"{text!r} is not a device: expected 'TYPE' or 'TYPE:INDEX', "
        f"where TYPE is one of {_backends.present_types()}"
    )


def backend_for(device_type: torch.device) -> Backend:
    if backend := _backends.find(device_type):
        return backend
    raise ValueError(
        f"this process has no {device_type.type!r} backend: "
        f"the device types are {_backends.present_types()}"
    )


@never_compiled
def start(device_type: torch.device) -> None:
    backend_for(device_type).start()


@never_compiled
def current_index(device_type: torch.device) -> int:
    backend = backend_for(device_type)
    backend.start()
    return backend.current_index()


@never_compiled
def describe(device_type: torch.device, index: int) -> DeviceProperties:
    if not 0 <= index < MAX_DEVICES:
        raise _out_of_any_range(device_type, index)
    backend = backend_for(device_type)
    count = backend.count()
    if count is not None and index >= count:
        raise _out_of_range(index, backend.type, count)
    properties = backend.describe(index)
    if HAVE_NATIVE and not isinstance(backend, RegisteredBackend):
        name = clean(native.guard_device_name(backend.device(index)))
        properties = dataclasses.replace(properties, name=name or properties.name)
    return _finish(backend, index, properties)


@never_compiled
def survey(timeout: float) -> list[DeviceProperties]:
    """Every device of the current accelerator, without starting its runtime here."""
    device_type = accelerator()
    if device_type is None:
        return []
    backend = backend_for(device_type)
    found = backend.survey(timeout)
    if found is None:
        found = backend.describe_all()
    return [_finish(backend, index, properties) for index, properties in enumerate(found)]


def _finish(backend: Backend, index: int, properties: DeviceProperties) -> DeviceProperties:
    name = clean(properties.name) or clean(properties.architecture or "")
    if not name:
        raise backend.unsupported(f"cannot name device {index}")
    return dataclasses.replace(properties, device=backend.device(index), name=name)


def _out_of_range(index: int, type_name: str, count: int) -> ValueError:
    valid = "the only valid index is 0" if count == 1 else f"valid indices are 0 to {count - 1}"
    return ValueError(f"device index {index} is out of range for {type_name!r}: {valid}")


def _out_of_any_range(device_type: torch.device | None, index: int) -> ValueError:
    """Such an index is wrong on any machine, so it is a ValueError even without a device."""
    with contextlib.suppress(NoAcceleratorError):
        backend = backend_for(device_type or require_accelerator())
        if count := backend.count():
            return _out_of_range(index, backend.type, min(count, MAX_DEVICES))
    return ValueError(f"device index {index} is out of range: it must be 0 to {MAX_DEVICES - 1}")
