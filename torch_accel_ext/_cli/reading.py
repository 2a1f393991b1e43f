"""The `show` and `diff` commands, which read stored audits."""

import argparse
import gc
import json
import re

from .._audit.report import AuditReport
from .._support.text import printable
from .output import FAKE, SIMULATED, notice, print_json

# To Slurm, other names would be a list, a range, a file, an option, or every node.
_ONE_NODE = re.compile(r"(?!ALL$)[A-Z0-9][A-Z0-9._-]*", re.IGNORECASE | re.ASCII)


def show(options: argparse.Namespace) -> int:
    report = _open(options.file)
    is_simulated = (report.extra or {}).get("simulated")
    if options.suspect_nodes and (is_simulated or report.fake):
        notice(SIMULATED if is_simulated else FAKE)
    if options.suspect_nodes and options.json:
        print_json({"suspect_nodes": list(report.suspect_nodes)})
    elif options.suspect_nodes:
        for name in report.suspect_nodes:
            if not _ONE_NODE.fullmatch(name):
                notice(f"{name!r} is suspect too, but Slurm would not take it for one node's name")
        if names := ",".join(filter(_ONE_NODE.fullmatch, report.suspect_nodes)):
            print(names)
    elif options.json:
        print_json(report.to_dict())
    else:
        print(f"{report}\n{SIMULATED}" if is_simulated else report)
    return 0


def diff(options: argparse.Namespace) -> int:
    if options.earlier == options.later == "-":
        raise ValueError("only one of the two audits can be standard input")
    earlier, later = (_open(name, needs_records=True) for name in (options.earlier, options.later))
    changes = later.diff(earlier)
    for name, report in ((options.earlier, earlier), (options.later, later)):
        if report.fake:
            notice(f"{name}: {FAKE}")
    if options.json:
        print_json({"changes": [change.to_dict() for change in changes]})
    else:
        for change in changes:
            print(printable(f"{change.kind}: {change.message}"))
    return 1 if changes else 0


def _open(name: str, needs_records: bool = False) -> AuditReport:
    """Raises a ValueError that names the file and the cause."""
    gc.disable()  # JSON has no cycles, and a large audit would be searched for them many times.
    try:
        with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
            content = file.read()
        if not content or content.isspace():
            raise ValueError("it is empty")
        report = AuditReport.from_dict(json.loads(content))
        if needs_records and not report.records:
            raise ValueError("it has no records: only the rank that judged has them")
        return report
    except OSError as error:
        cause = error.strerror
    except (json.JSONDecodeError, UnicodeError) as error:
        cause = f"it is cut short, or is not JSON: {error}"
    except MemoryError:
        cause = "it does not fit into memory"
    except RecursionError:
        cause = "it is nested too deeply to be an audit"
    except (TypeError, ValueError) as error:
        cause = str(error)
    raise ValueError(f"{'standard input' if name == '-' else name}: {cause}")
