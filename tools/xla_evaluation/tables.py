"""Lays the results out as the Markdown tables of docs/xla.md."""

from tabulate import tabulate

from tools.xla_evaluation.setups import Column, Cost

_BAD = ("fails", "crashes")


def cell(outcome: str) -> str:
    return f"**{outcome}**" if outcome in _BAD else outcome


def behaviour(columns: dict[str, Column]) -> str:
    rows = next(iter(columns.values()))
    body = [[row, *(cell(column[row].outcome) for column in columns.values())] for row in rows]
    return tabulate(body, ["", *columns], "github")


def requirements(columns: dict[str, Column]) -> str:
    body = [
        [lacking, ", ".join(row for row, result in column.items() if result.outcome in _BAD)]
        for lacking, column in columns.items()
    ]
    return tabulate(body, ["opted in without", "what fails"], "github")


def costs(states: dict[str, Cost]) -> str:
    body = [[state, *cost] for state, cost in states.items()]
    return tabulate(body, ["XLA", "stock, ns", "patched, ns", "allocations"], "github", ".0f")
