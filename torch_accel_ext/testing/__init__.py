"""Fake and simulated devices, and the vendors' tools as ground truth."""

from .._vendor_tools import get_gpu_name
from ._fake import FakeDevices, fake_devices
from ._simulate import simulate

__all__ = ["FakeDevices", "fake_devices", "get_gpu_name", "simulate"]
