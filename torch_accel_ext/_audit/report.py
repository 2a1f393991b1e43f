"""The result of an audit, for programs and for people."""

import collections
import dataclasses
import json
import textwrap
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from .._text import shorten
from . import ranks

SCHEMA_VERSION = 1
# The plain fields of a report that its JSON form and a stored verdict both hold.
DETAILS = {"strict": bool, "created_at": str, "launcher": str, "job_id": str}

_WIDTH = 100
_HEIGHT = 24
_GROUPS_SHOWN = 4


@dataclasses.dataclass(frozen=True)
class Finding:
    """One problem: its `kind`, its `severity`, the `ranks` and `hosts`, and what to do."""

    kind: str
    severity: Literal["error", "warning"]
    ranks: tuple[int, ...]
    message: str
    hosts: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "ranks": list(self.ranks), "hosts": list(self.hosts)}


class Group(NamedTuple):
    """Ranks on like hardware."""

    description: str
    ranks: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class AuditReport:
    """The verdict on a job, the same on every rank that took part.

    Attributes:
        world_size: The number of ranks in the job.
        findings: The problems, errors first.
        groups: The ranks on each kind of hardware, the most common first.
        records: On rank 0, the JSON record of each rank that sent a sound one. Elsewhere empty.
        strict: Whether a warning fails the audit too.
        created_at: When the verdict was reached, in ISO 8601.
        launcher: "torchrun", "slurm", "mpich" or "openmpi".
        job_id: The launcher's name for the job, such as Slurm's "JOB.STEP".
        extra: The keys of a stored audit that `from_dict` did not know. `to_dict` gives them back.
    """

    world_size: int
    findings: list[Finding]
    groups: list[Group] = dataclasses.field(default_factory=list, repr=False)
    records: list[dict[str, Any]] = dataclasses.field(
        default_factory=list, repr=False, compare=False
    )
    strict: bool = False
    created_at: str | None = dataclasses.field(default=None, compare=False)
    launcher: str | None = dataclasses.field(default=None, compare=False)
    job_id: str | None = dataclasses.field(default=None, compare=False)
    extra: dict[str, Any] | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def ok(self) -> bool:
        """Whether no finding is an error, or under `strict` whether there is none at all."""
        return not any(self.strict or finding.severity == "error" for finding in self.findings)

    def raise_for_errors(self) -> None:
        """Raise a RuntimeError with the summary unless the report is `ok`."""
        if not self.ok:
            raise RuntimeError(str(self))

    def to_dict(self) -> dict[str, Any]:
        """The report as plain JSON values, in the format of docs/audit.md."""
        return {
            "schema_version": SCHEMA_VERSION,
            "world_size": self.world_size,
            "ok": self.ok,
            **{key: getattr(self, key) for key in DETAILS},
            "records": self.records,
            "findings": [finding.to_dict() for finding in self.findings],
            "groups": [{"description": g.description, "ranks": list(g.ranks)} for g in self.groups],
            **(self.extra or {}),
        }

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> "AuditReport":
        """Open a stored audit, from this release or an earlier or later one.

        Raises:
            ValueError: It has another schema version, or is malformed.
        """
        from .stored import open_document  # Every import of the package loads this file.

        return open_document(document)

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    def __str__(self) -> str:
        """A summary of at most 24 lines of 100 characters, whatever the size of the job."""
        severities = collections.Counter(finding.severity for finding in self.findings)
        tally = ", ".join(_counted(number, name) for name, number in sorted(severities.items()))
        tally = shorten(tally, 40) + ", failed as strict" * (
            not self.ok and not severities["error"]
        )
        lines = [f"Hardware audit of {_counted(self.world_size, 'rank')}: {tally or 'ok'}"]
        for group in self.groups[:_GROUPS_SHOWN]:
            lines.append(shorten(f"  {ranks.phrase(group.ranks)}: {group.description}", _WIDTH))
        if others := self.groups[_GROUPS_SHOWN:]:
            lines.append(f"  and {_counted(sum(len(g.ranks) for g in others), 'other rank')}")
        # Each kind gets a place before any kind gets a second.
        seen: collections.Counter[str] = collections.Counter()
        turns = []
        for position, finding in enumerate(self.findings):
            turns.append((seen[finding.kind], position))
            seen[finding.kind] += 1
        shown = sorted(position for _, position in sorted(turns)[:8])
        for position in shown:
            finding = self.findings[position]
            text = shorten(f"{finding.severity} {finding.kind}: {finding.message}", 1000)
            room = (_HEIGHT - 2 - _GROUPS_SHOWN - 1) // len(shown)
            lines += textwrap.wrap(
                text, _WIDTH, subsequent_indent="  ", max_lines=room, break_on_hyphens=False
            )
        if hidden := len(self.findings) - len(shown):
            lines.append(f"and {_counted(hidden, 'more finding')} in the JSON form")
        return "\n".join(lines)


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def encode(report: AuditReport) -> dict[str, Any]:
    """A report without its records, small enough for one value in a store."""
    return {
        "findings": [[f.kind, f.severity, ranks.pack(f.ranks), f.message] for f in report.findings],
        "groups": [[group.description, ranks.pack(group.ranks)] for group in report.groups],
        # Apart from the findings, whose form the ranks of release 0.1 rely on.
        "hosts": [finding.hosts for finding in report.findings],
        **{key: getattr(report, key) for key in DETAILS},
    }


def decode(verdict: dict[str, Any], world_size: int) -> AuditReport:
    hosts = verdict.get("hosts") or [()] * len(verdict["findings"])
    return AuditReport(
        world_size,
        [
            Finding(kind, severity, ranks.unpack(who, world_size), message, tuple(where))
            for (kind, severity, who, message), where in zip(
                verdict["findings"], hosts, strict=True
            )
        ],
        [Group(text, ranks.unpack(who, world_size)) for text, who in verdict["groups"]],
        **{key: verdict[key] for key in DETAILS if key in verdict},
    )
