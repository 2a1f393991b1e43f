"""Any backend with a device module: PrivateUse1 plug-ins, HPU, MTIA, and the base of the rest."""

import contextlib
import os
import sys
from collections.abc import Mapping
from typing import Any
from uuid import UUID

import torch

from .._errors import NoAcceleratorError
from .._native import HAVE_NATIVE, native
from .._properties import DeviceProperties, canonical_pci_address, from_dict
from .._text import clean
from . import probe
from .base import Backend

_started: set[str] = set()
# A type stands here once for each thread that is starting it.
_starting: list[str] = []
# Torch holds a lock while it starts a backend. A child forked just then would wait for ever.
_forked_while_starting: set[str] = set()


def _after_fork() -> None:
    _forked_while_starting.update(_starting)
    _started.clear()


os.register_at_fork(after_in_child=_after_fork)


class ModuleBackend(Backend):
    """Asks `torch.<type>`, whose functions differ from vendor to vendor and may be missing."""

    @property
    def module(self) -> Any:
        return getattr(torch, self.type, None)

    def _call(self, function: str, default: Any = None) -> Any:
        return getattr(self.module, function, lambda: default)()

    def _is_torchs_accelerator(self) -> bool:
        return torch.accelerator.current_accelerator() == torch.device(self.type)

    def is_present(self) -> bool:
        return self._is_torchs_accelerator() or bool(
            self._call("_is_compiled", hasattr(self.module, "device_count"))
        )

    def why_empty(self) -> NoAcceleratorError:
        return NoAcceleratorError(f"the {self.type!r} backend has no driver or no visible device")

    def start(self) -> None:
        if self.type in _started:
            return
        if self.was_forked_while_starting():
            raise self._bad_fork()
        _starting.append(self.type)
        try:
            if not self._call("is_available", True):
                raise self.why_empty()
            if self._call("_is_in_bad_fork"):
                raise self._bad_fork()
            self._initialize()
            if self._count() == 0:
                raise self.why_empty()
            _started.add(self.type)
        finally:
            _starting.remove(self.type)

    def _initialize(self) -> None:
        self._call("_lazy_init" if hasattr(self.module, "_lazy_init") else "init")

    def was_forked_while_starting(self) -> bool:
        return self.type in _forked_while_starting

    def _bad_fork(self) -> RuntimeError:
        return RuntimeError(
            f"{self.type!r} cannot be used in this process, which was forked after it started. "
            "Use list_devices(), which works on both sides of a fork, or the 'spawn' start method"
        )

    def current_index(self) -> int:
        if self._is_torchs_accelerator():
            with contextlib.suppress(RuntimeError, ImportError):  # It has no guard, or no module.
                return max(torch.accelerator.current_device_index(), 0)
        return int(self._call("current_device", 0))

    def _count(self) -> int | None:
        if hasattr(self.module, "device_count"):
            return int(self.module.device_count())
        return native.guard_device_count(torch.device(self.type)) if HAVE_NATIVE else None

    def count(self) -> int | None:
        self.start()
        return self._count()

    def survey_count(self, timeout: float) -> int | None:
        return self._count()

    def describe(self, index: int) -> DeviceProperties:
        get_name = getattr(self.module, "get_device_name", None)
        found = None
        if hasattr(self.module, "get_device_properties"):
            try:
                found = self.module.get_device_properties(index)
            except Exception:
                # torch_tpu raises on a chip that it can still name.
                if get_name is None:
                    raise
        if isinstance(found, DeviceProperties):
            return found
        name = clean(field(found, "name", str) or field(found, "name", bytes) or "")
        if not name and get_name:
            name = clean(get_name(index) or "")
        return DeviceProperties(
            device=self.device(index),
            name=name,
            uuid=read_uuid(field(found, "uuid", object)),
            pci_bus_id=canonical_pci_address(field(found, "pci_bus_id", str) or ""),
            total_memory=field(found, "total_memory", int) or None,
            architecture=field(found, "architecture", str) or None,
        )

    def needs_start(self) -> bool:
        """Whether there is any sign of a runtime that a query would start."""
        signs = ("_lazy_init", "init", "is_initialized")
        return self.type == "tpu" or any(hasattr(self.module, name) for name in signs)

    def survey(self, timeout: float) -> list[DeviceProperties] | None:
        if self.type in _started or self._call("is_initialized") or not self.needs_start():
            return None
        if self.type == "tpu":
            raise self.must_start_here("a child process would take the TPU from the job")
        # The "module" may also be a class or an instance.
        source = getattr(self.module, "__module__", None) or self.module.__name__
        if source == "__main__" or getattr(sys.modules.get(source), "__spec__", None) is None:
            raise self.must_start_here("a child process cannot import their device module")
        arguments = ["-m", f"{__package__}.module_probe", self.type, source]
        env = {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "TORCH_ACCEL_EXT_NATIVE": "off",
        }
        records = probe.ask(self.type, arguments, timeout, env)
        if records is None:
            raise self.must_start_here(f"importing {source!r} does not set them up in a child")
        return [from_dict(record) for record in records]


def field(properties: object, name: str, expected: type) -> Any:
    """A field of a vendor's object or dict, if it is there and of the expected type."""
    if isinstance(properties, Mapping):
        value = properties.get(name)
    else:
        value = getattr(properties, name, None)
    return value if isinstance(value, expected) and not isinstance(value, bool) else None


def read_uuid(value: object) -> UUID | None:
    """A UUID from bytes or from anything that prints as one. All zeros mean none."""
    try:
        found = UUID(bytes=value) if isinstance(value, bytes) else UUID(str(value).strip())
    except ValueError:
        return None
    return found if found.int else None
