"""NVIDIA GPUs, with torch's real CUDA code over the simulated driver."""

import dataclasses
import json
import os
import uuid

import pytest
import torch

import torch_accel_ext as accel
from helpers import in_fork, run_python
from simulated_cuda import A100, H100, MIG_1G, MIG_2G, ORIN, plug_in, starts

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("driver")]


def test_properties():
    assert accel.get_device_properties().to_dict() == {
        "device": "cuda:0",
        "name": "NVIDIA H100 80GB HBM3",
        "uuid": "7f57f032-34ab-a064-c37c-7a4f75601cc5",
        "vendor_id": "GPU-7f57f032-34ab-a064-c37c-7a4f75601cc5",
        "pci_bus_id": "0000:2a:00.0",
        "total_memory": 80 * 2**30,
        "architecture": "sm_90",
        "vendor": "nvidia",
        "capability": [9, 0],
        "compute_units": 132,
        "warp_size": 32,
        "shared_memory_per_block": 227 * 2**10,
        "l2_cache_size": 50 * 2**20,
        "is_integrated": False,
        "reported_dtypes": None,
        "slug": "NVIDIA_H100_80GB_HBM3_sm_90",
    }


def test_an_integrated_gpu():
    plug_in(ORIN)
    assert (
        accel.list_devices()[0].is_integrated is accel.get_device_properties().is_integrated is True
    )


def test_torchs_own_ways_to_name_a_device():
    for query in (accel.get_device_name, accel.get_device_uuid, accel.get_device_properties):
        assert query(device=1) == query(torch.cuda.device(1)) == query(1) != query(0)
    unchanged = torch.cuda.device(-1)
    for index in (0, 2, 1):
        torch.cuda.set_device(index)
        assert accel.get_device_properties(unchanged).device.index == index
    with pytest.raises(ValueError, match="index 256 is out of range"):
        accel.get_device_name(torch.cuda.device(256))
    assert isinstance(unchanged, accel.Device)


def test_a_uuid_with_a_zero_byte_is_whole_and_the_same_as_torchs():
    found = accel.get_device_uuid(1)
    assert found == uuid.UUID("13096139-7ada-8313-ee08-000dd8540fe1")
    assert list(found.bytes) == list(torch.cuda.get_device_properties(1).uuid.bytes)


def test_under_mig_the_identity_is_the_instances():
    plug_in(MIG_2G, dataclasses.replace(MIG_1G, name=H100.name))
    for index, gpu in enumerate([MIG_2G, MIG_1G]):
        properties = accel.get_device_properties(index)
        assert str(properties.uuid) == gpu.mig_uuid
        assert properties.vendor_id == f"MIG-{gpu.mig_uuid}"


@pytest.mark.parametrize(
    ("raw", "name"),
    [
        (b"NVIDIA H100 NVL MIG 3g.47gb", "NVIDIA H100 NVL MIG 3g.47gb"),
        (b"  Tesla T4   ", "Tesla T4"),
        (b"RTX \xf8\x95 4090", "RTX \ufffd\ufffd 4090"),
        (b" ", "sm_90"),
    ],
)
def test_names_as_drivers_give_them(raw, name):
    plug_in(dataclasses.replace(H100, name=os.fsdecode(raw)))
    assert accel.list_devices()[0].name == name
    assert accel.current_device_name() == name
    assert torch.ops.torch_accel_ext.get_device_name() == name


def test_a_driver_without_pci_addresses(monkeypatch):
    monkeypatch.setenv("SIMULATED_CUDA_FAULT", "no-pci")
    assert accel.list_devices()[0].pci_bus_id is None
    assert accel.get_device_properties().pci_bus_id is None


def test_a_drivers_error_is_raised_and_not_kept():
    os.environ["SIMULATED_CUDA_FAULT"] = "pci-error"
    with pytest.raises(RuntimeError, match=r"cuDeviceGetPCIBusId failed.*CUDA error 999"):
        accel.get_device_properties()
    assert accel.current_device_name() == H100.name
    del os.environ["SIMULATED_CUDA_FAULT"]
    assert accel.get_device_properties().pci_bus_id == H100.pci


def test_a_driver_that_knows_no_instances_never_gives_the_cards_uuid_for_one():
    plug_in(MIG_1G, A100)
    os.environ["SIMULATED_CUDA_FAULT"] = "old"
    assert [device.uuid for device in accel.list_devices()] == [None, uuid.UUID(A100.uuid)]


@pytest.mark.slow
def test_another_vendors_cuda_without_nvidias_driver():
    code = f"""
        import json, types, torch, torch_accel_ext as accel
        theirs = types.SimpleNamespace(name="MetaX C500", uuid={A100.uuid!r}, major=8, minor=0)
        vars(torch.cuda).update(
            is_available=lambda: True, _lazy_init=lambda: None, device_count=lambda: 1,
            current_device=lambda: 0, get_device_properties=lambda index: theirs,
        )
        listed = accel.list_devices()
        assert listed == [accel.get_device_properties()]
        print(json.dumps(listed[0].to_dict()))
    """
    result = run_python(code, env={"LD_PRELOAD": None, "LD_LIBRARY_PATH": None}, cold=True)
    assert accel.DeviceProperties.from_dict(json.loads(result.stdout)) == accel.DeviceProperties(
        torch.device("cuda", 0), "MetaX C500", uuid.UUID(A100.uuid), capability=(8, 0)
    )


@pytest.mark.filterwarnings("ignore:CUDA initialization")
def test_a_driver_that_does_not_start(monkeypatch):
    monkeypatch.setenv("SIMULATED_CUDA_FAULT", "803")
    assert accel.list_devices() == []
    with pytest.raises(accel.NoAcceleratorError, match=r"did not start.*CUDA error 803"):
        accel.current_device_name()


def test_import_touches_no_device_and_the_first_query_starts_cuda():
    run_python("import torch_accel_ext as a; a.current_accelerator(); a.get_device_name('cpu')")
    assert starts() == []
    assert not torch.cuda.is_initialized()
    accel.current_device_name()
    assert torch.cuda.is_initialized()


def test_no_query_creates_a_context_or_switches_the_device(driver):
    for device in (None, 0, 1, 2):
        accel.get_device_properties(device)
    accel.list_devices()
    assert driver.simulatedContexts() == 0
    assert torch.cuda.current_device() == 0


def test_a_repeated_query_leaves_the_driver_alone(driver):
    accel.get_device_name(1)
    before = driver.simulatedQueries()
    assert before > 0
    accel.get_device_name("cuda:1"), accel.get_device_uuid(1), accel.get_device_properties(1)
    assert driver.simulatedQueries() == before


@pytest.mark.parametrize("device", [None, 0, 1])
def test_a_query_after_a_bad_fork_says_what_to_do(device):
    accel.current_device_name()
    error = in_fork(lambda: accel.get_device_name(device))
    assert isinstance(error, RuntimeError)
    assert "forked after it started" in str(error)
    assert "list_devices()" in str(error)


@pytest.mark.native
def test_cuda_can_be_named_while_privateuse1_is_the_accelerator():
    assert accel.current_device_name() == H100.name
    accel.testing.simulate(["Other"])
    torch.cuda.set_device(1)
    assert (accel.current_device_name(), accel.get_device_name("cuda")) == ("Other", A100.name)
