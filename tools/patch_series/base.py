"""Puts together the files of a PyTorch release that a series changes.

Debian's source package holds all of 2.6.0. For a later release, headers and Python modules come
from its wheel and are exact. No package holds its other files.
"""

from collections.abc import Collection
from pathlib import Path

from tools.commands import ToolError, git
from tools.patch_series import debian, wheel

TAG = "base"

# The files that no wheel holds, each with the only lines of 2.6.0 that a hunk of patches/ may take
# as context. Add a line only if it is known to stand in the later releases too.
APPROXIMATE = {
    "aten/src/ATen/DeviceAccelerator.cpp": {
        "  if (checked) {",
        "      return true;",
        "    default:",
        "      return false;",
        "  }",
        "}",
        "",
    },
    "aten/src/ATen/test/CMakeLists.txt": {"  ${CMAKE_CURRENT_SOURCE_DIR}/xla_tensor_test.cpp"},
    "aten/tools/run_tests.sh": {"  cpp/lazy_tensor_test \\"},
    **{
        f"c10/{kind}/impl/{kind.upper()}GuardImpl.cpp": {
            f"namespace c10::{kind}::impl {{",
            f"}} // namespace c10::{kind}::impl",
        }
        for kind in ("cuda", "xpu")
    },
    "docs/source/accelerator.md": {"    set_stream"},
    "test/test_cuda.py": {"        self.assertEqual(len(uuid.bytes), 16)", ""},
    "torch/_C/__init__.pyi.in": {
        "class _CudaDeviceProperties:",
        "    uuid: str",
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


def read(paths: Collection[str], release: str) -> dict[str, str]:
    """The unpatched text of each file, or the nearest to it."""
    if release == debian.VERSION:
        return debian.read(paths)
    in_debian = {
        path: _NAMES_IN_DEBIAN.get(path, path)
        for path in paths
        if path in APPROXIMATE and not wheel.location(path)
    }
    texts = wheel.read({*paths} - {*in_debian}, release)
    older = debian.read(in_debian.values())
    return texts | {path: older[name] for path, name in in_debian.items()}


def create(
    tree: Path, paths: Collection[str], checkout: Path | None = None, release: str = wheel.VERSION
) -> None:
    """Make `tree` a repository with one commit. With a `checkout`, copy the files from there."""
    if tree.exists() and any(tree.iterdir()):
        raise ToolError(f"{tree} is not empty")
    for path in paths:
        if Path(path).is_absolute() or ".." in Path(path).parts:
            raise ToolError(f"{path} is not a path within PyTorch's tree")
        if checkout and not (checkout / path).is_file():
            raise ToolError(f"{checkout} is not a checkout of PyTorch {release}: no {path}")
    if checkout:
        texts = {path: (checkout / path).read_text("utf-8") for path in paths}
    else:
        texts = read(paths, release)
    for path, text in texts.items():
        (tree / path).parent.mkdir(parents=True, exist_ok=True)
        (tree / path).write_text(text, "utf-8")
        if path.endswith(".sh"):  # A patch records the mode, and git am warns of another.
            (tree / path).chmod(0o755)
    git(tree, "init", "--quiet")
    git(tree, "add", "--all")
    git(tree, "commit", "--author=scratch <scratch@invalid>", "-m", f"PyTorch v{release}")
    git(tree, "tag", TAG)


def release_of(tree: Path) -> str:
    """The release that `create` made this tree for."""
    if not (tree / ".git").exists() or not git(tree, "tag", "--list", TAG):
        raise ToolError(f"{tree} is not a tree that the import command made")
    return git(tree, "log", "-1", "--format=%s", TAG).strip().removeprefix("PyTorch v")
