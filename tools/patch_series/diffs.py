"""Reads and writes the hunks of a file that `git format-patch` made."""

import dataclasses
import itertools
import re
from collections.abc import Collection

_FILE = re.compile(r"^(?=diff --git )", re.MULTILINE)
_HUNK = re.compile(r"^(?=@@ )", re.MULTILINE)
_RANGES = re.compile(r"@@ -(\d+)\S* \+(\d+)\S* @@(.*)")


@dataclasses.dataclass(frozen=True)
class Hunk:
    old_start: int
    new_start: int
    heading: str
    lines: list[str]  # Each starts with a space, a plus or a minus.

    def side(self, marks: str) -> list[str]:
        """The lines that have one of these marks, without it."""
        return [line[1:] for line in self.lines if line[0] in marks]

    def places(self, text: str) -> int:
        """At how many places in `text` the hunk would apply."""
        wanted, lines = self.side(" -"), text.split("\n")
        return sum(lines[at : at + len(wanted)] == wanted for at in range(len(lines)))

    def trimmed(self, allowed: Collection[str]) -> "Hunk":
        """The hunk with its outer context cut back to the nearest run of allowed lines."""

        def excess(lines: list[str]) -> int:
            context = list(itertools.takewhile(lambda line: line[0] == " ", lines))
            kept = list(itertools.takewhile(lambda line: line[1:] in allowed, context[::-1]))
            return len(context) - len(kept)

        first, end = excess(self.lines), len(self.lines) - excess(self.lines[::-1])
        return Hunk(
            self.old_start + first, self.new_start + first, self.heading, self.lines[first:end]
        )

    def __str__(self) -> str:
        old, new = (
            f"{start},{len(self.side(marks))}".removesuffix(",1")
            for start, marks in [(self.old_start, " -"), (self.new_start, " +")]
        )
        return "\n".join([f"@@ -{old} +{new} @@{self.heading}", *self.lines, ""])


@dataclasses.dataclass(frozen=True)
class FileDiff:
    header: str
    hunks: list[Hunk]

    @property
    def path(self) -> str:
        return self.header.partition("\n")[0].rpartition(" b/")[2]

    @property
    def is_new(self) -> bool:
        return "\nnew file mode " in self.header

    def __str__(self) -> str:
        return self.header + "".join(map(str, self.hunks))


def parse(patch: str) -> tuple[str, list[FileDiff]]:
    """Split a patch without a signature into its message and its diffs."""
    message, *sections = _FILE.split(patch)
    pieces = (_HUNK.split(section) for section in sections)
    return message, [FileDiff(header, list(map(_hunk, hunks))) for header, *hunks in pieces]


def _hunk(text: str) -> Hunk:
    first, *lines = text.removesuffix("\n").split("\n")
    [(old_start, new_start, heading)] = _RANGES.findall(first)
    return Hunk(int(old_start), int(new_start), heading, lines)
