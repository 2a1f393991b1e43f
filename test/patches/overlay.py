"""Lays a patched tree over the stock wheel, which it leaves untouched."""

import os
import re
import shlex
import sysconfig
import textwrap
from pathlib import Path

import torch

import simulated_cuda
from helpers import run_python
from tools.commands import git
from tools.compiler import compile_cxx
from tools.patch_series import base, series, wheel

from . import upstream

HERE = Path(__file__).parent
RELEASE = torch.__version__.partition("+")[0]
ABI = f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"


def shared_library(source, output, *flags, **options):
    cuda = [f"-isystem{path}" for path in simulated_cuda.include_dirs()]
    arguments = ["-shared", HERE / source, ABI, *cuda, *flags, "-o", output]
    compile_cxx(*arguments, torch=wheel.package(), **options)
    return output


def patched_tree(folder, release=RELEASE):
    """Make the release's base, and apply its series."""
    patches = series.folder_for(release)
    base.create(folder, series.changed_files(patches), release=release)
    series.apply(folder, patches)
    return folder


def vendor_tool(folder, name, arguments, output):
    """Make a tool that answers only these arguments, and return a PATH that finds it."""
    script = f'#!/bin/sh\n[ "$*" = "{arguments}" ] || exit 2\nprintf %s {shlex.quote(output)}\n'
    (folder / name).write_text(script)
    (folder / name).chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}


def nvidia_smi(folder, gpus=simulated_cuda.MACHINE):
    rows = [f"GPU-{gpu.uuid}, {gpu.name}\n" for gpu in sorted(gpus, key=lambda gpu: gpu.pci)]
    query = "--query-gpu=uuid,name --format=csv,noheader"
    return vendor_tool(folder, "nvidia-smi", query, "".join(rows))


def added_text(path):
    return "".join(series.added_lines(path, series.patches(series.folder_for(RELEASE))))


def changed_files(tree):
    return git(tree, "diff", "--name-only", base.TAG).splitlines()


class PatchedTorch:
    """A `torch` package of links to the wheel's files, but for those that the series changes.

    Importing it loads bindings.cpp, as it would load a device plug-in.
    """

    def __init__(self, tree, folder):
        self.tree, self.folder = tree, folder
        places = {wheel.location(path): tree / path for path in changed_files(tree)}
        _mirror(wheel.package(), folder / "torch", {Path(k): v for k, v in places.items() if k})

        for name, path in {
            "accelerator_bindings.inc": "torch/csrc/DeviceAccelerator.cpp",
            "uuid_methods.inc": "torch/csrc/cuda/Module.cpp",
        }.items():
            (folder / name).write_text(added_text(path))
        aten = (tree / "aten/src/ATen/DeviceAccelerator.cpp").read_text()
        functions = re.findall(r"^std::\S+ getDevice(?:Name|Uuid)\(.*?^}$", aten, re.M | re.S)
        (folder / "accelerator_functions.inc").write_text("\n".join(functions))
        # pybind11 shares types only between modules that agree on these, where torch sets them.
        tags = {name: tag for name, tag in vars(torch._C).items() if name.startswith("_PYBIND11_")}
        shared_library(
            "bindings.cpp",
            folder / "series_bindings.so",
            "-fvisibility=hidden",
            f"-I{folder}",
            f"-DTORCH_MINOR={RELEASE.split('.')[1]}",
            *(f'-D{name[1:]}="{tag}"' for name, tag in tags.items() if tag),
            f"-isystem{sysconfig.get_path('include')}",
            patched=tree,
            libraries=["c10", "c10_cuda", "torch_cpu", "torch_python"],
        )
        metadata = folder / "series_bindings-0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Name: series_bindings\nVersion: 0\n")
        (metadata / "entry_points.txt").write_text(
            "[torch.backends]\nseries_bindings = series_bindings:install\n"
        )

    def variables(self, gpus=simulated_cuda.MACHINE):
        search = [str(self.folder), os.environ.get("PYTHONPATH")]
        return {
            **simulated_cuda.variables(gpus),
            "PYTHONPATH": os.pathsep.join(filter(None, search)),
            "CUDA_VISIBLE_DEVICES": None,
            "CUDA_DEVICE_ORDER": None,
            "TORCH_DEVICE_BACKEND_AUTOLOAD": None,
            # PyTorch's test runner wants more packages when this is set.
            "CI": None,
        }

    def run_python(self, code, gpus=simulated_cuda.MACHINE, env=None, status=0):
        """Run code that finds `torch`, `pytest` and the simulated `driver` imported."""
        prelude = "import ctypes, pytest, torch; driver = ctypes.CDLL('libcuda.so.1')\n"
        variables = self.variables(gpus) | (env or {})
        return run_python(prelude + textwrap.dedent(code), env=variables, status=status, cold=True)

    def run_upstream_tests(self, *arguments, **options):
        return upstream.outcomes(self.run_python, self.tree / upstream.ADDED, *arguments, **options)


def _mirror(original, copy, replacements):
    """Link `copy` to `original`, with real folders only on the way to a replaced file."""
    if not replacements or Path() in replacements:
        copy.symlink_to(replacements.get(Path(), original))
        return
    copy.mkdir()
    for entry in original.iterdir():
        if entry.name != "__pycache__":
            inside = {
                place.relative_to(entry.name): source
                for place, source in replacements.items()
                if place.parts[0] == entry.name
            }
            _mirror(entry, copy / entry.name, inside)
