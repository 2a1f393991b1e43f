"""Compares the fakes with torch's own CUDA code or a real card, or records that code's rules."""

import argparse
import gzip
import json

from torch_accel_ext._fakes.operators import facts
from torch_accel_ext._support.releases import RELEASE

from . import comparing, recording, sides


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.judge", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("record", help="write the facts of this release of torch")
    sweep = commands.add_parser("sweep", help="list where a fake differs")
    sweep.add_argument("card", help="a key of the catalogue, such as H100")
    sweep.add_argument("--against", metavar="FILE", help="a real card's sweep, for the judge's")
    real = commands.add_parser("real", help="write the sweep of this machine's first card")
    real.add_argument("file")
    for command in (sweep, real):
        command.add_argument("names", nargs="*", help="of OpInfo's operators (default: all)")
    options = parser.parse_args()
    if options.command == "record":
        path = facts.FOLDER / f"{RELEASE[0]}.{RELEASE[1]}.jsonl"
        path.write_text(recording.text(recording.facts_of(sides.probe())), "utf-8")
        print(path)
        return
    if options.command == "real":
        with gzip.open(options.file, "wt") as file:
            json.dump(sides.with_values(None, options.names), file)
        return
    if options.against:
        with gzip.open(options.against, "rt") as file:
            found = comparing.with_a_card(
                json.load(file), sides.with_values(options.card, options.names)
            )
    else:
        found = sides.sweep(options.card, names=options.names)
    print(f"{found.compared} calls were compared. Set aside: {dict(found.artefacts)}")
    for kind, ops in found.differences.items():
        for name, calls in ops.items():
            print(f"{kind}: {name}", *calls, sep="\n  ")


if __name__ == "__main__":
    main()
