"""Puts a binary into the wheel where torch can be imported. The rest is in pyproject.toml."""

import importlib.util
import os
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildForThisTorch(build_ext):
    """Compiles as a first import would, with torch.utils.cpp_extension."""

    def run(self) -> None:
        recipe = runpy.run_path("torch_accel_ext/_native/recipe.py")
        package = Path("." if self.inplace else self.build_lib, "torch_accel_ext")
        package.mkdir(parents=True, exist_ok=True)
        for stale in package.glob("_C_*.so"):
            stale.unlink()
        with tempfile.TemporaryDirectory() as scratch:
            result = recipe["compile_in"](Path(scratch))
            if result.returncode == 0:
                shutil.copy(Path(scratch, recipe["binary_name"]()), package)
                return
        message = f"{result.stdout}\ntorch_accel_ext: the extension did not compile"
        if MODE == "require":
            sys.exit(message)
        print(f"{message}, so the wheel has no binary", file=sys.stderr)


MODE = os.environ.get("TORCH_ACCEL_EXT_NATIVE")
if MODE != "off" and importlib.util.find_spec("torch"):
    setup(
        ext_modules=[Extension("torch_accel_ext._C", sources=[], optional=True)],
        cmdclass={"build_ext": BuildForThisTorch},
    )
else:
    setup()
