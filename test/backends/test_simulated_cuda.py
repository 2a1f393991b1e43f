"""The simulated driver must be as awkward as the real one, or tests over it prove little."""

import os

import pytest
import torch

from simulated_cuda import A100, H100, MACHINE, T4

pytestmark = pytest.mark.cuda


def names():
    return [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]


def test_cuda_orders_fastest_first_and_nvml_by_pci_address(driver):
    assert names() == [gpu.name for gpu in MACHINE]
    assert torch.cuda._raw_device_uuid_nvml() == [f"GPU-{gpu.uuid}" for gpu in (A100, T4, H100)]


def test_the_mask_is_read_once(driver):
    os.environ["CUDA_VISIBLE_DEVICES"] = "2"
    assert torch.cuda.is_available()
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    assert names() == [T4.name]


def test_is_available_starts_the_driver_and_breaks_a_fork(driver):
    assert not driver.simulatedStarted()
    assert torch.cuda.is_available()
    assert not torch.cuda.is_initialized()
    if (child := os.fork()) == 0:
        os._exit(driver.cuInit(0))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3


def test_selecting_a_device_creates_a_context(driver):
    torch.cuda.init()
    assert driver.simulatedContexts() == 0
    torch.accelerator.set_device_index(1)
    assert torch.accelerator.current_device_index() == 1
    assert driver.simulatedContexts() == 1
