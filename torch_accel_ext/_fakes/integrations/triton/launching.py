"""Triton compiles each kernel for the card, which finds its errors. Its interpreter runs it."""

import copy
import functools
import importlib
import inspect
import re
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from ...._support.marks import never_compiled
from ...cards.catalogue import torch_fields
from ...patching.patches import Patches
from ...runtime import launches, native, refusals
from ...runtime.machine import Machine
from . import arithmetic, limits, pointers

_lock = threading.RLock()  # The interpreter keeps its state in Triton's modules.
# How it fails on a function that only the compiler has.
_UNINTERPRETED = re.compile("not supported in interpreter mode|Did you forget to add @triton.jit")
# What loads, launches or times a compiled kernel.
_REFUSED = [
    "launcher_cls",
    "load_binary",
    "get_device_interface",
    "get_empty_cache_for_benchmark",
    "clear_cache",
    "fill_tma_descriptor",
    "fill_1d_tma_descriptor",
    "fill_2d_tma_descriptor",
    "set_printf_fifo_size",
    "cuOccupancyMaxActiveClusters",
]


class _Driver:
    def __init__(self, machine: Machine) -> None:
        self._machine, self.utils = machine, self
        self.get_current_device = machine.get_device
        self.get_current_stream = machine.get_stream
        self.get_active_torch_device = machine.device

    def get_current_target(self) -> object:
        card = self._machine.card()
        target = importlib.import_module("triton.backends.compiler").GPUTarget
        if card.vendor == "amd":
            return target("hip", card.architecture, card.warp_size)
        if not card.capability:
            raise refusals.unknown_property(card.name, "capability")
        return target("cuda", card.capability[0] * 10 + card.capability[1], card.warp_size)

    def get_benchmarker(self) -> object:
        return refusals.refuser("the time of a kernel")

    def get_device_properties(self, index: int) -> dict[str, object]:
        card = self._machine.card(index)
        found = {
            "max_shared_mem": card.shared_memory_per_block,
            "max_num_regs": torch_fields(card).get("regs_per_multiprocessor"),
            "multiprocessor_count": card.compute_units,
            "warpSize": card.warp_size,
        }
        return {name: value for name, value in found.items() if value is not None}

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in _REFUSED:
            refusals.gap(f"the {name} of Triton's driver")()
        raise refusals.needs_real_device("Triton's driver", f"The program asked for its {name}")


def install(patches: Patches, machine: Machine) -> None:
    def change(triton: Any) -> None:
        @functools.cache
        def twin(kernel: Any) -> object:
            """A kernel remembers its target by the index of the device, also after the block."""
            other = type(kernel)(kernel.fn, do_not_specialize=kernel.do_not_specialize)
            other.pre_run_hooks = kernel.pre_run_hooks
            return other

        @never_compiled
        def run(kernel: Any, *arguments: Any, grid: Any, warmup: bool, **named: Any) -> object:
            with _lock:
                compiled = None
                if machine.type == "cuda":  # Triton's own wheel has no other compiler.
                    compiled = compile_only(
                        twin(kernel), *arguments, grid=grid, warmup=True, **named
                    )
                if not warmup:
                    _launch(triton, machine, kernel, compiled, arguments, grid, named)
                return compiled

        compile_only, driver = triton.JITFunction.run, _Driver(machine)
        compile_only = getattr(compile_only, "real", compile_only)  # Not an outer block's.
        vars(run)["real"] = compile_only
        patches.set(triton.JITFunction, run=run)
        active = property(lambda config: driver, lambda *_: None)
        patches.set(type(triton.runtime.driver), active=active)
        # Times would mean nothing. So the first configuration that fits wins, and none is stored.
        tuner = triton.runtime.Autotuner
        patches.set(tuner, _bench=limits.bench(machine))
        patches.replace(tuner, check_disk_cache=lambda self, key, configs, tune: tune())

    patches.once_imported("triton", change)
    patches.once_imported("triton.runtime.interpreter", functools.partial(arithmetic.mend, patches))
    libdevice = "triton.language.extra.libdevice"
    patches.once_imported(libdevice, functools.partial(_refuse_libdevice, patches))


def _launch(
    triton: Any,
    machine: Machine,
    kernel: Any,
    compiled: Any,
    arguments: Any,
    grid: Any,
    named: dict[str, Any],
) -> None:
    given = dict(zip(kernel.arg_names, arguments, strict=False)) | named
    defaults = {p.name: p.default for p in kernel.params if p.has_default}
    sizes = tuple(map(int, grid(defaults | given) if callable(grid) else grid))
    limits.check_resources(machine, compiled)
    limits.check_pointers(machine, map(given.get, kernel.arg_names))
    limits.check_launch(machine, compiled, sizes)
    named = {}  # Without the options of the launch.
    for parameter in (p for p in kernel.params if p.name in given):
        is_double = parameter.annotation.endswith(("fp64", "float64"))
        value = given[parameter.name]
        named[parameter.name] = (
            arithmetic.Double(value) if is_double and isinstance(value, float) else value
        )
    name = f"the Triton kernel {kernel.__name__}"
    run = functools.partial(_interpret, triton, machine, kernel, sizes, name)
    if graph := native.capture_on(native.current_stream(machine.device())):
        twins = tree_map(functools.partial(_twin, graph, name), named)
        graph.add_node(never_compiled(lambda: run(twins)))
    run(named)


def _twin(graph: "native.Graph", name: str, value: Any) -> Any:
    if torch.is_tensor(value):
        return graph.twin_of(value, name, True)
    if torch.is_tensor(getattr(value, "base", None)):
        value = copy.copy(value)
        value.base = _twin(graph, name, value.base)
    return value


def _interpret(
    triton: Any, machine: Machine, kernel: Any, grid: Any, name: str, named: dict[str, Any]
) -> None:
    leaves = (getattr(leaf, "base", leaf) for leaf in tree_leaves(named))  # As of a descriptor.
    interpreter = importlib.import_module("triton.runtime.interpreter")
    try:
        with _lock, launches.inside_one(), Patches() as patches:
            memory = pointers.confine(
                patches, interpreter, machine, filter(torch.is_tensor, leaves)
            )
            _interpret_all(patches, triton, interpreter.InterpretedFunction)
            interpreter.InterpretedFunction(kernel.fn).run(grid=grid, warmup=False, **named)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
    else:
        stream = native.current_stream(machine.device())
        native.launch(name, stream, memory.used(False), memory.used(True), native.Role.STREAM)
        return
    raise _explain(machine, kernel.__name__, cause) from cause


def _explain(machine: Machine, kernel: str, cause: BaseException) -> Exception:
    if isinstance(cause, pointers.StrayPointerError):
        return RuntimeError(
            f"{machine.runtime} error: an illegal memory access was encountered\n"
            f"The Triton kernel {kernel} {cause}. Does it lack a mask?"
        )
    if isinstance(cause, NotImplementedError | ValueError) and _UNINTERPRETED.search(str(cause)):
        detail = f"Triton's interpreter cannot run the kernel {kernel}: {cause!r}"
        return refusals.needs_real_device("Triton's libdevice and inline assembly", detail)
    remark = ". It compiles for the card, so the interpreter may be at fault"
    return RuntimeError(
        f"the Triton kernel {kernel} fails in Triton's interpreter, which runs it on a fake "
        f"device, with {cause!r}{remark * (machine.type == 'cuda')}"
    )


def _refuse_libdevice(patches: Patches, libdevice: types.ModuleType) -> None:
    """Only the compiler fills its functions in. They are imported by name, so each is changed."""

    def refuse(*arguments: object, **options: object) -> None:
        raise NotImplementedError("libdevice not supported in interpreter mode")

    for function in filter(inspect.isfunction, vars(libdevice).values()):
        patches.callback(setattr, function, "__code__", function.__code__)
        function.__code__ = refuse.__code__


def _interpret_all(patches: Patches, triton: Any, interpreted: Callable[[object], Any]) -> None:
    """Makes the kernels that one calls interpreted too, and undoes what the interpreter leaves."""
    language = triton.language
    for owner in (language, language.core, language.math, *vars(language.core).values()):
        if isinstance(owner, type | types.ModuleType) and _is_tritons(owner):
            patches.restore(owner)
    patches.set(
        triton.JITFunction,
        __call__=lambda kernel, *given, **named: interpreted(kernel.fn)(*given, **named),
        __get__=lambda kernel, tensor, _: (
            kernel if tensor is None else functools.partial(kernel, tensor)
        ),
    )
    if knobs := sys.modules.get("triton.knobs"):
        patches.enter_context(knobs.runtime.scope())
        knobs.runtime.interpret = True


def _is_tritons(owner: Any) -> bool:
    return str(getattr(owner, "__module__", owner.__name__)).startswith("triton.language")
