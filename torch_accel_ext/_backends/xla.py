"""XLA devices, through a torch_xla that the user has imported. This file never imports it."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from .._properties import DeviceProperties
from .base import Backend

XLA_MODULE = "torch_xla"


def _torch_xla(submodule: str = "") -> Any:
    return sys.modules.get(f"{XLA_MODULE}.{submodule}".rstrip("."))


def plugin() -> str | None:
    """The chosen PJRT plugin, such as "TPU", or None without torch_xla. Starts nothing."""
    # The function is missing while torch_xla is still being imported.
    device_type = getattr(_torch_xla("runtime"), "device_type", None)
    return (device_type() or "") if device_type else None


class XlaBackend(Backend):
    serves = "xla"
    visibility_variables = ("TPU_VISIBLE_CHIPS",)

    @classmethod
    def runtime_version(cls) -> str | None:
        version = getattr(_torch_xla(), "__version__", None)
        return version and f"torch_xla {version}"

    def is_present(self) -> bool:
        return plugin() is not None

    def index_reader(self) -> Callable[[], int]:
        return lambda: torch.device(_torch_xla()._XLAC._xla_get_default_device()).index

    def count(self) -> int:
        runtime = _torch_xla("runtime")
        # This starts the runtime. SPMD shows all devices as a single one.
        count = int(runtime.addressable_device_count())
        return 1 if runtime.is_spmd() else count

    def describe(self, index: int) -> DeviceProperties:
        model = _torch_xla("core.xla_model")
        # Under SPMD only the family is known, and asking for the kind raises.
        get_name = model.xla_device_hw if _torch_xla("runtime").is_spmd() else model.xla_device_kind
        return DeviceProperties(self.device(index), get_name(f"xla:{index}"))

    def count_without_starting(self, timeout: float) -> int:
        if not _torch_xla()._XLAC._xla_runtime_is_initialized():
            raise self.must_start_here("a child process could take a TPU from the job")
        return self.count()
