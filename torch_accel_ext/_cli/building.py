"""The `build` command."""

import argparse
import sys
from pathlib import Path

from .._native import cache
from .._text import printable
from .output import notice


def run(options: argparse.Namespace) -> int:
    try:
        module = cache.open_existing() or cache.build(retry=True)
    except cache.BuildError as error:
        for line in error.output.expandtabs().splitlines():
            print(printable(line), file=sys.stderr)
        notice(f"error: {error}")
        return 1
    binary = Path(str(module.__file__))
    print(printable(cache.copy_into_package(binary) if options.in_package else binary))
    return 0
