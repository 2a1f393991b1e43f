"""A driver that finds no GPU: NVIDIA's own library, and the simulated one, which must agree."""

import os
import sys
import textwrap

import pytest

import simulated_cuda
from helpers import python, run


@pytest.fixture(
    params=[
        pytest.param("real", marks=pytest.mark.libcuda),
        pytest.param("simulated", marks=pytest.mark.cuda),
    ]
)
def script(request):
    def run_script(code, needs_torch=True):
        arguments = "-c", textwrap.dedent(code)
        if request.param == "simulated":
            return run(python(not needs_torch), *arguments, env=simulated_cuda.variables([])).stdout
        # As root, cuInit would create /dev/nvidiactl.
        confined = ["setpriv", "--bounding-set=-mknod"] * (os.getuid() == 0)
        env = {"LD_LIBRARY_PATH": os.environ["REAL_LIBCUDA"], "CUDA_VISIBLE_DEVICES": ""}
        return run(*confined, sys.executable, *arguments, env=env).stdout

    return run_script


def test_the_drivers_own_answers(script):
    code = """
        import ctypes, os
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(77)
        print(driver.cuDeviceGetCount(ctypes.byref(count)), count.value, driver.cuInit(0))
        print(driver.cuDeviceGetCount(ctypes.byref(count)), count.value, driver.cuInit(0))
        if (child := os.fork()) == 0:
            os._exit(driver.cuInit(0))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert script(code, needs_torch=False) == "3 77 100\n3 77 100\n-11\n"


@pytest.mark.parametrize("imported", ["import torch_accel_ext", ""], ids=["before", "after"])
@pytest.mark.parametrize(
    "start", ["torch.cuda.is_available()", "ctypes.CDLL('libcuda.so.1').cuInit(0)", ""]
)
def test_a_forked_worker_gets_an_error_or_a_record(script, start, imported):
    code = f"""
        import ctypes, os, torch
        {imported}
        {start}

        def query(accel):
            try:
                accel.current_device_name()
            except accel.NoAcceleratorError as error:
                return "no device was visible" in str(error)

        for ask in (query, lambda a: a.audit().records[0]["status"], lambda a: a.list_devices()):
            if (child := os.fork()) == 0:
                import torch_accel_ext
                print(ask(torch_accel_ext), flush=True)
                os._exit(0)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    """
    assert script(code) == "True\nno_accelerator\n[]\n"


def test_a_worker_forked_after_our_own_query(script):
    code = """
        import os, torch_accel_ext as accel
        print(accel.audit().records[0]["status"], flush=True)
        if (child := os.fork()) == 0:
            print(accel.audit().records[0]["status"], flush=True)
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert script(code) == "no_accelerator\nno_accelerator\n0\n"
