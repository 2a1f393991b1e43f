"""Ranks and hosts as ranges, such as "0-3,8" and Slurm's "gpu[01-04,07]"."""

import itertools
import re
from collections.abc import Iterable, Sequence


def _ranges(ranks: Iterable[int]) -> list[str]:
    steps = itertools.groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0])
    runs = ([rank for _, rank in run] for _, run in steps)
    return [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]


def pack(ranks: Iterable[int]) -> str:
    return ",".join(_ranges(ranks))


def unpack(text: str) -> tuple[int, ...]:
    bounds = (part.split("-") for part in text.split(",") if part)
    return tuple(itertools.chain.from_iterable(range(int(b[0]), int(b[-1]) + 1) for b in bounds))


def phrase(ranks: Sequence[int]) -> str:
    """For a person: "rank 3" or "ranks 0-2,5", cut short where the ranges are many."""
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    ranges = _ranges(ranks)
    rest = f",... ({len(ranks)} in all)" if len(ranges) > 4 else ""
    return f"ranks {','.join(ranges[:4])}{rest}"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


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
