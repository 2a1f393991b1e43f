"""Every private name of torch that the queries and the audit use.

Each is looked up when it is needed, so that losing one costs its feature, such as queries in
compiled code, and not the import. The marks for dynamo stand in for public decorators, which import
dynamo and so take seconds.
"""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from .releases import RELEASE

_Function = TypeVar("_Function", bound=Callable[..., object])


def constant_when_compiled(function: _Function) -> _Function:
    """Have dynamo call the function while it traces, as `assume_constant_result` does."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def _skip(function: _Function) -> _Function:
    with contextlib.suppress(AttributeError):
        frames: Any = torch._C._dynamo.eval_frame
        if RELEASE < (2, 7):
            frames.skip_code(function.__code__)  # This does not cover the callees.
        else:
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def never_compiled(function: _Function) -> _Function:
    """Keep dynamo from compiling the function, or its callees, when it runs after a graph break."""
    return _skip(function) if RELEASE >= (2, 7) else _with_dynamo_off(function)


def _with_dynamo_off(function: _Function) -> _Function:
    @functools.wraps(function)
    def call(*arguments: object, **options: object) -> object:
        switch = torch._C._dynamo.eval_frame.set_eval_frame
        before = switch(None)
        try:
            return function(*arguments, **options)
        finally:
            switch(before)

    return cast(_Function, _skip(call))


def traced_as(stand_in: Callable[..., object]) -> Callable[[_Function], _Function]:
    """Have dynamo trace another function in place of this one, at no cost to eager calls."""

    def mark(function: _Function) -> _Function:
        function._torchdynamo_inline = stand_in  # type: ignore[attr-defined]
        return _skip(function)

    return mark


def breaks_the_graph(function: Callable[..., object], reason: str) -> object:
    if RELEASE >= (2, 8):
        return torch.compiler.disable(function, reason=reason)

    def call(*arguments: object) -> object:
        return function(*arguments)

    call.__qualname__ = reason  # Dynamo's message shows only the function's name.
    return torch.compiler.disable(call)


def _tracer() -> Any:
    """What traces the frame that dynamo is compiling."""
    dynamo: Any = sys.modules.get("torch._dynamo")
    return dynamo.symbolic_convert.InstructionTranslator.current_tx()


def keep_out_of_precompile_cache(reason: str) -> None:
    """Called while dynamo traces: do not save this frame for other processes."""
    with contextlib.suppress(AttributeError):
        if sys.modules["torch._dynamo"].config.caching_precompile:
            _tracer().output.bypass_package(reason)


def compilation() -> object | None:
    """An object that stands for the compilation which this thread is in."""
    return torch._guards.CompileContext.try_get()


def guard_on_result_of(module: str, *attributes: str) -> None:
    """Called while dynamo traces, with the way from a module to a function without arguments."""
    sources = sys.modules["torch._dynamo"].source
    function = functools.reduce(sources.AttrSource, attributes, _tracer().import_source(module))
    _guard_on(sources.CallFunctionNoArgsSource(function))


def _guard_on(source: Any) -> None:
    guards = sys.modules["torch._dynamo"].guards
    guards.install_guard(source.make_guard(guards.GuardBuilder.EQUALS_MATCH))


def traced_nodes() -> list[Any]:
    """Called while dynamo traces: the operations so far, with those of enclosing graphs."""
    return [node for tracer in _tracer().output.tracers for node in tracer.graph.nodes]


def guard_on_devices_of_input_streams() -> None:
    """Called while dynamo traces. From torch 2.10 on, it guards only on such a stream's type."""
    dynamo = sys.modules["torch._dynamo"]
    for variable in _tracer().output.side_effects.id_to_variable.values():
        if isinstance(getattr(variable, "value", None), torch.Stream) and variable.source:
            _guard_on(dynamo.source.AttrSource(variable.source, "device"))


def _streams() -> Any:
    """Releases before 2.10 keep no such stack. They select a stream's device as they trace."""
    return getattr(getattr(_tracer(), "symbolic_stream_state", None), "cur_stream_stack", ())


def _device_of(stream: Any) -> torch.device:
    # Reading a stream that the code has not used would add a node and a guard for it.
    return torch.device((stream.value if stream.is_realized() else stream.peek_value()).device)


def device_of_first_stream() -> torch.device | None:
    """Called while dynamo traces: of the stream that was current when the frame began."""
    kind = getattr(sys.modules["torch._dynamo"].source, "CurrentStreamSource", ())
    return next((_device_of(s) for s in _streams() if isinstance(s.source, kind)), None)


def device_of_entered_stream() -> torch.device | None:
    """Called while dynamo traces: of the innermost stream's block, which annotates its nodes."""
    is_entered = "stream" in torch.fx.traceback.get_current_meta().get("custom", {})
    return _device_of(_streams()[-1]) if is_entered and _streams() else None


def dynamo_guards_on(function: object) -> bool:
    """Whether traced code that calls this function of torch's is guarded on its result."""
    tables = sys.modules.get("torch._dynamo.variables.torch")
    return function in getattr(tables, "constant_fold_functions_need_guards", ())


def pybind_abi() -> list[tuple[str, object]]:
    return sorted(item for item in vars(torch._C).items() if item[0].startswith("_PYBIND11_"))


def add_name_binding(function: Callable[[], str]) -> None:
    """Give torch the binding that the patches add, unless it has it."""
    vars(torch._C).setdefault("_accelerator_getDeviceName", function)


def binding_behind(function: _Function) -> _Function:
    """The binding that one of torch's functions wraps, which takes about half the time."""
    bindings: dict[object, str] = {
        torch.accelerator.current_accelerator: "_accelerator_getAccelerator",
        torch.accelerator.current_device_index: "_accelerator_getDeviceIndex",
        torch.cuda.current_device: "_cuda_getDevice",
    }
    return getattr(torch._C, bindings.get(function, ""), function)


def cuda_runtime_count() -> int:
    """The public function may parse the visibility variables itself, and get them wrong."""
    return int(getattr(torch._C, "_cuda_getDeviceCount", int)() or torch.cuda.device_count())


def current_device_through_torch() -> int:
    """A plug-in's `current_device()`, for one that answers only to a caller inside torch."""
    return int(torch._utils._get_current_device_index())


def is_built(device_module: object) -> bool:
    """Every build has torch.cuda, torch.xpu and torch.mtia, whether or not it can use them."""
    return bool(getattr(device_module, "_is_compiled", lambda: True)())


def is_in_bad_fork(device_module: object) -> bool:
    return bool(getattr(device_module, "_is_in_bad_fork", lambda: False)())


def initializer(device_module: object) -> Callable[[], object] | None:
    """The function that starts a device module's runtime, if it has one."""
    return getattr(device_module, "_lazy_init", None) or getattr(device_module, "init", None)


def raw_environment() -> Any:
    """Python's own private dict behind os.environ, which compares without decoding each item."""
    return getattr(os.environ, "_data", os.environ)


def has_kernels(major: int, minor: int) -> bool:
    """Whether this build has code that runs on such a CUDA device, as a binary or as PTX."""
    device, built = 10 * major + minor, torch.cuda.get_arch_list()
    # Recent releases know the chips that the usual rule does not hold for.
    fits = getattr(torch.cuda, "_code_compatible_with_device", None)

    def runs(kind: str, code: int, suffix: str) -> bool:
        if suffix == "a":  # For exactly one chip.
            return code == device
        if kind == "compute" and not suffix:
            return code <= device
        return bool(fits(device, code)) if fits else code <= device and code // 10 == major

    found = re.findall(r"(sm|compute)_(\d+)([af]?)", " ".join(built))
    return not found or any(runs(kind, int(code), suffix) for kind, code, suffix in found)


def default_store() -> Any:
    """The store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()
