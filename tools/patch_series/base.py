"""Puts together the files of PyTorch v2.16.0 that the series changes.

Headers and Python modules come from the wheel, and are exact. No package holds the others.
"""

from collections.abc import Collection
from pathlib import Path

from tools.commands import ToolError, git
from tools.patch_series import debian, wheel

TAG = "base"

# The files whose 2.16.0 text is not to be had, each with the only lines that a hunk may take as
# context. Add a line only if it is known to stand in 2.16.0, and to stand there once.
APPROXIMATE = {
    "aten/src/ATen/DeviceAccelerator.cpp": {
        "  if (checked) {",
        "      return true;",
        "    default:",
    },
    "aten/src/ATen/test/CMakeLists.txt": {"  ${CMAKE_CURRENT_SOURCE_DIR}/xla_tensor_test.cpp"},
    "docs/source/accelerator.md": {"    current_device_index"},
    "test/test_accelerator.py": {"", 'if __name__ == "__main__":'},
    "torch/_C/__init__.pyi.in": {
        "class _CudaDeviceProperties:",
        "    warp_size: _int",
        "    pci_bus_id: _int",
        "def _accelerator_setStream(Stream) -> None: ...",
    },
    "torch/csrc/DeviceAccelerator.cpp": {
        '  m.def("_accelerator_setStream", [](c10::Stream stream) {'
    },
    "torch/csrc/cuda/Module.cpp": {
        '  py::class_<CUuuid>(m, "_CUuuid")',
        "      .def_property_readonly(",
    },
}

_NAMES_IN_DEBIAN = {"docs/source/accelerator.md": "docs/source/accelerator.rst"}

# Debian's package lacks this test, so the frame that PyTorch's tests share stands in for it.
_STAND_INS = {
    "test/test_accelerator.py": """\
import torch
from torch.testing._internal.common_utils import run_tests, TestCase


if __name__ == "__main__":
    run_tests()
"""
}


def read(paths: Collection[str]) -> dict[str, str]:
    """The unpatched text of each file, or the nearest to it."""
    in_debian = {
        path: _NAMES_IN_DEBIAN.get(path, path)
        for path in paths
        if path in APPROXIMATE and path not in _STAND_INS and not wheel.location(path)
    }
    texts = {path: _STAND_INS.get(path) or wheel.read(path) for path in {*paths} - {*in_debian}}
    older = debian.read(in_debian.values())
    return texts | {path: older[name] for path, name in in_debian.items()}


def create(tree: Path, paths: Collection[str], checkout: Path | None = None) -> None:
    """Make `tree` a repository with one commit. With a `checkout`, copy the files from there."""
    if tree.exists() and any(tree.iterdir()):
        raise ToolError(f"{tree} is not empty")
    for path in paths:
        if Path(path).is_absolute() or ".." in Path(path).parts:
            raise ToolError(f"{path} is not a path within PyTorch's tree")
        if checkout and not (checkout / path).is_file():
            raise ToolError(f"{checkout} is not a checkout of PyTorch {wheel.VERSION}: no {path}")
    texts = {p: (checkout / p).read_text("utf-8") for p in paths} if checkout else read(paths)
    for path, text in texts.items():
        (tree / path).parent.mkdir(parents=True, exist_ok=True)
        (tree / path).write_text(text, "utf-8")
    git(tree, "init", "--quiet")
    git(tree, "add", "--all")
    git(tree, "commit", "--author=scratch <scratch@invalid>", "-m", f"PyTorch v{wheel.VERSION}")
    git(tree, "tag", TAG)
