"""The package's floor plan, as docs/development.md lists it."""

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


def imported_files(path):
    """The files of the package that a file imports, also inside a function."""
    package = ".".join(("torch_accel_ext", *path.parent.parts))
    for node in ast.walk(FILES[path]):
        if isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            root, *parts = source.split(".")
            for alias in node.names * (root == "torch_accel_ext"):
                places = Path(*parts, alias.name), Path(*parts, "__init__"), Path(*parts)
                files = (Path(f"{p}{end}") for p in places for end in (".py", "/__init__.py"))
                yield next(file for file in files if file in FILES)


def rooms():
    """Each room's row in the table."""
    section = (ROOT / "docs/development.md").read_text().split("\n## ")[1]
    rows = re.findall(r"^\| (`.*?) \|", section, re.M)
    return {Path(room): n for n, row in enumerate(rows) for room in re.findall(r"`(.+?)`", row)}


def test_each_room_imports_only_from_those_above_it():
    table = rooms()

    def row(file):
        if file.name in ("__init__.py", "__main__.py") and len(file.parts) == 1:
            return len(table)
        return next(table[place] for place in (file, *file.parents) if place in table)

    assert all((PACKAGE / room).exists() for room in table)
    imports = {(user, used) for user in FILES for used in imported_files(user)}
    assert (Path("_api.py"), Path("_query/resolving.py")) in imports
    # Only type checkers import _C, which they find through the package's root.
    imports.remove((Path("_native/__init__.py"), Path("__init__.py")))
    assert [(user, used) for user, used in imports if row(used) > row(user)] == []


def test_at_most_six_private_modules_lie_loose():
    assert len([path for path in FILES if re.fullmatch(r"_[^_/][^/]*", str(path))]) <= 6


def test_only_the_live_audit_has_a_clock_a_store_or_an_environment():
    audit = {path: tree for path, tree in FILES.items() if path.parts[0] == "_audit"}
    users = {
        path.parent.name
        for path, tree in audit.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Import)
        and {alias.name for alias in node.names} & {"os", "time", "datetime", "torch.distributed"}
    }
    assert users == {"live"}


def test_no_import_circle():
    """A file may import its folder's __init__.py, which has always begun to run."""
    graph = {
        path: {file for file in imported_files(path) if file.name != "__init__.py"}
        for path in FILES
    }
    assert Path("_audit/stored.py") in graph[Path("_audit/report.py")]
    graphlib.TopologicalSorter(graph).prepare()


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
