"""What importing the package does, with and without the compiled extension."""

import pytest

from helpers import run_python


def test_import_starts_no_process_and_stays_light():
    run_python("""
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
    """)


def test_off_neither_builds_nor_warns_and_simulate_says_what_it_needs(tmp_path):
    code = """
        import pytest, torch_accel_ext as accel
        with pytest.raises(RuntimeError, match="needs the compiled extension"):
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
    import ast
    from pathlib import Path

    import torch_accel_ext as accel

    stub = ast.parse(Path(accel.__file__).with_name("_C.pyi").read_text())
    listed = {node.name for node in stub.body if isinstance(node, ast.FunctionDef)}
    assert listed == {name for name in vars(accel._C) if not name.startswith("__")}
