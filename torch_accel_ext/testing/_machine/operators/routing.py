"""Decides how each operator runs on a fake device. csrc/fake/fake.h describes the ways.

Which devices an operator accepts, and whether a card has it at all, is read from the
native_functions.yaml that each wheel of torch ships. So it is right for every release.
"""

import enum
import functools
import importlib.resources
import re
from collections.abc import Iterator, Sequence

import torch

from . import dtypes

Way = enum.IntEnum(
    "Way", "SAME_DEVICE OR_SCALARS ANYWHERE DIRECT COMPOSITE CPU_ONLY REFUSED", start=0
)
# The operator, its overload, the CPU's dispatch key, the way, and the watched and widened dtypes.
Kernel = tuple[str, str, str, int, Sequence[str], Sequence[str]]

_SPECIAL = {
    # These have no CPU kernel of their own, but one for all devices that picks by the type.
    "copy_": Way.ANYWHERE,
    "convolution": Way.SAME_DEVICE,
    "_convolution": Way.SAME_DEVICE,
    "convolution_backward": Way.SAME_DEVICE,
    **dict.fromkeys(("ldexp.Tensor", "ldexp.out", "ldexp_"), Way.OR_SCALARS),
    # It takes no generator, and must draw from the card's.
    "native_dropout": Way.DIRECT,
    # These move their second tensor, or do not compute with it.
    **dict.fromkeys(("bernoulli_.Tensor", "fill_.Tensor", "is_set_to"), Way.ANYWHERE),
    # A nested tensor keeps its shapes on the CPU.
    "_nested_from_padded": Way.ANYWHERE,
    "_nested_view_from_buffer": Way.DIRECT,
    "_nested_tensor_size": Way.DIRECT,
    "_nested_tensor_strides": Way.DIRECT,
    "_nested_tensor_storage_offsets": Way.DIRECT,
}


def _having(key: str) -> set[str]:
    return set(torch._C._dispatch_get_registrations_for_dispatch_key(key))


def _kernel(device_type: str, name: str, way: Way, key: str = "CPU") -> Kernel:
    op, _, overload = name.partition(".")
    own = op.removeprefix("aten::")
    watched, widened = dtypes.watched(device_type, own), dtypes.widened(own, overload)
    return op, overload, key, int(way), watched, widened


def dispatch_key(device_type: str) -> str:
    return torch._C._dispatch_key_for_device(device_type)


@functools.cache
def _declarations() -> dict[str, str]:
    path = importlib.resources.files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    entries = re.sub("#.*", "", path.read_text("utf-8")).split("\n- func: ")[1:]
    return {"aten::" + entry.partition("(")[0]: entry for entry in entries}


@functools.cache
def of_aten(device_type: str) -> list[Kernel]:
    """The first call comes before we have any kernel, so that it sees the wheel's own."""
    return [_kernel(device_type, *choice) for choice in _choose(dispatch_key(device_type))]


def _choose(key: str) -> Iterator[tuple[str, Way, str]]:
    cpu, nested, real = _having("CPU"), _having("NestedTensorCPU"), _having(key)
    for name, entry in _declarations().items():
        if name.removeprefix("aten::") in _SPECIAL:
            way = _SPECIAL[name.removeprefix("aten::")]
        elif "-> Tensor(a)" in entry and not (key == "MPS" and "_mps" in entry):  # A view.
            way = Way.DIRECT
        else:
            way = Way.OR_SCALARS if "device_check: NoCheck" in entry else Way.SAME_DEVICE
        if name in nested:
            yield name, way, "NestedTensorCPU"

        is_composite = "Composite" in entry
        is_on_card = " CUDA" in entry or "structured_delegate" in entry or "ufunc_" in entry
        if name in cpu:
            yield name, way if is_on_card or is_composite or key != "CUDA" else Way.CPU_ONLY, "CPU"
        elif "CompositeImplicit" in entry and name in real:
            yield from ((name, Way.COMPOSITE, layer) for layer in ("CPU", "AutogradCPU"))
        elif "CompositeExplicit" in entry and name.removeprefix("aten::") in _SPECIAL:
            yield name, way, "CPU"
        elif "CompositeExplicit" in entry and name in real:
            yield name, Way.DIRECT, "CPU"
        elif name in real or (is_on_card and not is_composite):
            yield name, Way.REFUSED, "CPU"
    for kind in ("SparseCPU", "SparseCsrCPU", "QuantizedCPU"):
        yield from ((name, Way.REFUSED, kind) for name in _having(kind))


def of_libraries(device_type: str, is_built: bool) -> list[Kernel]:
    """Compiled operators such as torchvision's. A kernel in Python needs nothing of us.

    Beside a wheel without this device type, a library has been built without it too.
    """
    key = dispatch_key(device_type)

    def compiled(key: str) -> set[str]:
        in_python = torch.library._impls
        names = (name for name in _having(key) if not name.startswith(("aten::", "c10d::")))
        return {name for name in names if f"{name.replace('::', '/')}/{key}" not in in_python}

    cpu, anywhere = compiled("CPU"), _having("CompositeExplicitAutograd")
    ways = dict.fromkeys(anywhere, Way.DIRECT) | dict.fromkeys(cpu, Way.OR_SCALARS)
    names = compiled(key) | (set() if is_built else cpu - _having(key))
    return [_kernel(device_type, name, ways.get(name, Way.REFUSED)) for name in names]
