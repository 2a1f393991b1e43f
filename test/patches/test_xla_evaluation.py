"""The tables in docs/xla.md are what the evaluation measures."""

import sys
from pathlib import Path

import pytest

from helpers import ROOT, run
from tools.xla_evaluation import setups, tables


def cells(table):
    """Each cell of the Markdown tables in a text, by its column's heading and its row's."""
    found = {}
    for block in table.split("\n\n"):
        if block.startswith("|"):
            rows = [[cell.strip() for cell in row.split("|")[1:-1]] for row in block.splitlines()]
            for name, *values in rows[2:]:
                found |= {(h, name): v for h, v in zip(rows[0][1:], values, strict=True)}
    return found


def documented(heading):
    everything = cells((ROOT / "docs/xla.md").read_text())
    found = {key: value for key, value in everything.items() if heading in key[0]}
    assert found
    return found


@pytest.mark.xla
def test_the_columns_for_torch_xla(tmp_path):
    columns = setups.on_torch_xla(Path(sys.executable), tmp_path)
    assert cells(tables.behaviour(columns)) == documented("torch_xla 2.9.0)")


@pytest.mark.patches
def test_the_columns_for_the_stand_in(stand_in):
    assert cells(tables.behaviour(stand_in.columns())) == documented("stand-in)")


@pytest.mark.patches
def test_each_requirement_is_needed(stand_in):
    measured = cells(tables.requirements(stand_in.without_each_requirement()))
    assert measured == documented("what fails")
    assert all(measured.values())


@pytest.mark.patches
def test_the_command_rejects_an_interpreter_without_torch_xla():
    result = run(sys.executable, "-m", "tools.xla_evaluation", sys.executable, cwd=ROOT, status=1)
    assert "must be an interpreter that has torch_xla" in result.stderr
