"""The processor, as one device."""

import contextlib
import os
import platform
import re
from pathlib import Path

import torch

from .._properties import DeviceProperties
from .base import Backend


class CpuBackend(Backend):
    serves = "cpu"

    def count(self) -> int:
        return 1

    def device(self, index: int) -> torch.device:
        return torch.device("cpu")

    def describe(self, index: int) -> DeviceProperties:
        return DeviceProperties(
            device=self.device(index),
            name=_model_name(),
            total_memory=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
            architecture=platform.machine() or None,
        )


def _model_name() -> str:
    with contextlib.suppress(OSError):
        text = Path("/proc/cpuinfo").read_text("utf-8", errors="replace")
        if match := re.search(r"^model name[ \t]*:(.*)", text, re.MULTILINE):
            return match[1]
    # macOS and most Arm kernels have no such line. Newer versions of torch know the name there.
    get_capabilities = getattr(torch.cpu, "get_capabilities", None)
    return str(get_capabilities().get("cpu_name", "")) if get_capabilities else ""
