import pytest
import torch

import torch_accel_ext as accel
from helpers import add_plugin
from simulated_cuda import H100, starts


def named(prefix):
    return lambda index: accel.DeviceProperties(torch.device("cpu"), f" {prefix} {index} ")


def test_it_outranks_the_backend_and_the_cache_and_keeps_the_range(start_machine):
    kind = start_machine()
    assert accel.current_device_name() == H100.name
    accel.register_backend(kind, named("Mine"))
    torch.accelerator.set_device_index(2)
    assert accel.get_device_properties() == accel.DeviceProperties(torch.device(kind, 2), "Mine 2")
    assert accel.get_device_name(0) == "Mine 0"
    with pytest.raises(ValueError, match="0 to 2"):
        accel.get_device_name(3)


def test_it_outranks_a_device_module():
    add_plugin("npu", get_device_name=lambda index: "Vendor's", current_device=lambda: 1)
    accel.register_backend("npu", named("Mine"), count=lambda: 3)
    assert accel.current_device_name() == "Mine 1"
    assert [device.name for device in accel.list_devices()] == ["Mine 0", "Mine 1", "Mine 2"]


@pytest.mark.cuda
def test_listing_calls_it_in_this_process_and_starts_nothing(driver):
    accel.register_backend("cuda", named("Mine"), count=lambda: 1)
    assert [device.name for device in accel.list_devices()] == ["Mine 0"]
    assert starts() == []
    accel.register_backend("cuda", named("Mine"))
    assert len(accel.list_devices()) == 3
    assert not driver.simulatedStarted()


def test_a_type_that_torch_only_knows_by_name():
    before = accel.current_accelerator()
    accel.register_backend("ipu", [named("IPU")(0)].__getitem__)
    assert accel.get_device_name("ipu") == "IPU 0"
    assert accel.current_accelerator() == before
    with pytest.raises(ValueError, match="no device 1"):
        accel.get_device_name("ipu:1")


def test_a_provider_that_raises_does_not_poison_the_cache():
    calls = []

    def describe(index):
        calls.append(index)
        if len(calls) <= 2:
            raise ZeroDivisionError("not yet")
        return named("IPU")(index)

    accel.register_backend("ipu", describe)
    for query in (accel.get_device_name, torch.ops.torch_accel_ext.get_device_name):
        with pytest.raises(ZeroDivisionError, match="not yet"):
            query("ipu")
    assert accel.get_device_name("ipu") == accel.get_device_name("ipu:0") == "IPU 0"
    assert len(calls) == 3


def test_an_answer_in_flight_does_not_outlive_its_provider():
    def describe(index):
        accel.register_backend("ipu", named("New"))
        return named("Old")(index)

    accel.register_backend("ipu", describe)
    assert [accel.get_device_name("ipu") for _ in range(2)] == ["Old 0", "New 0"]


@pytest.mark.parametrize(
    ("arguments", "count", "error", "message"),
    [
        (("nonesuch", named("x")), None, ValueError, "'nonesuch' is not a device type"),
        (("cpu:0", named("x")), None, ValueError, "no index"),
        ((0, named("x")), None, TypeError, "device_type"),
        (("cpu", "name"), None, TypeError, "describe must be callable"),
        (("cpu", named("x")), 2, TypeError, "count must be callable"),
    ],
)
def test_bad_arguments(arguments, count, error, message):
    with pytest.raises(error, match=message):
        accel.register_backend(*arguments, count=count)


@pytest.mark.parametrize(
    ("describe", "count", "error", "message"),
    [
        (str, None, TypeError, "must return DeviceProperties, not '0'"),
        (named("x"), lambda: "2", TypeError, "must return an int >= 0, not '2'"),
        (named("x"), lambda: 0, accel.NoAcceleratorError, "no visible device"),
    ],
)
def test_bad_answers(describe, count, error, message):
    accel.register_backend("ipu", describe, count=count)
    with pytest.raises(error, match=message):
        accel.get_device_name("ipu:0")
