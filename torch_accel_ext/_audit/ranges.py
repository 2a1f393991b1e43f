"""Ranks and hosts as ranges, such as "0-3,8" and Slurm's "gpu[01-04,07]"."""

import itertools
import re
from collections.abc import Iterable, Sequence

from .._support.text import shorten

_NUMBERED = re.compile(r"([^.]*?)([0-9]{1,9})([^0-9.]*(?:\..*)?)")
_MOST_RUNS = 32


def _runs(numbers: Iterable[int]) -> list[list[int]]:
    steps = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    return [[number for _, number in run] for _, run in steps]


def _range(run: list[int], width: int = 1) -> str:
    return f"{run[0]:0{width}}-{run[-1]:0{width}}" if run[1:] else f"{run[0]:0{width}}"


def pack(ranks: Iterable[int]) -> str:
    return ",".join(map(_range, _runs(ranks)))


def unpack(text: str) -> tuple[int, ...]:
    bounds = (part.split("-") for part in text.split(",") if part)
    return tuple(itertools.chain.from_iterable(range(int(b[0]), int(b[-1]) + 1) for b in bounds))


def phrase(ranks: Sequence[int]) -> str:
    """For a person: "rank 3" or "ranks 0-2,5", cut short where the ranges are many."""
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    ranges = [_range(run) for run in _runs(ranks)]
    rest = f",... ({len(ranks)} in all)" if len(ranges) > 4 else ""
    return f"ranks {','.join(ranges[:4])}{rest}"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def host_list(names: Iterable[str], width: int) -> str:
    """For a person. Hosts that do not fit the width are counted."""
    families: dict[tuple[str, int, str], list[int]] = {}
    for name in (names := sorted(set(names))):
        # A name without a number is a family of its own, with numbers of no digits.
        match = _NUMBERED.fullmatch(name) if len(name) < 256 else None
        head, digits, tail = match.groups() if match else (name, "", "")
        families.setdefault((head, len(digits), tail), []).append(int(digits or 0))
    runs = [(family, run) for family, numbers in families.items() for run in _runs(numbers)]
    for count in range(min(len(runs), _MOST_RUNS), 0, -1):
        parts = []
        for (head, places, tail), same in itertools.groupby(runs[:count], lambda pair: pair[0]):
            numbers = ",".join(_range(run, places) for _, run in same) if places else ""
            parts.append(f"{head}{numbers if len(numbers) == places else f'[{numbers}]'}{tail}")
        hidden = len(names) - sum(len(run) for _, run in runs[:count])
        text, rest = ", ".join(parts), f" and {hidden} more" * bool(hidden)
        if len(text + rest) <= width or count == 1:
            return shorten(text, width - len(rest)) + rest
    return ""


def expand(nodes: str) -> list[str]:
    hosts: list[str] = []
    for pattern in re.findall(r"(?:[^,\[\s]|\[[^\]]*\])+", nodes):
        parts = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_numbers(part) if place % 2 else [part] for place, part in enumerate(parts)]
        hosts += map("".join, itertools.product(*choices))
    return hosts


def _numbers(ranges: str) -> list[str]:
    return [
        str(value).zfill(len(first))
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges)
        for value in range(int(first), int(last or first) + 1)
    ]
