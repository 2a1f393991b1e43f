"""What a rank should see, by its visibility variables, or masks, and by the scheduler's grant."""

import functools
import re

from ..._backends import BUILT_IN
from .. import identity
from ..ranges import counted
from ..schema import Record

_ONE_DEVICE = re.compile(r"[0-9]{1,9}([.:][0-9]+)?|(GPU|MIG)-.+")
_NO_DEVICE = "", "-1", "none", "NoDevFiles"
_ALL = re.compile(r"(level_zero|\*):(gpu|\*)")  # As ONEAPI_DEVICE_SELECTOR says it.
_CONTAINER = "NVIDIA_VISIBLE_DEVICES"
_Entries = frozenset[str]


@functools.lru_cache(maxsize=256)
def _entries(mask: str) -> _Entries | None:
    """The devices that a mask lists, or None if it is no list."""
    found = set() if mask.strip() in _NO_DEVICE else {e.strip() for e in mask.split(",")} - {""}
    return frozenset(found) if all(map(_ONE_DEVICE.fullmatch, found)) else None


def _first(count: int) -> _Entries:
    return frozenset(map(str, range(min(count, 1024))))


def _lists(record: Record) -> dict[str, _Entries | None]:
    """Slurm sets every vendor's masks. Another runtime's do nothing, but HIP reads CUDA's."""
    built_for = record["runtime_version"] or ""
    others = (kind for kind in BUILT_IN if kind.runtime not in ("cuda", *built_for.split()))
    idle = {name for kind in others if kind.runtime for name in kind.visibility_variables}
    masks = record["masks"].items()
    found = {name: str(mask) for name, mask in masks if not (built_for and name in idle)}
    return {name: _entries(mask) for name, mask in found.items() if not _ALL.fullmatch(mask)}


def _allowed(record: Record, most: int = 0) -> int:
    """How many granted cards the masks let through, or 0 if one of them names any other.

    `most` takes the place of a grant that is unknown or larger.
    """
    grant = {name: str(text).strip() for name, text in record["grant"].items()}
    lists = _lists(record)
    ids = _entries(grant.get("SLURM_STEP_GPUS") or grant.get("SLURM_JOB_GPUS", "")) or frozenset()
    told = re.fullmatch("[0-9]{1,3}", grant.get("SLURM_GPUS_ON_NODE", ""))
    count = int(told[0]) if told else len(ids)
    # A cgroup renumbers the cards. Users leave this mask of Slurm's alone, so it shows how.
    indices = _entries(str(record["masks"].get("GPU_DEVICE_ORDINAL", ""))) or ids | _first(count)
    # A container that has all cards, or gets them in another way, has "all", a path or "void".
    if (container := lists.pop(_CONTAINER, None)) is not None:
        indices = _first(count := min(len(container), count or len(container)))
    elif most:
        indices = _first(count := min(most, count or most))
    elif not lists:
        return 0
    # ROCm applies the other masks to what its own has left.
    for name, mask in sorted(lists.items(), key=lambda item: not item[0].startswith("ROCR")):
        # Ids may have been copied from another host, unless one of them has been found here.
        if not mask or not all(e in indices if e[0].isdigit() else record["visible"] for e in mask):
            return 0
        count = min(count, len(mask))
        indices = _first(count) if name.startswith("ROCR") else indices
    return count


def has_looked(record: Record) -> bool:
    """Whether `visible` is all that the rank can see."""
    is_whole = record["visible"] and not record["visible_error"]
    return bool(is_whole or record["status"] == "no_accelerator")


def lost(record: Record) -> str:
    """Such as "7 of 8 granted devices", if the masks list more of those than the rank sees."""
    if not (record["grant"] or _CONTAINER in record["masks"]) or not record["device_type"]:
        return ""
    # A process may see only one of the MIG instances that it was granted.
    is_mig = record["device"] and identity.is_instance(record["device"])
    if not has_looked(record) or is_mig or (record["visible"] and "MIG-" in str(record["masks"])):
        return ""
    seen, granted = len(record["visible"]), _allowed(record)
    return f"{seen} of {counted(granted, 'granted device')}" * (seen < granted)


def would_see(records: list[Record], count: int) -> bool:
    """Whether a host's ranks would see this many cards between them, if it had them."""
    first, names = records[0], set.intersection(*(set(record["masks"]) for record in records))
    masks = {name: ",".join(str(record["masks"][name]) for record in records) for name in names}
    return all(map(has_looked, records)) and _allowed(first | {"masks": masks}, count) >= count
