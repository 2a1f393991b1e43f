"""Opens the JSON form of an audit. docs/audit.md describes it."""

import copy
from collections.abc import Mapping
from typing import Any

from .._properties import fits
from .._text import shorten
from . import identity, judge, record
from .report import DETAILS, SCHEMA_VERSION, AuditReport, Finding, Group

_REQUIRED: Any = object()


def open_document(document: object) -> AuditReport:
    if not isinstance(document, Mapping):
        raise TypeError(f"an audit must be a mapping, not {type(document).__name__}")
    if (version := _get(document, "", "schema_version", int)) != SCHEMA_VERSION:
        raise ValueError(
            f"the audit has schema_version {version}, and this release reads only {SCHEMA_VERSION}"
        )
    world_size = _get(document, "", "world_size", int)
    if world_size < 1:
        raise _malformed(f"world_size is {world_size}")
    records = copy.deepcopy(_get(document, "", "records", list))
    for place, entry in enumerate(records):
        if not record.is_sound(entry) or not 0 <= entry["rank"] < world_size:
            raise _malformed(f"records[{place}] lacks a key, or has a wrong value")
    hosts = {entry["rank"]: entry["host"] for entry in records}

    findings = []
    for place, entry in enumerate(_get(document, "", "findings", list)):
        path = f"findings[{place}]."
        kind, severity, message = (
            _get(entry, path, k, str) for k in ("kind", "severity", "message")
        )
        if severity not in ("error", "warning"):
            raise _malformed(f"{path}severity is {shorten(repr(severity), 40)}")
        ranks = _items(entry, path, "ranks", int)
        recorded = sorted({hosts[rank] for rank in ranks if rank in hosts})
        findings.append(
            Finding(kind, severity, ranks, message, _items(entry, path, "hosts", str, recorded))
        )

    if "groups" in document:
        groups = [
            Group(
                _get(entry, "groups[].", "description", str),
                _items(entry, "groups[].", "ranks", int),
            )
            for entry in _get(document, "", "groups", list)
        ]
    else:
        groups = judge.groups(records, identity.by_hardware([r for r in records if r["device"]]))
    details = {
        key: _get(document, "", key, kind)
        for key, kind in DETAILS.items()
        if document.get(key) is not None
    }
    known = AuditReport(1, []).to_dict()
    extra = {key: copy.deepcopy(value) for key, value in document.items() if key not in known}
    report = AuditReport(world_size, findings, groups, records, **details, extra=extra or None)
    if _get(document, "", "ok", bool) != report.ok:
        raise _malformed(f"ok is {document['ok']}, which contradicts the findings")
    return report


def _get(owner: object, path: str, key: str, kind: type, default: Any = _REQUIRED) -> Any:
    if not isinstance(owner, Mapping):
        raise _malformed(f"{path[:-1]} is no object")
    if (value := owner.get(key, default)) is _REQUIRED:
        raise _malformed(f"{path}{key} is missing")
    if not fits(value, kind):
        raise _malformed(f"{path}{key} must be {kind.__name__}, not {shorten(repr(value), 40)}")
    return value


def _items(
    owner: object, path: str, key: str, kind: type, default: Any = _REQUIRED
) -> tuple[Any, ...]:
    items = _get(owner, path, key, list, default)
    if not all(fits(item, kind) for item in items):
        raise _malformed(f"{path}{key} must hold only {kind.__name__}")
    return tuple(items)


def _malformed(problem: str) -> ValueError:
    return ValueError(f"the audit is malformed: {problem}")
