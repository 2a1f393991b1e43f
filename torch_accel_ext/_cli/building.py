"""The `build` command."""

import argparse
from pathlib import Path

from .._native import binary, build
from .._support.text import printable


def run(options: argparse.Namespace) -> int:
    path = Path(str(build.open_or_build().__file__))
    print(printable(build.store(path.read_bytes(), binary.PACKAGE) if options.in_package else path))
    return 0
