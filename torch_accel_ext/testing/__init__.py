"""Simulated devices, for testing code that branches on hardware."""

from ._simulate import simulate

__all__ = ["simulate"]
