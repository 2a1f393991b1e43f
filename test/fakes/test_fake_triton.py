"""Triton's kernels on fake cards. Each is compared with the same work in torch."""

import pytest
import torch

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
    with pytest.raises(NeedsRealDeviceError, match="the kernel assembly, on which Triton's interp"):
        kernels.assembly[(1,)](x)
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
