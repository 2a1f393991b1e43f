"""The `build` command."""

import argparse
import sys
from pathlib import Path

from .._native import binary, build
from .._support.text import printable


def run(options: argparse.Namespace) -> int:
    try:
        path = Path(str(build.open_or_build().__file__))
    except binary.BuildError as error:
        for line in error.output.expandtabs().splitlines():
            print(printable(line), file=sys.stderr)
        raise
    print(printable(build.store(path.read_bytes(), binary.PACKAGE) if options.in_package else path))
    return 0
