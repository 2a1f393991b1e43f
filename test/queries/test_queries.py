"""The questions about one device, on CUDA over the simulated driver and on simulate()."""

import sys

import numpy
import pytest
import torch

import torch_accel_ext as accel
from helpers import in_threads, run_python
from simulated_cuda import A100, H100, MACHINE, T4

OPS = torch.ops.torch_accel_ext
QUERIES = [
    accel.get_device_name,
    accel.get_device_uuid,
    accel.get_device_properties,
    OPS.get_device_name,
    OPS.get_device_uuid,
]


def test_answers_follow_the_current_device(start_machine):
    kind = start_machine()
    assert accel.current_accelerator() == torch.device(kind)
    for index in (0, 2, 1, 0):
        torch.accelerator.set_device_index(index)
        gpu = MACHINE[index]
        assert accel.current_device_name() == accel.get_device_name() == gpu.name
        assert accel.get_device_name(kind) == accel.get_device_name(torch.device(kind)) == gpu.name
        assert OPS.get_device_name() == gpu.name
        assert str(accel.get_device_uuid()) == OPS.get_device_uuid() == gpu.uuid
        assert accel.get_device_properties().device == torch.device(kind, index)


def test_every_spelling_of_a_device(start_machine):
    kind = start_machine()
    for device in (1, f"{kind}:1", torch.device(kind, 1)):
        assert accel.get_device_name(device) == OPS.get_device_name(device) == A100.name
        assert str(accel.get_device_uuid(device)) == OPS.get_device_uuid(device) == A100.uuid
    assert accel.get_device_name(numpy.int64(2)) == T4.name
    assert torch.accelerator.current_device_index() == 0


def test_each_thread_gets_its_own_device(start_machine):
    start_machine()
    torch.accelerator.set_device_index(2)

    def ask(index):
        torch.accelerator.set_device_index(index)
        return accel.current_device_name()

    assert in_threads(ask, 2) == [H100.name, A100.name]
    assert accel.current_device_name() == T4.name


def test_an_index_out_of_range_never_wraps_around(start_machine):
    kind = start_machine()
    accel.get_device_name(0), accel.get_device_name(1)
    for query in QUERIES:
        for index in (3, -1, 127, 128, 255, 256, 257, -256, 2**32):
            for device in (index, f"{kind}:{index}"):
                with pytest.raises(ValueError, match=rf"index {index} .*0 to 2$"):
                    query(device)
    with pytest.raises(ValueError, match=f"index {2**64} "):
        accel.get_device_name(2**64)
    with pytest.raises(ValueError, match="out of range"):
        accel.get_device_name(torch.device(kind, 3))


@pytest.mark.parametrize(
    "text", ["", "gpu", "CPU", "cpu:", "cpu:x", "cpu:01", " cpu", "0", "cpu\0"]
)
def test_a_malformed_string_names_itself_and_the_valid_types(text):
    for query in QUERIES:
        with pytest.raises(ValueError, match=r"is not a device.*'cpu'") as caught:
            query(text)
        assert repr(text) in str(caught.value)


@pytest.mark.parametrize("device", ["xpu:0", "mps", "xla:0", "mtia", "hpu", "meta"])
def test_an_absent_device_type(device):
    with pytest.raises(ValueError, match=rf"no '{device.split(':')[0]}' backend.*'cpu'"):
        accel.get_device_name(device)


@pytest.mark.parametrize("device", [True, False, 1.0, [0], torch.tensor(0)])
def test_a_wrong_type(device):
    for query in [*QUERIES, accel.is_accelerator]:
        with pytest.raises(TypeError, match="device must be None, an int, a str or a torch"):
            query(device)


@pytest.mark.cuda
def test_no_visible_device(driver, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for query in QUERIES:
        for device in (None, 0, "cuda", "cuda:0"):
            with pytest.raises(accel.NoAcceleratorError, match="CUDA_VISIBLE_DEVICES=''"):
                query(device)
    with pytest.raises(ValueError, match="index -1"):
        accel.get_device_name(-1)


def test_no_accelerator_says_which_part_is_missing():
    code = """
        import torch_accel_ext as accel
        assert accel.list_devices() == []
        try:
            accel.current_device_name()
        except accel.NoAcceleratorError as error:
            print(error)
    """
    message = run_python(code, env={"CUDA_VISIBLE_DEVICES": ""}, cold=True).stdout
    if torch.version.cuda:
        assert "no NVIDIA driver" in message or "no device was visible" in message
    else:
        assert "built without one" in message


@pytest.mark.native
def test_the_binding_of_the_rfc(start_machine):
    start_machine()
    torch.accelerator.set_device_index(1)
    assert accel._C._accelerator_getDeviceName() == A100.name


@pytest.mark.native
def test_a_repeated_query_goes_through_that_binding_and_stays_in_it(start_machine):
    kind = start_machine()
    calls = []

    def record(frame, event, function):
        if event in ("call", "c_call"):
            calls.append(frame.f_code.co_name if event == "call" else function.__name__)

    for query, *arguments in [
        [accel.current_device_name],
        *([accel.get_device_name, d] for d in (1, kind, f"{kind}:2", torch.device(kind, 1))),
    ]:
        query(*arguments)
        sys.setprofile(record)
        query(*arguments)
        sys.setprofile(None)
        assert calls == [query.__name__, "_accelerator_getDeviceName", "setprofile"]
        calls.clear()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_keeps_no_stale_name(start_machine):
    start_machine()
    source = "def f():\n  return torch.ops.torch_accel_ext.get_device_name()\n"
    unit = torch.jit.CompilationUnit(source)
    assert [unit.f() for _ in range(4)] == [H100.name] * 4
    torch.accelerator.set_device_index(2)
    assert unit.f() == T4.name


@pytest.mark.recent
def test_is_accelerator_agrees_with_aten():
    import ctypes

    library = ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cpu.so")
    in_aten = library._ZN2at11accelerator13isAcceleratorEN3c1010DeviceTypeE
    in_aten.restype = ctypes.c_bool
    for name in ("CPU", "CUDA", "HIP", "HPU", "IPU", "MPS", "MTIA", "Meta", "XLA", "XPU", "VE"):
        member = getattr(torch._C._autograd.DeviceType, name)
        assert accel.is_accelerator(name.lower()) == in_aten(member.value), name
    assert accel.is_accelerator("privateuseone")
    assert accel.is_accelerator(torch.device("cuda", 5))
    assert accel.current_accelerator() == torch.accelerator.current_accelerator()


def test_install_makes_the_rfcs_example_run(start_machine):
    start_machine()
    assert not hasattr(torch.accelerator, "current_device_name")
    accel.install()
    accel.install()
    assert torch.accelerator.is_available()
    assert torch.accelerator.current_device_name() == H100.name
    assert torch._C._accelerator_getDeviceName() == H100.name
    assert torch.accelerator.get_device_name(2) == T4.name
    assert str(torch.accelerator.get_device_uuid(2)) == T4.uuid


def test_install_replaces_nothing():
    torch.accelerator.current_device_name = existing = object()
    before = dict(vars(torch.accelerator))
    accel.install()
    assert torch.accelerator.current_device_name is existing
    assert before.items() <= vars(torch.accelerator).items()
