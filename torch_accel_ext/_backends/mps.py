"""Apple GPUs: one device, with a name and no identity."""

from collections.abc import Callable

import torch

from .._properties import DeviceProperties
from .base import only_device
from .module import ModuleBackend


class MpsBackend(ModuleBackend):
    serves = "mps"
    vendor = "apple"

    def is_present(self) -> bool:
        return bool(torch.backends.mps.is_built())

    def needs_start(self) -> bool:
        return True  # Metal does not survive a fork, though torch.mps has no function to start it.

    def index_reader(self) -> Callable[[], int]:
        return only_device

    def describe(self, index: int) -> DeviceProperties:
        metal = torch.backends.mps
        cores = getattr(metal, "get_core_count", lambda: None)()
        return DeviceProperties(
            self.device(index), metal.get_name(), vendor=self.vendor, compute_units=cores or None
        )
