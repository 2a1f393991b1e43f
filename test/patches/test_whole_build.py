"""Tests a PyTorch that was built in full with patches/v2.6.0. Nothing is laid over it."""

import json
import textwrap

import pytest

import helpers
from tools.whole_build import build, root

from . import upstream
from .overlay import shared_library

pytestmark = pytest.mark.built

TREE = root.outside(build.TREE)


def run_python(code, **options):
    prelude = "import ctypes, pytest, torch\n"
    # PyTorch's test runner wants more packages when CI is set.
    return helpers.run_python(
        prelude + textwrap.dedent(code), env={"CI": None}, cold=True, **options
    )


def plug_in(folder, implements):
    flags = ["-DIMPLEMENTS_IDENTITY"] if implements else []
    return shared_library("plug_in.cpp", folder / "plug_in.so", *flags)


def test_the_added_tests_pass_without_a_device():
    outcomes = upstream.outcomes(run_python, TREE / upstream.ADDED)
    assert outcomes == dict.fromkeys(upstream.WITHOUT_A_DEVICE, "ok")


@pytest.mark.parametrize("implements", [False, True])
def test_the_added_tests_pass_on_a_plug_in_with_two_models(tmp_path, implements):
    prelude, expected = upstream.plug_in_case(plug_in(tmp_path, implements), implements)
    outcomes = upstream.outcomes(run_python, TREE / upstream.ADDED, prelude=prelude)
    assert upstream.on("acme", outcomes) == expected


def test_the_added_tests_for_c10_pass():
    program, report = "/build/c10_test", "/build/c10_test.json"
    gtest, libraries = "/usr/src/googletest/googletest", f"{build.TREE}/torch/lib"
    root.execute(
        *("clang++", "-std=c++17", "c10/test/core/impl/DeviceIdentity_test.cpp", "-o", program),
        *(f"-I{gtest}", f"-I{gtest}/include", f"{gtest}/src/gtest-all.cc"),
        *(f"{gtest}/src/gtest_main.cc", "-I.", "-Ibuild", f"-L{libraries}", "-lc10"),
        cwd=build.TREE,
    )
    root.execute(program, f"--gtest_output=json:{report}", LD_LIBRARY_PATH=libraries)
    assert json.loads(root.outside(report).read_text())["tests"] == 5


def test_upstreams_public_bindings_pass():
    outcomes = upstream.outcomes(run_python, TREE / upstream.PUBLIC_BINDINGS)
    assert outcomes == dict.fromkeys(upstream.ON_PUBLIC_NAMES, "ok")


def test_each_device_has_the_name_and_uuid_that_its_guard_gives(tmp_path):
    run_python(
        upstream.LOAD_PLUG_IN.format(library=plug_in(tmp_path, implements=True))
        + """
        for index in (1, 0):
            torch.accelerator.set_device_index(index)
            assert torch.accelerator.current_device_name() == f"Guard's name {index}"
            assert torch.accelerator.get_device_uuid().bytes == bytes([0xAC, 0, index, *[0] * 13])
        """
    )


def test_this_package_and_torch_agree_on_a_plug_ins_names(tmp_path):
    run_python(
        upstream.LOAD_PLUG_IN.format(library=plug_in(tmp_path, implements=False))
        + """
        import torch_accel_ext as accel

        for index in (1, 0):
            torch.accelerator.set_device_index(index)
            name = f"Module's name {index}"
            assert accel.current_device_name() == torch.accelerator.current_device_name() == name
        """
    )
