"""The processor, as one device."""

import contextlib
import os
import platform
import re
import shutil
import sys
from pathlib import Path

import torch

from .._properties import DeviceProperties
from .._support import processes
from .._support.text import clean
from .base import TIMEOUT, Backend


class CpuBackend(Backend):
    serves = "cpu"

    def count(self) -> int:
        return 1

    def device(self, index: int) -> torch.device:
        return torch.device("cpu")

    def describe(self, index: int) -> DeviceProperties:
        memory = None
        if sys.platform != "win32":
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return DeviceProperties(
            device=self.device(index),
            name=_model_name(),
            total_memory=memory,
            architecture=platform.machine() or None,
        )


def boot_id() -> str | None:
    """The same in all containers on a machine, and different on machines with one name."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text("ascii", "replace").strip() or None
    return None


def name_from_sysctl() -> str:
    """The chip's name on macOS."""
    command = [shutil.which("sysctl") or "/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
    return clean(processes.run("sysctl", command, TIMEOUT))


def _model_name() -> str:
    with contextlib.suppress(OSError):
        text = Path("/proc/cpuinfo").read_text("utf-8", errors="replace")
        if match := re.search(r"^model name[ \t]*:(.*)", text, re.MULTILINE):
            return match[1]
    # Only Linux has that file, and most Arm kernels lack the line. Recent torch knows the name.
    if hasattr(torch.cpu, "get_capabilities") and (
        name := torch.cpu.get_capabilities().get("cpu_name")
    ):
        return str(name)
    return name_from_sysctl() if platform.system() == "Darwin" else platform.processor()
