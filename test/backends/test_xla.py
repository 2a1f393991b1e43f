"""Real torch_xla on its CPU plugin. Each test needs a new process: torch_xla cannot be forked."""

import json
import sys
import textwrap

import pytest

from helpers import XLA_VARIABLES, cli, run
from simulated_cuda import H100

pytestmark = pytest.mark.xla

PRELUDE = """
import sys, pytest, torch, torch_accel_ext as accel
def has_started():
    return sys.modules["torch_xla"]._XLAC._xla_runtime_is_initialized()
"""


@pytest.fixture
def script(tmp_path):
    def run_script(code, prelude=PRELUDE, **env):
        (tmp_path / "script.py").write_text(prelude + textwrap.dedent(code))
        return run(sys.executable, tmp_path / "script.py", env={**XLA_VARIABLES, **env}).stdout

    return run_script


def test_it_counts_once_imported_and_starts_only_for_a_name(script):
    script("""
        assert accel.current_accelerator() == torch.device("cuda")
        assert not accel.is_accelerator("xla")
        with pytest.raises(accel.NoAcceleratorError):
            accel.current_device_name()
        assert "torch_xla" not in sys.modules

        import torch_xla
        assert accel.current_accelerator() == torch.device("xla")
        assert accel.is_accelerator("xla") and accel.is_accelerator(torch.device("xla:1"))
        with pytest.raises(accel.UnsupportedBackendError, match="starting their runtime"):
            accel.list_devices()
        assert not has_started()

        assert accel.current_device_name() == accel.get_device_name("xla:2") == "cpu"
        assert has_started()
        assert accel.get_device_uuid() is None
        assert [str(d.device) for d in accel.list_devices()] == [f"xla:{i}" for i in range(4)]
        for bad in (4, -1, "xla:4", "xla:256"):
            with pytest.raises(ValueError, match="0 to 3"):
                accel.get_device_name(bad)
        assert torch.accelerator.current_accelerator() == torch.device("cuda")
    """)


def test_the_index_is_that_of_each_thread(script):
    script("""
        import concurrent.futures, torch_xla

        def select_and_ask(index):
            torch_xla.device(index)
            return accel.get_device_properties().device.index

        assert select_and_ask(3) == 3
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            assert list(pool.map(select_and_ask, [2, 1])) == [2, 1]
        assert accel.get_device_properties("xla").device.index == 3
    """)


def test_launch_works_afterwards_and_its_workers_can_ask(script, tmp_path):
    script(f"""
        import pathlib, torch_xla

        def worker(index):
            found = accel.get_device_properties()
            assert found.device == torch_xla.device()
            pathlib.Path({str(tmp_path)!r}, f"worker-{{index}}").write_text(found.name)

        if __name__ == "__main__":
            assert accel.current_accelerator().type == "xla" and accel.is_accelerator("xla")
            torch_xla.launch(worker)
    """)
    assert [path.read_text() for path in tmp_path.glob("worker-*")] == ["cpu"] * 4


def test_spmd_works_afterwards(script):
    script("""
        import torch_xla
        assert accel.current_accelerator().type == "xla" and accel.is_accelerator("xla")
        torch_xla.runtime.use_spmd()
        assert accel.current_device_name() == accel.get_device_name("xla:0") == "CPU"
        with pytest.raises(ValueError, match="the only valid index is 0"):
            accel.get_device_name("xla:2")
        assert (torch.ones(4, device="xla") * 2).sum().item() == 8
    """)


@pytest.mark.native
def test_privateuse1_comes_first(script):
    script("""
        import torch_xla
        accel.testing.simulate(["First"])
        assert accel.current_device_name() == "First"
        assert not accel.is_accelerator("xla")
        assert accel.get_device_name("xla:1") == "cpu"
    """)


@pytest.mark.cuda
def test_the_cpu_plugin_does_not_displace_a_visible_gpu(script, driver):
    code = """
        import torch_xla
        print(accel.current_accelerator(), accel.is_accelerator("xla"), has_started())
        assert not torch.cuda.is_initialized()
        print(accel.current_device_name())
    """
    assert script(code) == f"cuda False False\n{H100.name}\n"
    assert script(code, CUDA_VISIBLE_DEVICES="") == "xla True False\ncpu\n"


def test_compilation_needs_an_index_or_breaks_the_graph(script):
    script("""
        import torch_xla
        whole = torch.compile(fullgraph=True, backend="eager")
        assert whole(lambda x: (x + 1, accel.get_device_name("xla:1")))(torch.ones(1))[1] == "cpu"

        def current(x):
            return x + 1, accel.get_device_properties().device.index

        with pytest.raises(torch._dynamo.exc.Unsupported, match="pass an index"):
            whole(current)(torch.ones(1))
        current = torch.compile(current, backend="eager")
        for index in (0, 2):
            torch_xla.device(index)
            assert current(torch.ones(1))[1] == index
    """)


def test_training_gives_the_same_result_with_and_without_the_package(script):
    training = """
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 2).to("xla")
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        model(torch.randn(8, 4).to("xla")).square().sum().backward()
        optimizer.step()
        torch_xla.sync()
        print(model.weight.tolist(), torch.accelerator.current_accelerator())
        print(torch.accelerator.is_available(), torch.get_device_module().__name__)
    """
    plain = "import torch, torch_xla\n"
    asked = plain + "import torch_accel_ext as accel; accel.current_device_name()\n"
    results = [script(training, prelude) for prelude in (plain, asked, asked + "accel.install()\n")]
    assert results[0].startswith("[[")
    assert results == [results[0]] * 3


def test_the_command_line_lists_xla_devices():
    output = cli("--import", "torch_xla", "--json", env=XLA_VARIABLES, cold=True).stdout
    devices = [(d["device"], d["name"]) for d in json.loads(output)["devices"]]
    assert devices == [(f"xla:{index}", "cpu") for index in range(4)]
