"""The package's layers, as docs/development.md lists them, and its use of torch's private names."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

import pytest

import torch_accel_ext as accel
from helpers import ROOT, run_python

PACKAGE = Path(accel.__file__).parent
FILES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def imported_parts(path, tree):
    """The top-level parts of the package that a file imports."""
    package = ".".join(("torch_accel_ext", *path.parent.parts))
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{source}.{alias.name}".split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == "torch_accel_ext")


def test_no_import_points_upward():
    rows = re.findall(r"^\| (\d) \| (.*?) \|", (ROOT / "docs/development.md").read_text(), re.M)
    layer = {part: int(number) for number, parts in rows for part in re.findall(r"`(\w+)", parts)}
    layer.update(_C=0, __init__=9, __main__=9)
    imports = {
        (path.with_suffix("").parts[0], part)
        for path, tree in FILES.items()
        for part in imported_parts(path, tree)
    }
    assert ("_api", "_resolve") in imports
    assert [(user, used) for user, used in imports if layer[used] > layer[user]] == []


def imported_files(path, tree):
    """The files of the package that a file imports, also inside a function."""
    package = ".".join(("torch_accel_ext", *path.parent.parts))
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for name in (source, *(f"{source}.{alias.name}" for alias in node.names)):
                if (file := Path(*name.split(".")[1:]).as_posix() + ".py") in map(str, FILES):
                    yield file


def test_the_audits_rooms():
    def room(file):
        return ["judging", "live"].index(Path(file).parts[1]) + 1 if file.count("/") > 1 else 0

    files = {str(path): tree for path, tree in FILES.items() if path.parts[0] == "_audit"}
    for file, tree in files.items():
        used = [name for name in imported_files(Path(file), tree) if name in files]
        assert all(room(name) <= room(file) for name in used), file
        plain = {a.name for n in ast.walk(tree) if isinstance(n, ast.Import) for a in n.names}
        assert room(file) == 2 or not plain & {"os", "time", "datetime", "torch.distributed"}, file
    assert {room(file) for file in files} == {0, 1, 2}


def test_no_import_circle():
    graph = {str(path): set(imported_files(path, tree)) for path, tree in FILES.items()}
    assert {"_audit/stored.py", "_audit/schema.py"} <= graph["_audit/report.py"]
    graphlib.TopologicalSorter(graph).prepare()


def private_names(tree):
    """Private attributes of anything but `self` and our extension, also where named as text."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            owner, name = ast.unparse(node.value), node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            owner, name = ast.unparse(node.args[0]), getattr(node.args[1], "value", "")
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torch"):
            parts = [*node.module.split("."), *(alias.name for alias in node.names)]
            owner, name = "torch", min(parts)
        else:
            continue
        is_private = re.fullmatch(r"_[^_].*", str(name)) and name not in ("_exit", "_replace")
        if is_private and not re.match(r"self$|super\(|extension|_torch_xla", owner):
            yield name


def test_torchs_private_names_are_in_one_file_and_the_fakes_folder():
    users = {str(path) for path, tree in FILES.items() if any(private_names(tree))}
    assert {path for path in users if not path.startswith("testing/_machine/")} == {
        "_torch_private.py"
    }


@pytest.mark.parametrize(
    "name",
    [
        "torch._C._dynamo.eval_frame.set_code_exec_strategy",
        "torch._C._dynamo.eval_frame._FrameAction",
        "torch._C._accelerator_getDeviceIndex",
        "torch._C._cuda_getDevice",
        "torch._C._cuda_getDeviceCount",
        "torch.cuda._is_compiled",
        "torch.cuda._is_in_bad_fork",
        "torch.cuda._lazy_init",
        "torch._register_device_module",
        "torch._utils._get_current_device_index",
        "torch.distributed.distributed_c10d._get_default_store",
    ],
)
def test_losing_a_private_name_does_not_cost_the_import(name):
    owner, _, attribute = name.rpartition(".")
    code = f"""
        import torch
        vars({owner}).pop({attribute!r}, None)
        import torch_accel_ext as accel
        accel.testing
        print(accel.audit(device="cpu").records[0]["device"]["name"])
    """
    assert run_python(code).stdout == f"{accel.get_device_name('cpu')}\n"
