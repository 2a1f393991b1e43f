"""What importing the package does, with and without the compiled extension."""

import ast
import importlib.metadata
import shutil
from pathlib import Path

import pytest
import torch

import torch_accel_ext as accel
from helpers import cli, run_python


def test_import_starts_no_process_and_stays_light():
    run_python(
        """
        import sys, torch

        events = []
        sys.addaudithook(lambda event, arguments: events.append(event))
        before = set(sys.modules)
        import torch_accel_ext

        torch_accel_ext.get_device_name("cpu")
        heavy = {"torch._dynamo", "torch.utils.cpp_extension", "setuptools", "filelock", "tabulate"}
        assert not heavy & (set(sys.modules) - before)
        starts = {"subprocess.Popen", "os.fork", "os.posix_spawn", "os.system", "socket.connect"}
        assert "import" in events and not starts & set(events)
    """,
        cold=True,
    )


def test_without_a_binary_the_import_is_silent_and_writes_nothing(bare, tmp_path):
    before = set(tmp_path.rglob("*"))
    code = "import torch_accel_ext as a; print(a.has_extension(), a.get_device_name('cpu'))"
    result = run_python(code, env={**bare, "PYTHONDONTWRITEBYTECODE": 1}, cold=True)
    assert (result.stdout, result.stderr) == (f"False {accel.get_device_name('cpu')}\n", "")
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.native
@pytest.mark.parametrize("size", [0, 4096, -1, None])
def test_only_a_whole_binary_is_opened(bare, tmp_path, size):
    binary = Path(shutil.copy(accel._C.__file__, tmp_path / "package/torch_accel_ext"))
    binary.write_bytes(binary.read_bytes()[:size])
    result = run_python("import torch_accel_ext as a; print(a.has_extension())", env=bare)
    assert (result.stdout, result.stderr) == (f"{size is None}\n", "")


def test_the_version():
    assert accel.__version__ == importlib.metadata.version("torch_accel_ext")
    line = (
        f"torch-accel-ext {accel.__version__} on torch {torch.__version__}, with%s the extension\n"
    )
    assert cli("--version").stdout == line % ("" if accel.has_extension() else "out")
    assert cli("--version", env={"TORCH_ACCEL_EXT_NATIVE": "off"}).stdout == line % "out"


@pytest.mark.native
@pytest.mark.free_threaded
def test_a_free_threaded_python_stays_so():
    code = """
        import sys, torch, torch_accel_ext as accel
        accel.get_device_name("cpu")
        print(accel.has_extension(), sys._is_gil_enabled())
    """
    assert run_python(code, env={"PYTHON_GIL": None}, cold=True).stdout == "True False\n"


def test_off_neither_builds_nor_warns_and_simulate_says_what_it_needs(tmp_path):
    code = """
        import pytest, torch_accel_ext as accel
        with pytest.raises(RuntimeError, match="needs the compiled extension.*NATIVE=off"):
            accel.testing.simulate(["A"])
    """
    env = {"TORCH_ACCEL_EXT_NATIVE": "off", "TORCH_EXTENSIONS_DIR": tmp_path}
    assert run_python(code, env=env).stderr == ""
    assert list(tmp_path.iterdir()) == []


def test_an_unknown_mode():
    result = run_python("import torch_accel_ext", env={"TORCH_ACCEL_EXT_NATIVE": "0"}, status=1)
    assert "must be auto, require or off, not '0'" in result.stderr


@pytest.mark.native
def test_the_stub_lists_what_the_module_has():
    stub = ast.parse(Path(accel.__file__).with_name("_C.pyi").read_text())
    listed = {node.name for node in stub.body if hasattr(node, "name")}
    assert listed == {name for name in vars(accel._C) if not name.startswith("__")}


def test_an_older_torch_is_told_the_oldest_that_works():
    code = (
        "import torch; torch.__version__ = '2.5.1'; del torch.accelerator; import torch_accel_ext"
    )
    assert "ImportError: torch_accel_ext needs torch 2.6 or" in run_python(code, status=1).stderr


@pytest.mark.parametrize("mode", ["auto", "off"])
def test_a_second_import_and_a_vendored_copy(tmp_path, mode):
    shutil.copytree(Path(accel.__file__).parent, tmp_path / "vendor/accel")
    code = """
        import gc, io, sys, torch
        from unittest import mock

        def check(package):
            gpu = package.get_device_properties("cpu")
            assert type(gpu) is package.DeviceProperties
            torch.save(gpu, file := io.BytesIO())
            assert torch.load(io.BytesIO(file.getvalue())) == gpu
            with package.testing.fake_devices([package.__name__]):
                assert package.current_device_name() == package.__name__
                assert torch.ops.torch_accel_ext.get_device_name() == package.__name__

        for _ in range(3):
            with mock.patch.dict(sys.modules):
                check(__import__("torch_accel_ext"))
            gc.collect()
        import torch_accel_ext
        from vendor import accel as vendored

        for package in (torch_accel_ext, vendored) * 2:
            check(package)
        print(torch_accel_ext.has_extension() == vendored.has_extension())
    """
    env = {"TORCH_ACCEL_EXT_NATIVE": mode, "PYTHONPATH": tmp_path}
    assert run_python(code, env=env).stdout == "True\n"
