"""Reads files of PyTorch's tree from its wheels."""

import importlib.util
import re
import runpy
import sys
import zipfile
from collections.abc import Collection
from pathlib import Path

from tools.commands import ToolError, run
from tools.patch_series import cache

VERSION = "2.16.0"
# The releases that patches/ applies to.
RELEASES = ("2.13.0", "2.14.0", "2.14.1", "2.15.0", VERSION)

# Packaging wraps every header in this.
_WRAPPED = re.compile(
    r"#if [^\n]*TORCH_STABLE_ONLY[^\n]*\n(.*)\n#else\n#error [^\n]*\n#endif[^\n]*\n?", re.DOTALL
)


def package() -> Path:
    """The installed `torch` folder, found without importing it."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise ToolError("this needs torch, which is not installed")
    return Path(spec.origin).parent


def installed_release() -> str:
    return str(runpy.run_path(str(package() / "version.py"))["__version__"].partition("+")[0])


def location(path: str) -> str | None:
    """Where a file of PyTorch's tree lies within `package()`, if wheels hold such files."""
    if path.endswith(".h"):
        return "include/" + path.removeprefix("aten/src/")
    if path.startswith("torch/") and path.endswith((".py", ".pyi.in")):
        return path.removeprefix("torch/").removesuffix(".in")
    return None


def read(paths: Collection[str], release: str) -> dict[str, str]:
    """The text of each of these files, by its path in PyTorch's tree."""
    texts = {}
    archive = cache.kept(f"wheels/torch-{release}.whl", lambda folder: _download(folder, release))
    with zipfile.ZipFile(archive) as wheel:
        for path in paths:
            member = zipfile.Path(wheel, f"torch/{location(path)}")
            if not member.exists():
                raise ToolError(
                    f"the wheel has no {path}: to take it from Debian's source, give it an entry "
                    "in APPROXIMATE in tools/patch_series/base.py"
                )
            text = member.read_text(encoding="utf-8")
            wrapped = _WRAPPED.fullmatch(text)
            texts[path] = wrapped[1] if wrapped else text
    return texts


def _download(folder: Path, release: str) -> Path:
    """The wheel for Windows is a small one, and differs from the tree only in its line ends."""
    target = "--platform=win_amd64", "--python-version=3.11", "--only-binary=:all:", "--no-deps"
    run(sys.executable, "-m", "pip", "download", *target, "-d", folder, f"torch=={release}")
    return next(folder.glob("*.whl"))
