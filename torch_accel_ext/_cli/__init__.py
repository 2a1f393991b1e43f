"""The command line. Exit status 0 is fine, 1 is a finding or a failure, 2 is a wrong call.

For `show`, `diff` and `fit`, as for diff(1), any failure is 2.
"""

import argparse
import contextlib
import functools
import importlib
import io
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

import torch

from .._api import has_extension
from .._native.binary import BuildError
from .._support.processes import check_timeout
from .._support.text import printable
from .._version import __version__
from ..testing import simulate
from . import auditing, building, fitting, listing, reading, verifying
from .output import drop_stdout, notice

_COMMANDS = {
    "list": (listing.run, "list the accelerator's devices (the default)"),
    "verify": (verifying.run, "compare names and identities with nvidia-smi or xpu-smi"),
    "audit": (auditing.run, "compare the hardware of a job's ranks; use torchrun, srun or mpiexec"),
    "show": (reading.show, "print a stored audit"),
    "diff": (reading.diff, "say what differs between two stored audits; exit with 1 if anything"),
    "fit": (fitting.run, "say whether a program fits in the cards' memory; needs no GPU"),
    "build": (building.run, "compile the extension for this torch, unless that is done"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _seconds(text: str) -> float:
    try:
        check_timeout(float(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return float(text)


def _count(text: str, least: int = 0) -> int:
    with contextlib.suppress(ValueError):
        if int(text) >= least:
            return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is no whole number from {least} up")


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from None


def _add_common_options(parser: argparse.ArgumentParser, place: str) -> None:
    """These may stand before and after the command. Each place keeps lists of its own."""
    unset = argparse.SUPPRESS  # A command's default would undo an option given before it.
    parser.add_argument("--json", action="store_true", default=unset, help="print JSON")
    parser.add_argument(
        "--timeout", type=_seconds, default=unset, metavar="SECONDS", help="default: 60"
    )
    # DeepSpeed's launcher adds this, beside the variable that we read.
    parser.add_argument("--local_rank", "--local-rank", default=unset, help=unset)
    for flag, metavar, text in [
        ("import", "MODULE", "import a plug-in first, such as torch_xla; repeatable"),
        ("simulate", "NAME", "use a simulated device with this name; repeatable"),
    ]:
        parser.add_argument(
            f"--{flag}", dest=f"{flag}_{place}", action="append", metavar=metavar, help=text
        )


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="torch-accel-ext",
        description="Show and check PyTorch's hardware.",
        formatter_class=argparse.RawDescriptionHelpFormatter,  # Keeps the version on one line.
        allow_abbrev=False,
    )
    extension = "with the extension" if has_extension() else "without the extension"
    version = f"%(prog)s {__version__} on torch {torch.__version__}, {extension}"
    parser.add_argument("--version", action="version", version=version)
    _add_common_options(parser, "before")
    subparsers = parser.add_subparsers(dest="command")
    commands = {
        name: subparsers.add_parser(name, help=text, description=text, allow_abbrev=False)
        for name, (_, text) in _COMMANDS.items()
    }
    for name in ("list", "verify", "audit"):
        _add_common_options(commands[name], "after")
    add = commands["audit"].add_argument
    add("--output", metavar="FILE", help="write the JSON report here too; - is the same as --json")
    add("--require-name", type=_pattern, metavar="REGEX", help="what each name must contain")
    add("--allow-shared", action="store_true", help="only warn of ranks that share a device")
    add("--strict", action="store_true", help="fail on a warning too")
    add("--devices-per-host", type=_count, metavar="N", help="require N devices; 0 for a CPU job")
    for name, files in (("show", ["file"]), ("diff", ["earlier", "later"])):
        add = commands[name].add_argument
        add("--json", action="store_true", default=argparse.SUPPRESS, help="print JSON")
        for file in files:
            add(file, metavar=file.upper(), help="an audit's JSON, or - for standard input")
    commands["show"].add_argument(
        "--suspect-nodes", action="store_true", help="print only the nodes at fault, for scontrol"
    )
    add = commands["fit"].add_argument
    steps = functools.partial(_count, least=1)
    add("--steps", type=steps, default=3, metavar="N", help="of an optimizer; default: 3")
    add("--rank", type=_count, default=0, metavar="R", help="the rank to play; default: 0")
    add("--one-process", action="store_true", help="give one process all the cards")
    add("--output", metavar="FILE", help="write the result here too, as JSON")
    add("--snapshot", metavar="FILE", help="write torch's snapshot here, for its memory viewer")
    add("machine", metavar="MACHINE", help="the cards, such as H100 or 64xH100")
    add("program", nargs=argparse.REMAINDER, help="a script or -m MODULE, and its arguments")
    commands["build"].add_argument(
        "--in-package", action="store_true", help="put the binary where every user finds it"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _parser()
    options = parser.parse_args(argv, argparse.Namespace(json=False, timeout=60.0))

    def both(name: str) -> list[str]:
        return (vars(options)[f"{name}_before"] or []) + (vars(options).get(f"{name}_after") or [])

    failure = 2 if options.command in ("show", "diff", "fit") else 1
    options.simulated = bool(both("simulate"))
    try:
        for module in both("import"):
            try:
                importlib.import_module(module)
            except (ImportError, ValueError, TypeError) as error:
                parser.error(f"cannot import {module!r}: {error}")
        if options.simulated:
            try:
                simulate(both("simulate"))
            except ValueError as error:
                parser.error(str(error))
        status = _COMMANDS[options.command or "list"][0](options)
        print(end="", flush=True)  # Unlike sys.stdout.flush(), this allows a closed stdout.
    except BrokenPipeError:
        drop_stdout()
        return failure
    except Exception as error:
        if failure == 1 and not isinstance(error, RuntimeError | OSError | ValueError):
            raise
        if isinstance(error, BuildError):
            for line in error.output.expandtabs().splitlines():
                print(printable(line), file=sys.stderr)
        notice(f"error: {str(error) or type(error).__name__}")
        return failure
    return status
