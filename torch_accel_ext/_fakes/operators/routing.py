"""Decides how each of ATen's operators runs on a fake. csrc/fake/fake.h describes the ways.

Which devices an operator accepts, and whether a card has it at all, is read from the
native_functions.yaml that each wheel of torch ships. So it is right for every release.
"""

from __future__ import annotations

import functools
import importlib.resources
import re
from collections.abc import Iterator

import torch

from ..runtime import native
from . import lacking, table
from .rules import recorded

# These compute half precision in float32.
IN_FLOAT32 = {
    # The card accumulates so, and a CPU without units for it would take many times as long.
    *("mm", "addmm", "_addmm_activation", "bmm", "baddbmm", "addbmm", "addmv", "dot", "vdot"),
    *("convolution", "_convolution", "convolution_backward"),
    "embedding_dense_backward",
    *("_fft_c2c", "_fft_c2r", "_fft_r2c"),  # The CPU lacks it.
}
# The card keeps a number in float32, where the CPU would round it to the tensor's dtype first.
_WITH_WIDE_NUMBERS = {
    "add",
    "sub",
    "clamp",
    "clamp_min",
    "clamp_max",
    "hardtanh",
    "hardtanh_backward",
}
# By the name of a `native.Reach`. Any other operator uses the whole of its arguments.
_REACHES = {
    "NONE": r"(new_)?empty|_efficientzerotensor|record_stream|_sparse_\w+_with_dims|_?resize_",
    "COPY": "copy_$",
    "INDICES": r"index\.Tensor|_index_put_impl_$",
    "PART": "index_|gather|take|scatter|put_|masked_|_embedding_bag|embedding_renorm",
}
_IN_LIBRARIES = re.compile(
    "(?!aten::)|aten::_?(linalg_(?!vector_norm|cross)|lu_|cholesky|geqrf|ormqr|triangular_solve)"
)


@functools.cache
def special_ways() -> dict[str, native.Way]:
    ways = native.Way
    names = {
        # These have no CPU kernel of their own, but one for all devices that picks by the type.
        "copy_ convolution": ways.ANYWHERE,
        "_convolution convolution_backward": ways.SAME_DEVICE,
        # The card's kernel changes no version counter, on which FSDP 2 relies.
        "split_with_sizes_copy.out": ways.SAME_DEVICE,
        "ldexp.Tensor ldexp.out ldexp_ conj_physical_ mode.values nanmean.out": ways.OR_SCALARS,
        # It takes no generator, and must draw from the card's.
        "native_dropout": ways.DIRECT,
        "is_set_to channel_shuffle": ways.DIRECT,  # The card has the same kernel.
        "resize_ set_ set_.source_Tensor set_.source_Storage": ways.RESHAPING,
        "set_.source_Storage_storage_offset": ways.RESHAPING,
        # A nested tensor keeps its shapes on the CPU.
        "_nested_from_padded": ways.ANYWHERE,
        "_nested_view_from_buffer _nested_tensor_size _nested_tensor_strides": ways.DIRECT,
        "_nested_tensor_storage_offsets": ways.DIRECT,
    }
    return {f"aten::{name}": way for group, way in names.items() for name in group.split()}


def install(device_type: str) -> None:
    native.add_kernels(torch.device(device_type), _kernels(device_type))


def having(key: str) -> set[str]:
    return set(torch._C._dispatch_get_registrations_for_dispatch_key(key))


def dispatch_key(device_type: str) -> str:
    return torch._C._dispatch_key_for_device(device_type)


def spec(device_type: str, name: str, way: native.Way, layer: native.Layer) -> native.KernelSpec:
    op, _, overload = name.partition(".")
    is_dense = layer in (native.Layer.DENSE, native.Layer.AUTOGRAD)
    places = table.PLACES.get(name, {}) if is_dense else {}
    return native.KernelSpec(
        op=op,
        overload=overload,
        layer=layer,
        way=way,
        places={argument: getattr(native.Place, place) for argument, place in places.items()},
        widens=_widens(op.removeprefix("aten::").removesuffix("_"), is_dense),
        trigger=table.trigger_of(name, device_type) if is_dense else None,
        reach=_reach(name, way),
        wait=_wait(name, layer),
    )


def _widens(name: str, is_dense: bool) -> native.Widens:
    if is_dense and name in _WITH_WIDE_NUMBERS:
        return native.Widens.FOR_LARGE_NUMBERS
    return native.Widens.ALWAYS if name in IN_FLOAT32 else native.Widens.NEVER


def _reach(name: str, way: native.Way) -> native.Reach:
    reaches = native.Reach
    only_asks = re.search(r"\) -> (int|bool)\n", _declarations().get(name, ""))
    if way == native.Way.RESHAPING or (only_asks and name not in table.WAITS):
        return reaches.NONE
    found = (reach for reach, pattern in _REACHES.items() if re.match(f"aten::({pattern})", name))
    return reaches.__members__[next(found, "WHOLE")]


def _wait(name: str, layer: native.Layer) -> native.Wait:
    """The judge sees neither other layouts nor what happens inside the vendors' libraries."""
    is_unseen = layer != native.Layer.DENSE or _IN_LIBRARIES.match(name)
    waits = {*table.WAITS.get(name, ()), "PERHAPS" if is_unseen else "NEVER"}
    return max((native.Wait.__members__[wait] for wait in waits), key=lambda wait: wait.value)


@functools.cache
def _declarations() -> dict[str, str]:
    path = importlib.resources.files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    entries = re.sub("#.*", "", path.read_text("utf-8")).split("\n- func: ")[1:]
    return {"aten::" + entry.partition("(")[0]: entry for entry in entries}


@functools.cache
def _kernels(device_type: str) -> list[native.KernelSpec]:
    """The first call comes before we have any kernel, so that it sees the wheel's own."""
    key = dispatch_key(device_type)
    recorded.add_all()
    for name, function in lacking.rules(key, _declarations()):
        table.put_first(name, table.Rule(function, table.Scope(device_type), table.When()))
    return [spec(device_type, *choice) for choice in (*_dense(device_type), *_other_layouts(key))]


def takes_scalars(name: str) -> bool:
    """Whether the wrapper leaves devices to the kernel, which mostly takes the CPU's scalars."""
    return "device_check: NoCheck" in _declarations()[name]


def _way(name: str, key: str) -> native.Way:
    entry, ways = _declarations()[name], native.Way
    if name in special_ways():
        return special_ways()[name]
    if "-> Tensor(a)" in entry and not (key == "MPS" and "_mps" in entry):  # A view.
        return ways.DIRECT
    return ways.OR_SCALARS if takes_scalars(name) else ways.SAME_DEVICE


def _is_on_cuda(name: str) -> bool:
    entry = _declarations()[name]
    if delegate := re.search(r"structured_delegate: (\S+)", entry):
        return _is_on_cuda(f"aten::{delegate[1]}")
    return " CUDA" in entry or "ufunc_" in entry


def _dense(device_type: str) -> Iterator[tuple[str, native.Way, native.Layer]]:
    key, ways, dense = dispatch_key(device_type), native.Way, native.Layer.DENSE
    cpu, real = having("CPU"), having(key)
    for name, entry in _declarations().items():
        is_implicit = "CompositeImplicit" in entry or not re.search(
            "dispatch:|structured|ufunc", entry
        )
        is_composite = is_implicit or "Composite" in entry
        needs_us = (
            name in real
            or (key == "CUDA" and _is_on_cuda(name))
            or table.rules_of(name, device_type)
        )
        # Autograd follows the operators inside an implicit one, which `out=` does not allow.
        is_special = name in special_ways() and (not is_implicit or "(a!) out" in entry)
        if is_special or (name in cpu and (key != "CUDA" or _is_on_cuda(name))):
            yield name, _way(name, key), dense
        elif is_implicit and needs_us:
            yield from ((name, ways.COMPOSITE, layer) for layer in (dense, native.Layer.AUTOGRAD))
        elif is_composite and needs_us:
            yield name, ways.DIRECT, dense
        elif name in cpu and not is_composite:
            yield name, ways.CPU_ONLY, dense
        elif table.rules_of(name, device_type):  # They must do all the work.
            yield name, ways.ANYWHERE if takes_scalars(name) else ways.SAME_DEVICE, dense
        elif name in real or (_is_on_cuda(name) and not is_composite):
            yield name, ways.GPU_ONLY, dense


def _other_layouts(key: str) -> Iterator[tuple[str, native.Way, native.Layer]]:
    layers, ways = native.Layer, native.Way
    prefixes = {
        layers.NESTED: "NestedTensor",
        layers.COO: "Sparse",
        layers.COMPRESSED: "SparseCsr",
        layers.QUANTIZED: "Quantized",
    }
    for layer, prefix in prefixes.items():
        cpu = having(f"{prefix}CPU")
        for name, entry in _declarations().items():
            is_on_card = f" {prefix}CUDA" in entry
            if name in cpu and layer != layers.QUANTIZED and name.endswith(("_like", "_to_copy")):
                yield name, ways.DIRECT, layer  # They may change devices, through dense operators.
            elif name in cpu and (is_on_card or "Composite" not in entry):
                has_it = is_on_card or key != "CUDA"
                yield name, _way(name, key) if has_it else ways.CPU_ONLY, layer
            elif is_on_card:
                yield name, ways.GPU_ONLY, layer
