"""The Windows wheel of torch under Wine. Each script runs in a new Windows process."""

import json
import os
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest

import simulated_cuda
from helpers import ROOT, environment, in_threads, job_variables
from simulated_cuda import MACHINE, T4

pytestmark = [pytest.mark.windows, pytest.mark.xdist_group("windows")]


def windows(*arguments, status=0, **changes):
    env = environment(
        {"PYTHONPATH": ROOT, "TORCH_ACCEL_EXT_NATIVE": None, "GLOO_SOCKET_IFNAME": None, **changes}
    )
    command = ["wine", os.environ["WINDOWS_PYTHON"], *map(str, arguments)]
    # Python under Wine needs pipes for all three streams.
    result = subprocess.run(command, env=env, input="", capture_output=True, text=True, timeout=300)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def script(code, **options):
    prelude = "import os, sys, torch, torch_accel_ext as accel\nassert sys.platform == 'win32'\n"
    return windows("-c", prelude + textwrap.dedent(code), **options)


@pytest.fixture(scope="module")
def nvcuda(tmp_path_factory):
    """The variables of a machine whose nvcuda.dll is the simulated driver."""
    built = tmp_path_factory.mktemp("driver") / "nvcuda.dll"
    simulated_cuda.compile_as(built, "x86_64-w64-mingw32-g++-posix", "-static")
    installed = Path(shutil.copy(built, Path(os.environ["WINEPREFIX"], "drive_c/windows/system32")))
    yield {"SIMULATED_CUDA_GPUS": simulated_cuda.variables()["SIMULATED_CUDA_GPUS"]}
    installed.unlink()


def test_the_queries_and_fake_devices():
    result = script("""
        assert not accel.has_extension()
        assert (accel.current_accelerator(), accel.list_devices()) == (None, [])
        cpu = accel.get_device_properties("cpu")
        assert cpu.name == torch.ops.torch_accel_ext.get_device_name("cpu")
        print(cpu.architecture)
        with accel.testing.fake_devices(["A", "B"]) as fake:
            fake.select(1)
            whole = torch.compile(backend="eager", fullgraph=True)
            ask = whole(lambda x: (x + 1, accel.current_device_name()))
            print(ask(torch.ones(1))[1], accel.get_device_uuid(), accel.audit().ok)
    """)
    assert (result.stdout, result.stderr) == ("AMD64\nB None True\n", "")


def test_the_command_line():
    listed = json.loads(windows("-m", "torch_accel_ext", "--json").stdout)
    assert [device["device"] for device in listed["devices"]] == ["cpu"]
    assert "no C++ compiler 'cl'" in windows("-m", "torch_accel_ext", "build", status=1).stderr


# PyPI has only the CPU build for Windows, so its CUDA functions are played over the same DLL.
AS_A_CUDA_BUILD = """
        import ctypes
        driver = ctypes.CDLL("nvcuda.dll")
        torch._C._accelerator_getAccelerator = lambda: torch.device("cuda")
        vars(torch.cuda).update(
            is_available=lambda: driver.cuInit(0) == 0,
            _lazy_init=lambda: None,
            device_count=lambda: 3,
        )
"""


def test_our_binding_of_the_driver(nvcuda):
    code = f"""{AS_A_CUDA_BUILD}
        import json
        listed = accel.list_devices()
        assert accel.find_device({T4.pci!r}).index == 2
        assert not driver.simulatedStarted()
        assert listed == [accel.get_device_properties(i) for i in range(3)] == accel.list_devices()
        print(json.dumps([[d.name, str(d.uuid), d.total_memory, d.compute_units] for d in listed]))
    """
    expected = [[gpu.name, gpu.uuid, gpu.memory, gpu.units] for gpu in MACHINE]
    assert json.loads(script(code, **nvcuda).stdout) == expected


def test_a_driver_that_hangs(nvcuda):
    code = f"{AS_A_CUDA_BUILD}        accel.list_devices(timeout=3)"
    result = script(code, status=1, SIMULATED_CUDA_FAULT="hang", **nvcuda)
    assert "no answer within 3 s" in result.stderr


def test_an_audit_of_two_processes(tmp_path):
    job, output = job_variables(2), tmp_path / "audit.json"
    arguments = "-m", "torch_accel_ext", "audit", "--output", output
    ranks = in_threads(lambda rank: windows(*arguments, RANK=rank, **job), 2)
    assert [rank.stdout.split("\n")[0] for rank in ranks] == ["Hardware audit of 2 ranks: ok", ""]
    assert [record["rank"] for record in json.loads(output.read_text())["records"]] == [0, 1]
