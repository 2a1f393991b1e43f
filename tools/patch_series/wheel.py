"""Reads files of PyTorch 2.16.0 from the wheel that is installed beside this interpreter."""

import importlib.util
import re
import runpy
from pathlib import Path

from tools.commands import ToolError

VERSION = "2.16.0"
COMMIT = "3136e671b6655d0fc6b0ac390914ce030fdb473c"

# Packaging wraps every header in this.
_WRAPPED = re.compile(
    r"#if [^\n]*TORCH_STABLE_ONLY[^\n]*\n(.*)\n#else\n#error [^\n]*\n#endif[^\n]*\n?", re.DOTALL
)


def package() -> Path:
    """The installed `torch` folder, found without importing it."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise ToolError(f"this needs torch {VERSION}, and torch is not installed")
    folder = Path(spec.origin).parent
    build = runpy.run_path(str(folder / "version.py"))
    if build["git_version"] != COMMIT:
        raise ToolError(f"this needs torch {VERSION}, but {build['__version__']} is installed")
    return folder


def location(path: str) -> str | None:
    """Where a file of PyTorch's tree lies within `package()`, if wheels hold such files."""
    if path.endswith(".h"):
        return "include/" + path.removeprefix("aten/src/")
    if path.startswith("torch/") and path.endswith((".py", ".pyi.in")):
        return path.removeprefix("torch/").removesuffix(".in")
    return None


def read(path: str) -> str:
    place = location(path)
    if place is None or not (package() / place).is_file():
        raise ToolError(
            f"the wheel has no {path}: to take it from Debian's source, give it an entry in "
            "APPROXIMATE in tools/patch_series/base.py"
        )
    text = (package() / place).read_text("utf-8")
    wrapped = _WRAPPED.fullmatch(text)
    return wrapped[1] if wrapped else text
