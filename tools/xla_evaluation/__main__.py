"""Prints the tables of docs/xla.md. Run it with an interpreter that has torch 2.16.0."""

import argparse
import sys
import tempfile
from pathlib import Path

from tools.commands import ToolError
from tools.patch_series import base, series
from tools.xla_evaluation import setups, tables


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.xla_evaluation", description=__doc__)
    parser.add_argument("xla_python", type=Path, help="an interpreter that has torch_xla")
    parser.add_argument("--errors", action="store_true", help="print each failure's error too")
    options = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            folder, tree = Path(scratch), Path(scratch, "pytorch")
            base.create(tree, series.changed_files())
            series.apply(tree)
            columns = setups.on_torch_xla(options.xla_python.absolute(), folder)
            stand_in = setups.StandIn(tree, folder)
            columns |= stand_in.columns()
            lacking = stand_in.without_each_requirement()
            costs = stand_in.costs()
    except (ToolError, OSError) as error:
        sys.exit(f"error: {error}")
    print(tables.behaviour(columns), tables.requirements(lacking), tables.costs(costs), sep="\n\n")
    if options.errors:
        print()
        for label, column in (columns | {f"without {k}": v for k, v in lacking.items()}).items():
            for row, result in column.items():
                if result.error:
                    print(f"- {label}, {row}: {result.error}")


if __name__ == "__main__":
    main()
