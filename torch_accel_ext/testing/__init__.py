"""Fake and simulated devices, a catalogue of real cards, and the vendors' tools as ground truth."""

from ._cards.catalogue import CARDS, card
from ._fake import FakeDevices, fake_devices, reset
from ._gpu_name import get_gpu_name
from ._machine.refusals import NeedsRealDeviceError
from ._simulate import simulate

__all__ = [
    "CARDS",
    "FakeDevices",
    "NeedsRealDeviceError",
    "card",
    "fake_devices",
    "get_gpu_name",
    "reset",
    "simulate",
]
