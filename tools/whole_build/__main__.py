"""Builds all of PyTorch 2.6.0 with patches/v2.6.0. `nox -s whole-build` runs this, then tests."""

import os
import sys

from tools.commands import ToolError
from tools.whole_build import build, environment, root


def main() -> None:
    if os.geteuid() != 0:
        sys.exit("error: the build runs in a chroot, which needs root")
    try:
        root.prepare()
        build.apply_patches()
        build.compile_all()
        environment.create()
    except (ToolError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
