"""Simulated devices, and the vendors' tools as ground truth."""

from ._simulate import simulate
from ._vendor_tools import get_gpu_name

__all__ = ["get_gpu_name", "simulate"]
