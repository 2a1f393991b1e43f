"""Sets of ranks as ranges, such as "0-3,8"."""

from collections.abc import Iterable, Sequence
from itertools import chain, groupby


def _ranges(ranks: Iterable[int]) -> list[str]:
    places = enumerate(sorted(ranks))
    runs = ([rank for _, rank in run] for _, run in groupby(places, lambda p: p[1] - p[0]))
    return [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]


def pack(ranks: Iterable[int]) -> str:
    return ",".join(_ranges(ranks))


def unpack(text: str, world_size: int) -> tuple[int, ...]:
    bounds = (part.split("-") for part in text.split(",") if part)
    runs = (range(int(b[0]), min(int(b[-1]) + 1, world_size)) for b in bounds)
    return tuple(chain.from_iterable(runs))


def phrase(ranks: Sequence[int]) -> str:
    """For a person: "rank 3" or "ranks 0-2,5", cut short where the ranges are many."""
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    ranges = _ranges(ranks)
    rest = f",... ({len(ranks)} in all)" if len(ranges) > 4 else ""
    return f"ranks {','.join(ranges[:4])}{rest}"
