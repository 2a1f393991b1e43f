"""Holds the added lines to upstream's settings, as they stand in Debian's source package."""

import difflib
import json
import re
import shutil
import sysconfig

import pytest

from helpers import run
from tools.commands import git
from tools.patch_series import base, debian

from .overlay import changed_files

pytestmark = pytest.mark.patches


def program(name):
    return shutil.which(name, path=sysconfig.get_path("scripts")) or name


def added_line_numbers(tree, path):
    ranges = re.findall(r"^@@ \S+ \+(\d+),?(\d*)", git(tree, "diff", "-U0", base.TAG, path), re.M)
    return {int(first) + offset for first, count in ranges for offset in range(int(count or 1))}


def format_faults(tree):
    """The added lines that a formatter would change."""
    faults = []
    for path in changed_files(tree):
        before = (tree / path).read_text().splitlines()
        if path.endswith((".h", ".cpp")):
            run(program("clang-format"), "-i", path, cwd=tree)
        elif path.endswith(".py"):
            run(program("ruff"), "format", "--target-version=py310", path, cwd=tree)
        after = (tree / path).read_text().splitlines()
        git(tree, "checkout", path)
        added = added_line_numbers(tree, path)
        for kind, start, end, _, _ in difflib.SequenceMatcher(None, before, after).get_opcodes():
            if kind != "equal":
                touched = added.intersection(range(start + 1, max(end, start + 1) + 1))
                faults += [f"{path}: {before[number - 1]}" for number in sorted(touched)]
    return faults


def lint_faults(tree):
    paths = [path for path in changed_files(tree) if path.endswith(".py")]
    options = ["--target-version=py310", "--output-format=json", "--exit-zero"]
    findings = json.loads(run(program("ruff"), "check", *options, *paths, cwd=tree).stdout)
    return [
        f"{finding['code']} in {finding['filename']}:{finding['location']['row']}"
        for finding in findings
        if finding["location"]["row"] in added_line_numbers(tree, finding["filename"])
    ]


@pytest.fixture
def copy(tree, tmp_path):
    folder = shutil.copytree(tree, tmp_path / "tree")
    for name, text in debian.read([".clang-format", "pyproject.toml"]).items():
        (folder / name).write_text(text)
    return folder


def test_added_lines_pass_clang_format_and_ruff(copy):
    assert format_faults(copy) == []
    assert lint_faults(copy) == []


def test_faults_in_added_lines_are_found(copy):
    for path, line in {
        "c10/core/impl/VirtualGuardImpl.h": "int  spaced;",
        "test/test_accelerator_identity.py": "undefined( 1 )",
    }.items():
        (copy / path).write_text(f"{(copy / path).read_text()}{line}\n")
        git(copy, "add", path)
    assert [fault.partition(": ")[2] for fault in format_faults(copy)] == [
        "int  spaced;",
        "undefined( 1 )",
    ]
    assert [fault.split()[0] for fault in lint_faults(copy)] == ["F821"]
