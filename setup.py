"""Compiles for the torch that the package is installed beside. The rest is in pyproject.toml."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import setuptools
from setuptools.command.build_ext import build_ext

MODE = os.environ.get("TORCH_ACCEL_EXT_NATIVE")

NO_TORCH = (
    "torch_accel_ext: TORCH_ACCEL_EXT_NATIVE=require, but this build cannot see a torch to compile "
    "for. Install torch first. With uv or `python -m build`, also turn off build isolation: "
    "`uv pip install setuptools ninja && uv pip install --no-cache --no-build-isolation .`"
)
FIND_TORCH = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"
# This checkout goes first. The build's own packages go last, for their setuptools and ninja.
COMPILE = """
import pathlib, sys
folder, checkout, build_packages = sys.argv[1:]
sys.path = [checkout, *sys.path, build_packages]
from torch_accel_ext._native import build
try:
    build.compile_into(pathlib.Path(folder))
except build.BuildError as error:
    sys.exit(f"{error.output}torch_accel_ext: {error}")
"""


def environment_with_torch() -> dict[str, str] | None:
    """The variables under which a child of this interpreter finds torch, if there are any.

    pip isolates a build through the two variables below alone, so a child without them sees the
    environment that is being installed into.
    """
    own = {**os.environ, "TORCH_ACCEL_EXT_NATIVE": "off", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    own.pop("TORCH_ACCEL_EXT_FAKE_DEVICES", None)
    outer = {k: v for k, v in own.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    for variables in (own, outer):
        if subprocess.run([sys.executable, "-c", FIND_TORCH], env=variables).returncode == 0:
            return variables
    return None


class BuildForThisTorch(build_ext):
    """Compiles as `torch-accel-ext build` does, with torch.utils.cpp_extension."""

    def run(self) -> None:
        if VARIABLES is None:
            sys.exit(NO_TORCH)
        package = Path("." if self.inplace else self.build_lib, "torch_accel_ext").absolute()
        package.mkdir(parents=True, exist_ok=True)
        for stale in package.glob("_C_*"):
            stale.unlink()
        build_packages = str(Path(setuptools.__file__).parent.parent)
        command = [sys.executable, "-c", COMPILE, str(package), os.getcwd(), build_packages]
        if subprocess.run(command, env=VARIABLES).returncode != 0:
            message = "torch_accel_ext: the extension did not compile"
            if MODE == "require":
                sys.exit(f"{message}, and TORCH_ACCEL_EXT_NATIVE=require")
            print(f"{message}, so Python will answer the queries", file=sys.stderr)


VARIABLES = None if MODE == "off" else environment_with_torch()
# A folder of its own: files that an earlier build left in build/ would end up in the wheel.
with tempfile.TemporaryDirectory() as scratch:
    setuptools.setup(
        ext_modules=[setuptools.Extension("torch_accel_ext._C", [], optional=True)]
        if VARIABLES or MODE == "require"
        else None,
        cmdclass={"build_ext": BuildForThisTorch},
        options={"build": {"build_base": scratch}},
    )
