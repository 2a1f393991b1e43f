"""The child process for a backend that only torch can ask. Arguments: device type, module."""

import importlib
import sys

import torch

from . import built_in
from .libcuda import answer
from .module import ModuleBackend


def describe_all(type_name: str, module: str) -> list[dict[str, object]] | None:
    importlib.import_module(module)
    backend = built_in(torch.device(type_name)) if hasattr(torch, type_name) else None
    if isinstance(backend, ModuleBackend) and backend.is_present():
        return [device.to_dict() for device in backend.describe_all()]
    return None


answer(lambda: describe_all(*sys.argv[1:]))
