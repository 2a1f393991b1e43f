"""Applies patches/v2.6.0 to Debian's source of PyTorch, and builds it for the CPU."""

import os
import shutil
import tempfile
from pathlib import Path

from tools.commands import ToolError, git
from tools.patch_series import base, cache, debian, series
from tools.whole_build import root

TREE = "/build/pytorch"
LEFT_OUT = (
    "CUDA CUDNN ROCM XPU VULKAN MPI TENSORPIPE FBGEMM MKLDNN PYTORCH_QNNPACK NNPACK XNNPACK "
    "OPENMP NUMA KINETO ITT GFLAGS GLOG FLASH_ATTENTION MEM_EFF_ATTENTION"
)
# Answers two of CMake's probes with no, so that each CPU kernel is compiled once and not thrice.
NO_AVX = "/build/no_avx.cmake"
SETTINGS = {
    # For a short build.
    **{"CC": "clang", "CXX": "clang++", "LDFLAGS": "-fuse-ld=mold"},
    **dict.fromkeys(("CFLAGS", "CXXFLAGS"), "-w -I/usr"),
    "CCC_OVERRIDE_OPTIONS": "#O0",  # PyTorch's own -O2 and -O3 would follow an -O0 in CXXFLAGS.
    **{"CMAKE_BUILD_TYPE": "None", "USE_PRECOMPILED_HEADERS": "1", "BUILD_TEST": "0"},
    "CMAKE_PROJECT_INCLUDE": NO_AVX,
    **{f"USE_{name}": "0" for name in LEFT_OUT.split()},
    # For the audit's tests.
    **{"USE_DISTRIBUTED": "1", "USE_GLOO": "1"},
    # What Debian's own changes to the source rely on.
    **{"USE_SYSTEM_LIBS": "ON", "ONNX_NAMESPACE": "onnx", "SOVERSION": "2.6", "PATCH": "0"},
    **{"BLAS": "Generic", "GENERIC_BLAS_LIBRARIES": "blas"},
    **dict.fromkeys(("PYTORCH_BUILD_VERSION", "PYTORCH_VERSION"), debian.VERSION),
}


def apply_patches() -> None:
    tree = cache.kept(root.NAME + TREE, _unpack)
    # `git am` works in a second checkout. The first then changes only the files that differ from
    # the last run's, and ninja has nothing else to build again.
    with tempfile.TemporaryDirectory() as scratch:
        clone = Path(scratch)
        git(tree, "clone", "--shared", f"--branch={base.TAG}", ".", clone)
        git(clone, "am", *series.patches(series.BACKPORT))
        git(tree, "fetch", clone, "HEAD")
    git(tree, "checkout", "--detach", "FETCH_HEAD")


def compile_all() -> None:
    shutil.copyfile("/proc/cpuinfo", root.outside("/proc/cpuinfo"))  # CMake fails without it.
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    for command in (
        ("python3", "setup.py", "build", "--cmake-only"),
        ("ninja", "-C", "build", "-j", jobs, "install"),
        ("python3", "setup.py", "egg_info", "build_ext", "--inplace"),
    ):
        root.execute(*command, cwd=TREE, **SETTINGS)


def _unpack(scratch: Path) -> Path:
    inside = f"/{scratch.relative_to(root.outside('/'))}"
    root.execute("apt-get", "source", "-qq", "pytorch", cwd=inside)
    tree = scratch / f"pytorch-{debian.VERSION}+dfsg"
    if not tree.exists():
        raise ToolError(f"Debian {debian.SUITE}'s pytorch package is no longer {debian.VERSION}")
    git(tree, "init", "--quiet")
    git(tree, "add", "--all", "--force")
    git(tree, "commit", "--author=scratch <scratch@invalid>", "-m", "Debian's source")
    git(tree, "tag", base.TAG)
    # Debian leaves these two out of its source, and adds them when it builds.
    shutil.copytree(root.outside("/usr/src/googletest"), tree / "third_party" / "googletest")
    flatc = "flatc", "--cpp", "--gen-mutable", "--scoped-enums", "mobile_bytecode.fbs"
    root.execute(*flatc, cwd=f"{inside}/{tree.name}/torch/csrc/jit/serialization")
    root.outside(NO_AVX).write_text("set(CXX_HAS_AVX2_2 0)\nset(CXX_HAS_AVX512_2 0)\n")
    return tree
