"""Triton's kernels on fake cards. Each is compared with the same work in torch."""

import pytest
import torch

from helpers import ROOT, run_python
from torch_accel_ext.testing import NeedsRealDeviceError, card, fake_devices

pytestmark = [pytest.mark.native, pytest.mark.cuda]


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("key", ["H100", pytest.param("MI300X", marks=pytest.mark.recent)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_kernels_give_torchs_values(key, dtype):
    import triton

    import triton_samples as kernels  # Before the block, as at the top of a test's module.

    with fake_devices([card(key)] * 2, patch_torch=True), torch.cuda.device(1):
        x, y = torch.randn(2, 16, 16, device="cuda").to(dtype)
        out = torch.empty_like(x)
        configs = [triton.Config({"BLOCK": size}) for size in (64, 128)]
        tuned = triton.autotune(configs, key=["count"])(kernels.scaled_sum)
        tuned[lambda meta: [256 // meta["BLOCK"]]](x, y, out, 250)
        assert out.flatten()[:250].equal(torch.where(x < y, x * y + x, y).flatten()[:250])
        kernels.rows[(16,)](x, out, WIDTH=16)
        torch.testing.assert_close(out, x.softmax(1) + x.sum(1, True), atol=0.02, rtol=0.02)
        kernels.product[(1,)](x, y, out := out.float(), SIZE=16)
        torch.testing.assert_close(out, x.float() @ y.float())


@fake_devices([card("H100")], patch_torch=True)
def test_what_the_card_refuses_is_no_skip():
    import triton

    import triton_samples as kernels

    x = torch.ones(16, 16, device="cuda")
    with pytest.raises(ValueError, match=r"\(at 1\) cannot be accessed from Triton \(cpu tensor"):
        kernels.rows[(16,)](x, x.cpu(), WIDTH=16)
    with pytest.raises(triton.CompilationError):
        kernels.rows[(16,)](x, x, WIDTH=12)
    with pytest.raises(NeedsRealDeviceError, match=r"inline assembly.*the kernel assembly"):
        kernels.assembly[(1,)](x)
    with pytest.raises(NeedsRealDeviceError, match=r"libdevice.*the kernel library"):
        kernels.library[(1,)](x)
    assert x.sum() == 256


@fake_devices([card("H100")], patch_torch=True)
def test_the_compiled_kernels_rules_hold_where_the_interpreters_differ():
    import triton_samples as kernels

    floats = torch.tensor([0, 0, 0, 0, 1.97, 500], device="cuda")
    halves, narrow = floats.new_full([1], 1000).half(), floats.new_full([1], 3).bfloat16()
    small = floats[:2].to(torch.float8_e4m3fn)
    kernels.numbers[(1,)](halves, narrow, floats, small, 1e3, 1 + 2.0**-40)
    assert (floats[:3].tolist(), small.float().tolist()) == ([12, 1e6, -1], [2, 448])
    assert floats[3] == 1 or torch.__version__ < "2.9"  # Its Triton passes a float32.


def test_a_card_without_fp8_refuses_it():
    import triton

    import triton_samples as kernels

    def multiply(key):
        with fake_devices([card(key)], patch_torch=True):
            x = torch.ones(32, 32).to(torch.float8_e4m3fn).cuda()
            kernels.product[(1,)](x, x, out := torch.empty(32, 32, device="cuda"), SIZE=32)
            return out.unique().tolist()

    with pytest.raises(triton.CompilationError):
        multiply("A100-40GB")
    assert multiply("L4") == [32]


@fake_devices([card("H100")], patch_torch=True)
def test_a_kernel_inside_a_compiled_function_after_one_that_ran():
    import triton_samples as kernels

    def call(x):
        kernels.rows[(2,)](x, out := torch.empty_like(x), WIDTH=4)
        return out * 2

    x = torch.randn(2, 4, device="cuda")
    expected = call(x)
    torch.testing.assert_close(expected, 2 * (x.softmax(1) + x.sum(1, True)))
    torch.testing.assert_close(torch.compile(call, fullgraph=True)(x), expected)


@fake_devices("ArcB580", patch_torch=True)
def test_an_error_in_a_kernel_that_nothing_compiles_is_no_skip():
    import triton_samples as kernels

    with pytest.raises(RuntimeError, match=r"kernel misspelt fails .* NameError.*'sx'") as caught:
        kernels.misspelt[(1,)](torch.ones(1, device="xpu"))
    assert caught.type is RuntimeError


@fake_devices("H100", patch_torch=True)
def test_a_kernel_stays_within_the_cards_memory():
    import triton_samples as kernels

    x, out = torch.ones(10, device="cuda"), torch.zeros(16, device="cuda")
    with pytest.raises(RuntimeError, match="kernel copy stores to byte 40 of a tensor of 40 bytes"):
        kernels.copy[(1,)](out, x, 16, 1024, BLOCK=1024)
    with pytest.raises(RuntimeError, match="kernel count stores to byte 40"):
        kernels.count[(1,)](x, BLOCK=16)
    with pytest.raises(RuntimeError, match=r"kernel copy loads from 0x\w+, which is in no tensor"):
        kernels.copy[(1,)](x, out, 16, 16, BLOCK=16, START=2**44)
    kernels.copy[(1,)](x, out, 16, 11, BLOCK=16)  # A card reads past the end, and gets anything.
    assert str(out[9:12].tolist()) == "[1.0, nan, 0.0]"
    kernels.indirect[(1,)](torch.tensor([x[1:].data_ptr()], device="cuda"))
    assert x[:3].tolist() == [1, 7, 1]


@pytest.mark.recent
@fake_devices([card("H100")], patch_torch=True)
def test_a_tensor_descriptor_pads_and_clips_its_block():
    import triton

    import triton_samples as kernels

    x, out = torch.randn(3, 16, device="cuda"), torch.full((6, 16), 7.0, device="cuda")
    with pytest.raises(RuntimeError, match="no allocator was set"):
        kernels.described[(1,)](x, out, 3, 5)
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    kernels.described[(1,)](x, out, 3, 5)
    assert out.tolist() == [*x.tolist(), [0] * 16, [0] * 16, [7] * 16]


def test_a_program_may_look_for_triton_before_it_imports_it():
    code = f"""
        import importlib.util, sys, torch, torch_accel_ext
        assert importlib.util.find_spec("triton") and importlib.util.find_spec("triton")
        sys.path.append({str(ROOT / "test/fakes")!r})
        import triton_samples
        triton_samples.count[(3,)](x := torch.zeros(2, device="cuda"), BLOCK=2)
        print(x.tolist())
    """
    assert run_python(code, env={"TORCH_ACCEL_EXT_FAKE_DEVICES": "H100"}).stdout == "[3.0, 3.0]\n"


def test_too_much_shared_memory_is_refused_and_autotuning_skips_it():
    import triton

    import triton_samples as kernels

    def tune():
        x, out = torch.ones(32, 512).half().cuda(), torch.empty(32, 32, device="cuda")
        configs = [triton.Config({"STEP": 128}, num_stages=stages) for stages in (9, 2, 3)]
        tuned = triton.autotune(configs, key=[])(kernels.deep_product)
        tuned[(1,)](x, x, out, 512, 32)
        assert out.unique().tolist() == [512]
        return tuned.best_config.num_stages, (x, x, out, 512, 32, 128)

    # Eight stages of two tiles are 128 KiB. A block may have 99 KiB here, and 163 on an A100.
    with fake_devices("RTX3090", patch_torch=True):
        stages, arguments = tune()
        assert stages == 2
        with pytest.raises(triton.OutOfResources, match=r"shared memory.*limit: 101376"):
            kernels.deep_product[(1,)](*arguments, num_stages=9)
    with fake_devices("A100-40GB", patch_torch=True):
        assert tune()[0] == 9


@pytest.mark.parametrize(
    ("key", "warps"), [("H100", 32), pytest.param("MI300X", 16, marks=pytest.mark.recent)]
)
def test_the_launchers_limits(key, warps):
    import triton

    import triton_samples as kernels

    with fake_devices([card(key)] * 2, patch_torch=True):
        x = torch.zeros(2, device="cuda")
        kernels.count[(1,)](x, BLOCK=2, num_warps=warps)
        refusals = triton.OutOfResources, RuntimeError  # An early Triton leaves it to the driver.
        with pytest.raises(refusals, match=r"threads, Required: 2048|CUDA\]: invalid argument"):
            kernels.count[(1,)](x, BLOCK=2, num_warps=2 * warps)
        with pytest.raises(ValueError, match="cannot be accessed from Triton"):
            kernels.count[(1,)](x.to("cuda:1"), BLOCK=2, num_warps=warps)
        with pytest.raises(OverflowError):
            kernels.count[(2**31, 0)](x, BLOCK=2, num_warps=warps)
        kernels.count[(0, 2**16)](x, BLOCK=2, num_warps=warps)  # Nothing is launched.
        if key == "H100":
            with pytest.raises(RuntimeError, match=r"Triton Error \[CUDA\]: invalid argument"):
                kernels.count[(1, 1, 2**16)](x, BLOCK=2, num_warps=warps)
        assert x.tolist() == [1, 1]
