"""The child process for a backend that only torch can ask. Arguments: device type, module."""

import importlib
import sys

import torch

from . import find
from .libcuda import answer


def describe_all(type_name: str, module: str) -> list[dict[str, object]] | None:
    importlib.import_module(module)
    backend = find(torch.device(type_name)) if hasattr(torch, type_name) else None
    return [device.to_dict() for device in backend.describe_all()] if backend else None


if __name__ == "__main__":
    answer(lambda: describe_all(*sys.argv[1:]))
