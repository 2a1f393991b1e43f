"""Runs the patched torch.accelerator on the stock CUDA wheel, over the simulated driver."""

import dataclasses
import json
import os
import shlex

import pytest

from simulated_cuda import A100, H100, MACHINE, MIG_2G, T4
from tools.commands import git
from tools.patch_series import base, series

from .overlay import PatchedTorch

pytestmark = pytest.mark.patches

NAMES = [gpu.name for gpu in MACHINE]


def vendor_tool(folder, name, arguments, output):
    """Make a tool that answers only these arguments, and return a PATH that finds it."""
    script = f'#!/bin/sh\n[ "$*" = "{arguments}" ] || exit 2\nprintf %s {shlex.quote(output)}\n'
    (folder / name).write_text(script)
    (folder / name).chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}


def nvidia_smi(folder, gpus=MACHINE):
    rows = [f"GPU-{gpu.uuid}, {gpu.name}\n" for gpu in sorted(gpus, key=lambda gpu: gpu.pci)]
    query = "--query-gpu=uuid,name --format=csv,noheader"
    return vendor_tool(folder, "nvidia-smi", query, "".join(rows))


def test_names_follow_a_device_switch_and_create_no_context(patched):
    patched.run_python(f"""
        from concurrent.futures import ThreadPoolExecutor
        from torch.accelerator import current_device_name, get_device_name

        names = {NAMES}
        assert not driver.simulatedStarted()
        assert current_device_name() == names[0]
        assert torch.cuda.is_initialized()
        assert [get_device_name(index) for index in range(3)] == names
        assert driver.simulatedContexts() == 0

        torch.accelerator.set_device_index(2)
        assert current_device_name() == get_device_name() == get_device_name("cuda") == names[2]
        assert torch._C._accelerator_getDeviceName() == names[2]
        assert get_device_name("cuda:1") == names[1]
        assert ThreadPoolExecutor().submit(current_device_name).result() == names[0]
    """)


def test_the_driver_is_asked_once_for_each_device(patched):
    patched.run_python("""
        torch.cuda.init()
        before = driver.simulatedQueries()
        for index in [0, 1, 2] * 10:
            torch.accelerator.get_device_name(index)
            torch.accelerator.get_device_uuid(index)
            torch.accelerator.current_device_name()
        assert driver.simulatedQueries() - before == 3
    """)


def test_errors_name_their_cause(patched):
    patched.run_python(r"""
        import os

        for query in (torch.accelerator.get_device_name, torch.accelerator.get_device_uuid):
            for index in (3, -1, -2, 127):
                with pytest.raises(RuntimeError, match=rf"in \[0, 3\), but got {index}\."):
                    query(index)
            with pytest.raises(TypeError, match="256"):
                query(256)
            with pytest.raises(ValueError, match="xpu doesn't match the current accelerator"):
                query("xpu:0")

        if os.fork() == 0:
            with pytest.raises(RuntimeError, match="Cannot re-initialize CUDA in forked"):
                torch.accelerator.current_device_name()
            os._exit(0)
        assert os.wait()[1] == 0
    """)
    patched.run_python(
        """
        with pytest.raises(RuntimeError, match="No CUDA GPUs are available"):
            torch.accelerator.current_device_name()
        """,
        gpus=[],
    )


def test_uuids_keep_zero_bytes_and_placeholders_are_none(patched):
    texts = [
        A100.uuid,
        A100.uuid[:-2] + "ff",  # Differs only after the zero byte.
        "00000000-0000-0000-0000-000000000001",
        "00000000-0000-0000-0000-000000000000",
        "58580000-0000-0000-0000-000000000000",
    ]
    gpus = [dataclasses.replace(T4, uuid=t, pci=f"0000:0{i}:00.0") for i, t in enumerate(texts)]
    patched.run_python(
        f"""
        from uuid import UUID

        expected = [*map(UUID, {texts[:3]}), None, None]
        assert [torch.accelerator.get_device_uuid(index) for index in range(5)] == expected
        with torch.accelerator.device_index(1):
            assert torch.accelerator.get_device_uuid() == expected[1]

        first, second = (torch.cuda.get_device_properties(index).uuid for index in (0, 1))
        assert first != second
        assert {{first: 0, second: 1}}[torch._C._CUuuid(second.bytes)] == 1
        assert repr(first) == "<torch._C._CUuuid {A100.uuid}>"
        assert str(first) == f"{{first}}" == "{A100.uuid}"
        assert first.bytes == list(expected[0].bytes)
        assert "uuid={A100.uuid}" in repr(torch.cuda.get_device_properties(0))
        with pytest.raises(TypeError):
            torch._C._CUuuid(first.bytes[1:])
        """,
        gpus=gpus,
    )


def test_the_stub_and_the_docs_page_agree_with_what_runs(patched):
    page = (patched.tree / "docs/source/accelerator.md").read_text()
    patched.run_python(f"""
        import ast, pathlib

        stub = ast.parse(pathlib.Path(torch.__path__[0], "_C/__init__.pyi").read_text())

        def declared_type(*names):
            node = stub
            for name in names:
                [node] = [
                    item for item in node.body
                    if name == getattr(item, "name", None)
                    or isinstance(item, ast.AnnAssign) and name == item.target.id
                ]
            annotation = node.annotation if isinstance(node, ast.AnnAssign) else node.returns
            return eval(ast.unparse(annotation), vars(torch._C) | dict(_int=int))

        def actual_type(value):
            return list[type(value[0])] if isinstance(value, list) else type(value)

        uuid = torch.cuda.get_device_properties(1).uuid
        name = torch._C._accelerator_getDeviceName(device_index=1)
        data = torch._C._accelerator_getDeviceUuid(1)
        assert declared_type("_CudaDeviceProperties", "uuid") == actual_type(uuid)
        assert declared_type("_CUuuid", "bytes") == actual_type(uuid.bytes)
        assert declared_type("_accelerator_getDeviceName") == actual_type(name)
        assert declared_type("_accelerator_getDeviceUuid") == actual_type(data) | None

        for name in ("current_device_name", "get_device_name", "get_device_uuid"):
            assert name in torch.accelerator.__all__
            assert name in {page.split()}
            assert "poison fork" in getattr(torch.accelerator, name).__doc__
    """)


def test_fullgraph_recompiles_only_for_another_name(patched):
    twin = dataclasses.replace(H100, uuid=T4.uuid, pci="0000:3a:00.0")
    patched.run_python(
        """
        from torch._dynamo.testing import CompileCounter

        counter = CompileCounter()

        @torch.compile(backend=counter, fullgraph=True)
        def step(x):
            return x + 1 if "H100" in torch.accelerator.current_device_name() else x - 1

        for index, result, compilations in [(0, 1, 1), (1, 1, 1), (2, -1, 2), (0, 1, 2)]:
            torch.accelerator.set_device_index(index)
            assert step(torch.zeros(1)).item() == result
            assert counter.frame_count == compilations

        # An index that changes from call to call becomes symbolic.
        @torch.compile(backend="eager", fullgraph=True)
        def name_of(x, index):
            return x + 1, torch.accelerator.get_device_name(index)

        for index in (0, 1, 2, 0):
            assert name_of(torch.zeros(1), index)[1] == torch.cuda.get_device_name(index)

        # The UUID is not folded. It must break the graph, not go stale.
        @torch.compile(backend="eager")
        def identify(x):
            return x + 1, torch.accelerator.get_device_uuid()

        for index in (0, 1):
            torch.accelerator.set_device_index(index)
            assert identify(torch.zeros(1))[1] == torch.accelerator.get_device_uuid(index)
        """,
        gpus=[H100, twin, A100],
    )


@pytest.mark.parametrize("mask", [None, "2,0"])
def test_the_tests_that_the_series_adds_pass(patched, tmp_path, mask):
    report = patched.run_upstream_tests(env=nvidia_smi(tmp_path) | {"CUDA_VISIBLE_DEVICES": mask})
    assert "Ran 6 tests" in report
    assert report.endswith("\nOK\n")  # Skips would be counted after the word.


def test_the_added_test_fails_when_the_vendor_tool_disagrees(patched, tmp_path):
    tool = nvidia_smi(tmp_path, [H100, A100, dataclasses.replace(T4, name="Tesla V100")])
    report = patched.run_upstream_tests("-k", "test_current_device_name", env=tool, status=1)
    assert "FAIL: test_current_device_name" in report
    assert "Tesla V100" in report


def test_the_added_test_skips_under_mig(patched, tmp_path):
    tool = nvidia_smi(tmp_path)
    report = patched.run_upstream_tests("-k", "test_current_device_name", gpus=[MIG_2G], env=tool)
    assert "skipped 'nvidia-smi names only the card" in report


def test_the_added_tests_fail_without_the_forwarder(tmp_path):
    tree, folder = tmp_path / "tree", tmp_path / "torch"
    base.create(tree, series.changed_files())
    git(tree, "am", "--exclude=c10/core/impl/VirtualGuardImpl.h", *series.patches())
    folder.mkdir()
    report = PatchedTorch(tree, folder).run_upstream_tests(env=nvidia_smi(tmp_path), status=1)
    assert "ERROR: test_current_device_name" in report
    assert "Backend 'cuda' doesn't support getting device names" in report
    assert "Backend 'cuda' doesn't support getting device UUIDs" in report


def test_get_gpu_name_finds_a_card_by_its_uuid(patched, tmp_path):
    cards = [
        {"device_name": "Intel(R) Arc(TM) A770", "uuid": "00000000-0000-0003-0000-000856a08086"},
        {"device_name": "Intel(R) Max 1550", "uuid": "00000000-0000-0090-0000-002f0bd58086"},
    ]
    vendor_tool(tmp_path, "xpu-smi", "discovery -j", json.dumps({"device_list": cards}))
    patched.run_python(
        f"""
        import os
        from types import SimpleNamespace
        from unittest import mock
        from uuid import UUID
        from torch.testing._internal.common_utils import get_gpu_name

        assert get_gpu_name("nvidia", 0) == "{H100.name}"
        with pytest.raises(RuntimeError, match="nvidia-smi lists no GPU with UUID {T4.uuid}"):
            get_gpu_name("nvidia", 2)
        with pytest.raises(ValueError, match="but got 'amd'"):
            get_gpu_name("amd", 0)

        # No XPU build runs here, so the properties of a tile are made up.
        tile = SimpleNamespace(uuid=UUID("8680d50b-2f00-0000-9000-000000000001"))
        with mock.patch("torch.xpu.get_device_properties", return_value=tile):
            assert get_gpu_name("intel", 0) == "Intel(R) Max 1550"

        os.environ["PATH"] = os.getcwd()
        assert get_gpu_name("nvidia", 0) is None
        """,
        env=nvidia_smi(tmp_path, [H100, A100]),
    )
