"""Tensors on fake devices."""

import dataclasses
import io
import os
import random
import re
import resource
import threading

import pytest
import torch

import card_behaviours
import opinfo
import torch_accel_ext as accel
from helpers import in_fork, in_threads
from simulated_cuda import starts
from torch_accel_ext.testing import NeedsRealDeviceError, card, fake_devices

pytestmark = pytest.mark.native
OTHER_TYPES = pytest.mark.parametrize(
    ("key", "device"), [("MI300X", "cuda:1"), ("Max1550", "xpu:1"), ("M3Max", "mps:0")]
)


def on(key, count=2, **changes):
    cards = [dataclasses.replace(card(key), **changes)] * (1 if key == "M3Max" else count)
    return fake_devices(cards, patch_torch=True)


@pytest.mark.parametrize("name", card_behaviours.TABLE)
def test_a_fake_does_what_the_card_does(name):
    with on("H100"):
        card_behaviours.TABLE[name]()


@pytest.mark.cuda
@pytest.mark.parametrize("name", [n for n, row in card_behaviours.TABLE.items() if not row.kernels])
def test_and_so_does_torch_over_the_simulated_driver(driver, name):
    card_behaviours.TABLE[name]()


def test_the_operators_give_the_cpus_values_and_gradients():
    with on("H100"):
        ops = opinfo.dense_float32()
        wrong = {opinfo.name_of(op): why for op in ops if (why := opinfo.difference(op, "cuda:1"))}
    assert len(ops) > 600
    assert len(wrong) <= len(ops) / 100
    # The card lacks these too.
    lacks = re.compile("'CUDA' backend|other than `gels` is not supported on CUDA")
    assert {name: why for name, why in wrong.items() if not lacks.search(why)} == {}


@pytest.mark.parametrize("key", ["H100", "Max1550", "M3Max"])
def test_a_sample_of_operators_in_place_and_with_out_stays_on_the_fake(key):
    """`nox -s sweep` takes them all."""
    with on(key):
        ops, share = opinfo.database(), 1 if "WHOLE_SWEEP" in os.environ else 16
        sample = random.Random(key).sample(ops, len(ops) // share)
        sample += [op for op in ops if op.name in ("conj_physical", "mode", "svd")]
        assert [found for op in sample for found in opinfo.escapes(op, torch.device(0))] == []


def test_short_sums_in_half_precision_are_near_the_cpus():
    """The card rounds after each term, which is the fake's own arithmetic."""
    names = "index_add scatter scatter_add scatter_reduce cumsum cumprod"
    ops = [op for op in opinfo.database() if op.name in names.split()]
    assert len(ops) >= 6
    calls = [(op, sample) for op in ops for sample in op.sample_inputs("cpu", torch.half)]
    with on("H100"):
        for op, sample in calls:
            expected = op(sample.input, *sample.args, **sample.kwargs)
            moved = sample.transform(
                lambda value: value.cuda() if torch.is_tensor(value) else value
            )
            ways = [op, op.inplace_variant] if expected.dtype == torch.half else [op]
            for way in ways:
                found = way(moved.input, *moved.args, **moved.kwargs).cpu()
                torch.testing.assert_close(found, expected, rtol=0.01, atol=0.05, equal_nan=True)


@OTHER_TYPES
def test_a_sample_of_operators_on_the_other_types(key, device):
    with on(key):
        ops = [op for op in opinfo.dense_float32() if "histogram" not in op.name]
        sample = random.Random(key).sample(ops, 60) + [
            op for op in ops if "dot_product_at" in op.name
        ]
        wrong = {op.name: opinfo.difference(op, device) for op in sample if "cpu" not in op.name}
    # See test_lacking.py and card_behaviours.py.
    lacks = re.compile("float64|not currently implemented for the MPS|other than `gels`")
    assert {name: why for name, why in wrong.items() if why and not lacks.search(why)} == {}


@pytest.mark.slow
@pytest.mark.saving
def test_the_dtypes_are_those_that_opinfo_lists_for_cuda():
    """Beside the judge, this is a second source, and one that real cards keep true."""
    with on("H100"):
        laxer, stricter = opinfo.dtype_gaps()
    assert laxer.keys() - {"norm", "norm.inf", "torch._scaled_mm", "torch._scaled_mm_v2"} == set()
    assert stricter.keys() - {"scatter", "sparse.sampled_addmm"} == set()


@OTHER_TYPES
def test_training_on_the_other_types(key, device):
    def train(device):
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Conv1d(2, 4, 3), torch.nn.BatchNorm1d(4), torch.nn.LSTM(6, 2)
        ).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=True)
        for batch in torch.utils.data.DataLoader(torch.rand(4, 2, 8), 2):
            torch.compile(lambda y: y.square().sum(), backend="aot_eager")(
                model(batch.to(device, non_blocking=True))[0]
            ).backward()
            optimizer.step()
        torch.save(model.state_dict(), file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))["0.weight"]

    with on(key):
        found, module = train(device), torch.get_device_module()
        assert found.device == torch.device(device)
        torch.testing.assert_close(found.cpu(), train("cpu"))
        with pytest.raises(RuntimeError, match=card_behaviours.MIXED):
            found + found.cpu()
        start, end = module.Event(enable_timing=True), module.Event(enable_timing=True)
        start.record()
        draws = [torch.manual_seed(1) and torch.rand(2, device=device).tolist() for _ in range(2)]
        end.record()
        module.synchronize()
        assert draws[0] == draws[1]
        assert start.elapsed_time(end) > 0


@pytest.mark.parametrize(
    ("key", "error", "words"),
    [("M3Max", TypeError, "doesn't support float64"), ("ArcA770", RuntimeError, "aspect fp64")],
)
def test_a_card_without_float64(key, error, words):
    with on(key):
        x = torch.ones(2, device=torch.device(0))
        card_behaviours.refused(
            error,
            words,
            x.double,
            lambda: x.sum(dtype=torch.float64),
            lambda: torch.ones(1, dtype=torch.float64).to(x.device),
        )
        assert (x * 0.5).cpu().double().tolist() == [0.5, 0.5]


def test_a_card_without_fp8():
    with on("A100-40GB"):
        card_behaviours.fp8_products_need_the_hardware()


def test_a_checkpoint_from_a_second_card():
    with on("H100"):
        torch.save(torch.ones(1, device="cuda:1"), file := io.BytesIO())
    with on("H100", 1):
        with pytest.raises(RuntimeError, match=r"device_count\(\) is 1"):
            torch.load(io.BytesIO(file.getvalue()))
        assert torch.load(io.BytesIO(file.getvalue()), map_location="cuda:0").item() == 1


def test_each_card_has_its_own_memory():
    with on("T4", total_memory=2**20):
        kept = torch.empty(2**20, dtype=torch.uint8, device="cuda:1")
        assert [torch.cuda.mem_get_info(i)[0] for i in range(2)] == [2**20, 0]
        card_behaviours.refused(
            torch.OutOfMemoryError, "GPU 1", kept.clone, lambda: kept.resize_(2**21)
        )
        assert kept.to("cuda:0").numel() == 2**20


def test_what_the_host_has_no_room_for_needs_a_real_card():
    with on("H100", total_memory=2**50):
        x = torch.ones(2**21, device="cuda")
        card_behaviours.refused(
            NeedsRealDeviceError,
            "a smaller card would do",
            lambda: torch.empty(2**45, device="cuda"),
            lambda: x[:, None] * x,
        )


def test_kernels_that_need_a_real_card():
    with on("H100"):
        x = torch.ones(2, 2, device="cuda")
        for thing, call in [
            ("quantized tensors", lambda: torch.quantize_per_tensor(x, 1.0, 0, torch.qint8)),
            ("compiled GPU kernel", lambda: torch._fused_dropout(x, 0.5)),
        ]:
            card_behaviours.refused(NeedsRealDeviceError, thing, call)


@pytest.mark.cuda
def test_triton_sees_the_card_only_inside_the_block():
    with on("H100"):
        import triton

        assert triton.runtime.driver.active.get_current_target().arch == 90
    active = vars(type(triton.runtime.driver)).get("active")
    assert active is None or active.fget.__module__.startswith("triton")


def test_a_librarys_operator_in_python_keeps_its_devices():
    library = torch.library.Library("mylib", "DEF")
    for name, key in [("on_cpu", "CPU"), ("on_card", "CUDA")]:
        library.define(f"{name}(Tensor x) -> bool")
        library.impl(name, lambda x: x.is_cuda, key)
    with on("H100"):
        x = torch.ones(1, device="cuda")
        assert torch.ops.mylib.on_card(x)
        with pytest.raises(NotImplementedError, match="'CUDA' backend"):
            torch.ops.mylib.on_cpu(x)


def test_no_operator_copies_its_arguments():
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    with on("H100"):
        x = torch.ones(2**26, device="cuda")
        before, address = peak(), x.data_ptr()
        assert x.add_(x).sum().item() == 2**27
        assert x.data_ptr() == address
        assert peak() - before < x.nbytes / 4


def uses_of(tensor):
    return lambda: tensor + 1, tensor.cpu, tensor.sum, lambda: tensor[:1].tolist(), tensor.__repr__


@pytest.mark.parametrize("key", ["H100", "Max1550", "M3Max"])
def test_a_tensor_that_outlives_its_block(key):
    with on(key):
        stale, kept = torch.ones(2, device=torch.device(0)), torch.ones(2).pin_memory()
    card_behaviours.refused(RuntimeError, "outlived", *uses_of(stale))
    with on(key):
        card_behaviours.refused(RuntimeError, "outlived", *uses_of(stale))
    assert kept.tolist() == [1, 1]


def test_a_future_that_outlives_its_block():
    with on("H100"):
        future = torch.futures.Future(devices=["cuda:0"])
        future.set_result(torch.ones(2, device="cuda"))
    card_behaviours.refused(RuntimeError, "outlived", *uses_of(future.value()))
    del future  # Its destructor selects the device.


@pytest.mark.parametrize("is_imported_before", [False, True])
def test_compiled_code_selects_among_each_blocks_devices(is_imported_before):
    def last(x):
        with torch.cuda.device(torch.cuda.device_count() - 1):
            return x + 1, torch.cuda.current_device()

    if is_imported_before:
        torch.compiler.reset()
    for count in (2, 3):
        with on("H100", count):
            found, index = torch.compile(last)(torch.ones(1, device="cuda"))
            assert (found.item(), index, torch.cuda.current_device()) == (2, count - 1, 0)


def test_the_profiler_sees_the_operators(capfd):
    kinds = torch.profiler.ProfilerActivity
    with on("H100"), torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA]) as profile:
        torch.ones(2, device="cuda").sin()
    assert "aten::sin" in [event.key for event in profile.key_averages()]
    assert "Failed to record" not in capfd.readouterr().err


def test_an_outer_blocks_tensor_waits_for_the_inner_block():
    with on("H100"):
        outer = torch.ones(2, device="cuda:1")
        torch.cuda.set_device(1)
        with on("T4"):
            assert (torch.cuda.current_device(), torch.cuda.memory_allocated(1)) == (0, 0)
            card_behaviours.refused(RuntimeError, "an outer fake_devices", *uses_of(outer))
        assert (torch.cuda.current_device(), outer.sum().item()) == (1, 2)


@pytest.mark.cuda
@pytest.mark.parametrize("is_started", [False, True])
def test_real_and_fake_memory_never_meet(driver, is_started):
    real = torch.empty(2, device="cuda") if is_started else None
    with on("H100"):
        stale = torch.ones(2, device="cuda")
        if is_started:
            uses = *uses_of(real), lambda: stale.copy_(real)
            card_behaviours.refused(RuntimeError, "a real tensor on cuda:0", *uses)
    assert len(starts()) == is_started
    card_behaviours.refused(RuntimeError, "outlived", *uses_of(stale))
    fresh = torch.empty(128, device="cuda:2")  # The real runtime starts, if it has not.
    assert torch.cuda.memory_allocated(2) == fresh.nbytes
    assert accel.get_device_name(2) == torch.cuda.get_device_name(2)
    card_behaviours.refused(RuntimeError, "outlived", *uses_of(stale))


def backward(device):
    x = torch.ones(2, device=device, requires_grad=True)
    (x * 3).sum().backward()
    return x.grad.tolist()


def test_autograd_serves_any_later_machine_and_any_fork():
    for count in (1, 8):
        with on("H100", count):
            assert in_threads(lambda i: backward(f"cuda:{i}"), count) == [[3, 3]] * count
    if not torch.version.cuda:  # There, autograd starts threads for the simulated driver's cards.
        assert in_fork(lambda: backward("cpu")) == [3, 3]


def test_forks_while_threads_allocate():
    def work(role):
        if role == 0:
            try:
                return [in_fork(afresh) for _ in range(10)]
            finally:
                done.set()
        while not done.is_set():
            allocate(role % 2)

    def allocate(index):
        (torch.rand(4, device=f"cuda:{index}") + 1).cpu().pin_memory()

    def afresh():
        with on("T4"):
            return torch.ones(2, device="cuda").sum().item()

    done = threading.Event()
    with on("H100"):
        allocate(0)  # A fork must not find one of torch's own statics half made.
        assert in_threads(work, 4)[0] == [2] * 10
        assert torch.cuda.memory_allocated(0) == torch.cuda.memory_allocated(1) == 0
