"""What the stand-ins for the bindings in torch._C have in common."""

import functools
import re
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ... import _native
from ..._support.marks import never_compiled
from ..patching.patches import ABSENT, Patches
from ..runtime import refusals
from ..runtime.machine import Machine
from . import graphs, streams
from .properties import TorchProperties

Functions = dict[str, Callable[..., Any]]


def nothing(*arguments: object, **options: object) -> None:
    pass


def idle(names: str) -> Functions:
    return dict.fromkeys(names.split(), nothing)


def _distinct(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo knows each binding by its identity, and only if it is a plain function."""

    def binding(*arguments: object, **options: object) -> object:
        return function(*arguments, **options)

    return never_compiled(binding)


def bind(patches: Patches, prefix: str, functions: Functions) -> None:
    patches.set(torch._C, **{prefix + name: _distinct(f) for name, f in functions.items()})


@functools.cache
def _declared(device_type: str) -> set[str]:
    """The bindings of a wheel that is built for the type, by torch's stub and Python."""
    folder = Path(torch.__file__).parent
    stub = (folder / "_C/__init__.pyi").read_text("utf-8")
    code = "".join(path.read_text("utf-8") for path in (folder / device_type).glob("*.py"))
    name = rf"(_{device_type}_\w+)\("
    return {*re.findall(rf"\ndef {name}", stub), *re.findall(rf"_C\.{name}", code)}


def refuse_all(
    patches: Patches, device_type: str, on_purpose: Mapping[str, str], kept: str = "(?!)"
) -> None:
    """So that a binding without a stand-in neither reaches the driver nor goes missing.

    `on_purpose` has the bindings of each feature that needs a real device. Any other is a gap.
    `kept` is a pattern for those that only keep a setting, and so stay where the wheel has them.
    """
    prefix = f"_{device_type}_"
    features = {prefix + n: feature for feature, names in on_purpose.items() for n in names.split()}
    for name in {*_declared(device_type), *(n for n in vars(torch._C) if n.startswith(prefix))}:
        real, feature = getattr(torch._C, name, None), features.get(name)
        if re.search(kept, name):
            feature = "the settings of the vendor's libraries"
        if not (real and re.search(kept, name)) and not isinstance(real, type):
            thing = f"torch._C.{name}"
            refuse = (
                refusals.refuser(feature, f"The call was {thing}")
                if feature
                else refusals.gap(thing)
            )
            patches.set(torch._C, **{name: refuse})


def hide_all(patches: Patches) -> None:
    """Makes torch a build without any of the three types, in which none has started."""
    patches.set(torch._C, _has_cuda=False, _has_xpu=False, _has_mps=False)
    patches.set(torch._C, _cuda_getDeviceCount=ABSENT, _mps_is_available=lambda: False)
    patches.set(torch.mps, _default_mps_generator=None)
    for module in (torch.cuda, torch.xpu):
        patches.set(
            module,
            _initialized=False,
            _initialization_lock=threading.Lock(),
            _queued_calls=[],
            _lazy_seed_tracker=torch._utils._LazySeedTracker(),
            _cached_device_count=None,
            _is_in_bad_fork=lambda: False,
            default_generators=(),
        )


class Runtime:
    """What the bindings of all types have in common. As there, most calls start the runtime."""

    def __init__(self, machine: Machine) -> None:
        self.machine, self.module = machine, getattr(torch, machine.type)

    def started(self) -> Machine:
        vars(self.module).get("_lazy_init", nothing)()
        return self.machine

    def exchange_device(self, index: int) -> int:
        if index < 0:
            return -1
        earlier = self.started().get_device()
        self.machine.set_device(index)
        return earlier

    def stream_ids(self, index: int, is_default: bool = False) -> tuple[int, int, int]:
        index = self.started().device(index).index
        stream_id = 0 if is_default else self.machine.get_stream(index)
        return stream_id, index, streams.number(self.machine.type)

    def stream(self, index: int) -> torch.Stream:
        kind = torch.Stream if _native.extension else streams.StreamBase
        names = "stream_id", "device_index", "device_type"
        return kind(**dict(zip(names, self.stream_ids(index), strict=True)))

    def set_stream(self, stream_id: int, device_index: int, device_type: int) -> None:
        self.started().set_stream(device_index, stream_id)

    def count(self) -> int:
        self.machine.touch()
        return len(self.machine.cards)

    def start(self) -> None:
        if not self.count():
            raise RuntimeError(f"No {self.machine.type.upper()} GPUs are available")
        indices = range(self.count())
        self.module.default_generators = tuple(map(self.machine.default_generator, indices))

    def properties(self, index: int) -> TorchProperties:
        machine = self.machine
        card = machine.card(index)
        return TorchProperties(card, machine.type, machine.vendor)

    def statistics(self, index: int) -> dict[str, Any]:
        if index not in range(len(self.machine.cards)):
            raise RuntimeError(f"Invalid device argument {index}: did you call init?")
        return self.machine.statistics(index)


def show_gpu(patches: Patches, machine: Machine, architectures: str | None) -> Runtime:
    """The part of torch.cuda that torch.xpu mirrors."""
    runtime, prefix = Runtime(machine), f"_{machine.type}_"
    own = " ".join(sorted({card.architecture or "" for card in machine.cards.installed} - {""}))
    functions: Functions = {
        "init": runtime.start,
        "getDeviceCount": runtime.count,
        "isInBadFork": machine.is_in_bad_fork,
        "getArchFlags": lambda: architectures or own,
        "getDevice": lambda: runtime.started().get_device(),
        "setDevice": lambda index: runtime.started().set_device(index),
        "exchangeDevice": runtime.exchange_device,
        "maybeExchangeDevice": runtime.exchange_device,
        "canDeviceAccessPeer": lambda one, other: one != other,
        "synchronize": machine.synchronize,
        "sleep": nothing,
        "getCurrentStream": runtime.stream_ids,
        "getCurrentRawStream": machine.get_stream,
        "setStream": runtime.set_stream,
        "isCurrentStreamCapturing": machine.is_capturing,
        "memoryStats": runtime.statistics,
        "resetPeakMemoryStats": machine.reset_peaks,
        "resetAccumulatedMemoryStats": machine.reset_totals,
        "emptyCache": machine.empty_cache,
        "setMemoryFraction": machine.set_fraction,
        "getMemoryFraction": lambda index: machine.fractions[machine.device(index).index],
    }
    bind(patches, prefix, functions)
    patches.set(torch._C, **{f"_has_{machine.type}": True})
    patches.set(  # The module took its own references at import.
        runtime.module,
        _is_in_bad_fork=getattr(torch._C, f"{prefix}isInBadFork"),
        _exchange_device=getattr(torch._C, f"{prefix}exchangeDevice"),
        _maybe_exchange_device=getattr(torch._C, f"{prefix}maybeExchangeDevice"),
        _get_device_properties=runtime.properties,
    )
    streams.install(patches, machine.type)
    graphs.install(patches, machine.type)
    if pool := getattr(runtime.module, "MemPool", None):
        patches.set(pool, __init__=refusals.refuser("memory pools"))
    return runtime
