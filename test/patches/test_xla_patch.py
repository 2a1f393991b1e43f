"""Runs the XLA patch's own lines in place of libtorch's, with a stand-in backend."""

import textwrap

import pytest

from helpers import ROOT, run, run_python
from tools.compiler import compile_cxx
from tools.patch_series import wheel
from tools.xla_evaluation import setups

pytestmark = pytest.mark.patches


def run_with(stand_in, code):
    prelude = f"""
        import ctypes
        patch = ctypes.CDLL("{stand_in.patch}", ctypes.RTLD_GLOBAL)
        patch.isXlaAnAccelerator.restype = ctypes.c_bool
        import torch
        from tools.xla_evaluation import stand_in

        def provide(*abilities):
            stand_in.provide("{stand_in.library}", abilities)

        def expect(device_type):
            assert torch.accelerator.current_accelerator().type == device_type
            assert torch.device(0).type == device_type  # This asks with checked=true.
            assert patch.isXlaAnAccelerator() == (device_type == "xla")
    """
    run_python(
        textwrap.dedent(prelude) + textwrap.dedent(code), env=setups.VARIABLES, cwd=ROOT, cold=True
    )


@pytest.mark.parametrize("order", [("guard", "hooks", "opt-in"), ("opt-in", "hooks", "guard")])
def test_xla_is_the_accelerator_only_with_a_guard_and_hooks_that_opt_in(stand_in, order):
    # Each step comes after a call, so none may be shut out by an answer that was kept.
    run_with(
        stand_in,
        f"""
        assert torch.version.cuda
        for ability in {order}:
            expect("cuda")
            provide(ability)
        expect("xla")
        torch.utils.rename_privateuse1_backend("acme")
        expect("acme")
        """,
    )


def test_a_model_trains_as_on_the_cpu_once_xla_has_opted_in(stand_in):
    run_with(
        stand_in,
        f"""
        def train(device):
            torch.manual_seed(0)
            model = torch.nn.Linear(3, 2).to(device)
            optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
            before = model.weight.detach().cpu().clone()
            for batch in torch.rand(3, 4, 3):
                optimizer.zero_grad()
                model(batch.to(device)).square().mean().backward()
                optimizer.step()
            assert model.weight.grad.device == torch.device(device)
            assert not torch.equal(model.weight.detach().cpu(), before)
            return model.weight.detach().cpu()

        provide(*{setups.OPTED_IN + setups.REQUIRED})
        expect("xla")
        torch.testing.assert_close(train("xla:1"), train("cpu"))
        """,
    )


def test_the_test_that_the_patch_adds_passes_on_the_whole_patched_file(tree, tmp_path):
    """Unlike the interposer, the file shows where the new lines stand among the old ones."""
    source, program = tmp_path / "DeviceAccelerator.cpp", tmp_path / "test"
    text = (tree / "aten/src/ATen/DeviceAccelerator.cpp").read_text()
    # 2.6.0 has the functions in another namespace, and lacks an include of the later releases.
    source.write_text(text.replace("namespace at {", "namespace at::accelerator {"))
    compile_cxx(
        *(source, tree / "aten/src/ATen/test/xla_accelerator_test.cpp", "-o", program),
        *("-include", "c10/core/impl/VirtualGuardImpl.h"),
        torch=wheel.package(),
        patched=tree,
        libraries=["c10", "torch_cpu", "gtest", "gtest_main"],
    )
    assert "[  PASSED  ] 1 test." in run(program).stdout


def test_asking_for_the_accelerator_allocates_nothing(stand_in):
    assert [cost.allocations for cost in stand_in.costs().values()] == [0, 0, 0]
