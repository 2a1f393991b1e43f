"""The child process for a backend that only torch can ask. Arguments: device type, module."""

import importlib
import sys

import torch

from .._errors import NoAcceleratorError
from . import find
from .cuda_driver import answer


def describe_all(type_name: str, module: str) -> list[dict[str, object]] | None:
    importlib.import_module(module)
    backend = find(torch.device(type_name)) if hasattr(torch, type_name) else None
    if backend is None:
        return None
    try:
        count = backend.count()
    except NoAcceleratorError:
        return []
    if count is None:
        raise backend.unsupported("cannot count its devices")
    return [backend.describe(index).to_dict() for index in range(count)]


if __name__ == "__main__":
    answer(lambda: describe_all(*sys.argv[1:]))
