"""An audit as text of at most 24 lines of 100 characters, whatever the size of the job."""

import collections
import textwrap
from collections.abc import Mapping, Sequence

from .._support.text import shorten
from . import identity
from .hosts import Host
from .ranges import counted, host_list, phrase
from .schema import Record

_WIDTH, _HEIGHT = 100, 24
_GROUPS_SHOWN = 4
_MOST_IN_OVERVIEW = _GROUPS_SHOWN + 7
_MOST_LINES_EACH = 5


def by_ranks(groups: Sequence[tuple[str, Sequence[int]]]) -> list[str]:
    lines = [f"{phrase(ranks)}: {description}" for description, ranks in groups[:_GROUPS_SHOWN]]
    others = sum(len(ranks) for _, ranks in groups[_GROUPS_SHOWN:])
    return lines + [f"and {counted(others, 'other rank')}"] * bool(others)


def overview(
    groups: Sequence[tuple[str, Sequence[int]]],
    hosts: list[Host],
    suspects: Mapping[str, str],
    counts_cards: bool = False,
) -> tuple[str, ...]:
    """The lines above the findings. Only the judge has the records that they come from."""
    lines = _by_hosts(hosts) if len(hosts) > 1 or (hosts and counts_cards) else by_ranks(groups)
    unknown = [r["rank"] for host in hosts for r in host.records if not r.get("device_known", True)]
    if unknown:
        lines.append(f"the device of {phrase(unknown)} was not known: all in sight were judged")
    if faked := sorted(r["rank"] for host in hosts for r in host.records if r.get("fake")):
        lines.append(f"the devices of {phrase(faked)} are fake")
    nodes = collections.defaultdict(list)
    for name, reason in suspects.items():
        nodes[reason].append(name)
    if nodes:
        width = max(270 // len(nodes), 40)
        parts = (f"{host_list(names, width)} ({reason})" for reason, names in nodes.items())
        text = shorten(f"suspect: {'; '.join(parts)}", 1000)
        lines += textwrap.wrap(
            text, _WIDTH - 2, subsequent_indent="  ", break_on_hyphens=False, max_lines=4
        )
    return tuple(shorten(line, _WIDTH - 2) for line in lines)


def _by_hosts(hosts: list[Host]) -> list[str]:
    cards = [{"rank": at, "device": card} for at, host in enumerate(hosts) for card in host.cards]
    counts: list[collections.Counter[str]] = [collections.Counter() for _ in hosts]
    for label, same in identity.by_hardware(cards).items():
        for card in same:
            counts[card["rank"]][label] += 1
    alike = collections.defaultdict(list)
    for host, count in zip(hosts, counts, strict=True):
        text = ", ".join(f"{number} x {label}" for label, number in count.items())
        alike[text or identity.WITHOUT_DEVICE[host.records[0]["status"]]].append(host)
    kinds = sorted(alike.items(), key=lambda item: -len(item[1]))
    lines = []
    for text, some in kinds[:_GROUPS_SHOWN]:
        text = shorten(text, 66)
        room = _WIDTH - len(f"  : {text}")
        names = host_list([host.name for host in some], room)
        ranks = f" ({phrase([record['rank'] for host in some for record in host.records])})"
        lines.append(f"{names}{ranks * (len(names + ranks) <= room)}: {text}")
    others = sum(len(some) for _, some in kinds[_GROUPS_SHOWN:])
    return lines + [f"and {counted(others, 'other host')}"] * bool(others)


def render(world_size: int, ok: bool, lines_above: Sequence[str], findings: list[Record]) -> str:
    counts = collections.Counter(finding["severity"] for finding in findings)
    tally = shorten(", ".join(counted(n, name) for name, n in sorted(counts.items())), 40)
    tally += ", failed as strict" * (not ok and not counts["error"])
    lines = [f"Hardware audit of {counted(world_size, 'rank')}: {tally or 'ok'}"]
    lines += [shorten(f"  {line}", _WIDTH) for line in lines_above[:_MOST_IN_OVERVIEW]]
    shown = _fit(findings, _HEIGHT - len(lines) - 1)
    lines += [line for place in sorted(shown) for line in shown[place]]
    if hidden := len(findings) - len(shown):
        lines.append(f"and {counted(hidden, 'more finding')} in the JSON form")
    return "\n".join(lines)


def _fit(findings: list[Record], room: int) -> dict[int, list[str]]:
    """The first of each kind, cut only if they do not fit. Then whole ones, while there is room."""

    def wrap(place: int, most: int) -> list[str]:
        text = shorten("{severity} {kind}: {message}".format_map(findings[place]), 1000)
        indent = "  "
        return textwrap.wrap(
            text, _WIDTH, subsequent_indent=indent, max_lines=most, break_on_hyphens=False
        )

    firsts = sorted({f["kind"]: place for place, f in reversed([*enumerate(findings)])}.values())
    for most in range(_MOST_LINES_EACH, 0, -1):
        shown = {place: wrap(place, most) for place in firsts[:room]}
        if sum(map(len, shown.values())) <= room:
            break
    for place in range(len(findings)):
        more = {place: wrap(place, _MOST_LINES_EACH)} | shown
        if sum(map(len, more.values())) > room:
            break
        shown = more
    return shown
