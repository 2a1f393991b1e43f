"""Lets a machine's devices hold tensors, for both `fake_devices` and `simulate`."""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any

import torch

from ... import _native
from ..._support.releases import RELEASE
from . import refusals
from .machine import NativeMachine
from .operators import kernels, routing
from .patches import Patches

# The last of a type has that type's tensors.
machines: list[NativeMachine] = []
_shared = Patches()


def hold(patches: Patches, machine: NativeMachine, is_built: bool) -> None:
    def add_libraries() -> None:
        found = routing.of_libraries(machine.type, is_built)
        _native.extension.fake_add_kernels(device_type, found)

    def load_library(path: str) -> None:
        load(path)
        add_libraries()

    device_type = torch.device(machine.type)
    load: Callable[[str], None] = torch.ops.load_library
    if not machines:
        _install_shared()
    machines.append(machine)
    patches.callback(_release, machine)
    _native.extension.fake_add_kernels(device_type, routing.of_aten(machine.type))
    add_libraries()
    patches.set(torch.ops, load_library=load_library)
    kernels.install(patches, machine.type)


def _release(machine: NativeMachine) -> None:
    machines.remove(machine)
    if not machines:
        _shared.close()


def _find(device: Any) -> NativeMachine | None:
    device_type = None if device is None else torch.device(device).type
    return next((m for m in reversed(machines) if m.type == device_type), None)


def _report(matter: str, device: torch.device, op: str, detail: str) -> None:
    refusals.report(None if matter == "no machine" else _find(device), matter, device, op, detail)


def _install_shared() -> None:
    _native.extension.fake_report_to(_report)
    _shared.set(torch.autograd.Variable, _execution_engine=_Engine())
    _shared.enter_context(torch.autograd.set_multithreading_enabled(False))  # For TorchScript.
    _serve_storages()
    if RELEASE < (2, 7):
        _shared.set(torch, Generator=_Generator)


class _Engine(torch._C._ImperativeEngine):
    """Runs each backward on the calling thread.

    Autograd starts its threads once, at the first backward, with one for each device. They would
    not fit a later machine, and no fork could use autograd again.
    """

    def run_backward(self, *arguments: Any, **options: Any) -> Any:
        _start_autograd_for_the_real_machine()
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return super().run_backward(*arguments, **options)
        except RuntimeError as error:
            if "opt_ready_stream" not in str(error):  # An internal assertion of torch's.
                raise
            raise RuntimeError(
                "autograd serves one type of accelerator, and simulate() or a plug-in has taken "
                "that place for good. Use these fake devices in another process"
            ) from None


@functools.cache
def _start_autograd_for_the_real_machine() -> None:
    def start() -> None:
        _native.extension.fake_show_real_count()
        one = torch.ones((), device="cpu", requires_grad=True)
        run = torch._C._ImperativeEngine().run_backward
        run((one.clone(),), (one,), False, False, (), allow_unreachable=True, accumulate_grad=True)

    with concurrent.futures.ThreadPoolExecutor() as pool:  # A new thread has none of our modes.
        pool.submit(start).result()


def _serve_storages() -> None:
    """torch's own code for these goes to the vendor's runtime, if the wheel has it at all."""
    base: Any = torch._C.StorageBase

    def new(cls: type, *content: Any, **options: Any) -> Any:
        if not _find(options.get("device")):
            return base.__new__(cls, *content, **options)
        is_size = not content or isinstance(content[0], int)
        make: Callable[..., torch.Tensor] = torch.empty if is_size else torch.tensor
        with torch._C._DisableTorchDispatch():
            return make(*content or [0], dtype=torch.uint8, **options).untyped_storage()

    def resize_(storage: torch.UntypedStorage, size: int) -> Any:
        if not _find(storage.device):
            return base.resize_(storage, size)
        _native.extension.fake_resize(storage._cdata, size)
        return storage

    _shared.set(torch.UntypedStorage, __new__=staticmethod(new), resize_=resize_)


class _AnyGenerator(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class _Generator(metaclass=_AnyGenerator):
    """torch 2.6 does not ask the backend for a new generator."""

    def __new__(cls, device: Any = "cpu") -> Any:
        if _find(device):
            return _native.extension.fake_generator(torch.device(device), False)
        return torch._C.Generator(device)
