"""Simulated devices, and the vendors' tools as ground truth."""

from .._vendor_tools import get_gpu_name
from ._simulate import simulate

__all__ = ["get_gpu_name", "simulate"]
