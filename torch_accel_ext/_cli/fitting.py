"""The `fit` command."""

import argparse
import json
import os
from pathlib import Path

from .. import _empty_runtime
from .._fit import launch, plan, report
from .output import notice
from .saving import save

_INTERRUPTED = 130
_OFFSET = 100  # Well above 1, and math.exp still takes it.


def run(options: argparse.Namespace) -> int:
    try:
        return _run(options)
    except KeyboardInterrupt:
        notice("interrupted")
        return _INTERRUPTED


def _run(options: argparse.Namespace) -> int:
    _check_program(options.program)
    job = plan.make(options.machine, options.rank, options.steps, options.one_process)
    for path in filter(None, (options.output, options.snapshot)):
        if Path(path).is_dir() or not Path(path).absolute().parent.is_dir():
            raise ValueError(f"cannot write {path}: it is a folder, or its folder is missing")
    _empty_runtime.variables(job.host(job.rank))
    notice("no kernel runs, so the values that the program prints mean nothing")
    outcome = launch.run(job, options.program, bool(options.snapshot))
    second = None
    if report.needs_second_run(outcome):
        notice("running it again with other values, to see whether a size depends on one")
        second = launch.run(job, options.program, False, _OFFSET)
    result = report.document(job, outcome, second)
    print(f"\n{report.text(result, outcome)}", flush=True)
    if options.output:
        save(Path(options.output), json.dumps(result, indent=2) + "\n")
    if options.snapshot and outcome.snapshot:
        save(Path(options.snapshot), outcome.snapshot)
    return {True: 0, False: 1, None: 2}[result["fits"]]


def _check_program(arguments: list[str]) -> None:
    example = "as in `fit --steps 5 8xH100 train.py --batch-size 8`"
    if not arguments:
        raise ValueError(f"give a script or -m and a module after the machine, {example}")
    if arguments[0].startswith("--"):
        raise ValueError(f"{arguments[0]} must stand before the machine, {example}")
    if not arguments[0].startswith("-") and not os.path.exists(arguments[0]):
        raise ValueError(
            f"there is no script {arguments[0]}. Leave out python and torchrun, {example}"
        )
