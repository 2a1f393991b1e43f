"""What a rank's visibility variables, or masks, say of the devices that it should see."""

import re

from .._backends import BUILT_IN
from .schema import Record

_ONE_DEVICE = re.compile(r"[0-9]{1,9}([.:][0-9]+)?|(GPU|MIG)-.+")
_NO_DEVICE = "", "-1", "none", "NoDevFiles"


def of(record: Record) -> dict[str, str]:
    """Slurm sets every vendor's masks. Another runtime's do nothing, but HIP reads CUDA's."""
    built_for = record["runtime_version"] or ""
    others = (kind for kind in BUILT_IN if kind.runtime not in ("cuda", *built_for.split()))
    idle = {name for kind in others if kind.runtime for name in kind.visibility_variables}
    masks = record["masks"].items()
    return {name: str(mask).strip() for name, mask in masks if not (built_for and name in idle)}


def entries(mask: str) -> set[str] | None:
    """The devices that a mask lists, or None if it is no list, as "all" is not."""
    found = set() if mask in _NO_DEVICE else {entry.strip() for entry in mask.split(",")} - {""}
    return found if all(map(_ONE_DEVICE.fullmatch, found)) else None


def granted(record: Record) -> int | None:
    """How many devices the narrowest of the lists has."""
    lists = map(entries, of(record).values())
    return min((len(found) for found in lists if found is not None), default=None)


def sees_all_granted(record: Record) -> bool:
    count = granted(record)
    return count is not None and len(record.get("visible", ())) >= count


def may_explain(record: Record, count: int, passed_on: set[str]) -> bool:
    """Whether its masks, and not its host, may be why a rank does not see `count` devices."""
    for mask in of(record).values():
        # A container that gets its cards in another way has a path here, or "void".
        if mask == "all" or mask.startswith("/") or (mask == "void" and record.get("visible")):
            continue
        found = entries(mask)
        if not found or mask in passed_on or any(e.isdigit() and int(e) >= count for e in found):
            return True
    return sees_all_granted(record)
