"""Apple GPUs: one device, with a name and no identity."""

import torch

from .._properties import DeviceProperties
from .module import ModuleBackend


class MpsBackend(ModuleBackend):
    def is_present(self) -> bool:
        return bool(torch.backends.mps.is_built())

    def needs_start(self) -> bool:
        return True  # Metal does not survive a fork, though torch.mps has no function to start it.

    def describe(self, index: int) -> DeviceProperties:
        return DeviceProperties(self.device(index), torch.backends.mps.get_name())
