"""What the launchers tell each process of its job."""

import contextlib
import itertools
import os
import re
from pathlib import Path
from typing import NamedTuple


class _Launcher(NamedTuple):
    """The names of a launcher's variables."""

    name: str
    rank: str
    size: str
    local_rank: str
    local_size: str = ""
    job_id: tuple[str, ...] = ()
    nodes: str = ""


# A launcher inherits the variables of one that started it. These nest from the last to the first.
_LAUNCHERS = (
    _Launcher("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", job_id=("TORCHELASTIC_RUN_ID",)),
    _Launcher(
        "openmpi",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        job_id=("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    ),
    _Launcher("mpich", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    # A batch script's own shell has no step, and so no size.
    _Launcher(
        "slurm",
        "SLURM_PROCID",
        "SLURM_STEP_NUM_TASKS",
        "SLURM_LOCALID",
        job_id=("SLURM_JOB_ID", "SLURM_STEP_ID"),
        nodes="SLURM_STEP_NODELIST",
    ),
)


class Place(NamedTuple):
    """A process in its job. None is what the launcher does not tell."""

    launcher: str
    rank: int
    size: int
    local_rank: int | None
    job_id: str | None
    first_host: str | None  # Where rank 0 runs.
    is_id_a_guess: bool  # A wrapper may hide the launcher, and ranks then guess differently.


def number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise ValueError(f"{variable} must be a whole number, not {text!r}") from None


def local_rank(place: Place | None) -> int | None:
    return _index("LOCAL_RANK") if place is None or place.local_rank is None else place.local_rank


def _index(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else None


def find() -> Place | None:
    """This process's place under the innermost launcher, if there is one."""
    places = [place for launcher in _LAUNCHERS if (place := _read(launcher))]
    if not places or "TORCHELASTIC_RUN_ID" in os.environ:
        return next(iter(places), None)
    # A pod or a profile may export RANK=0 and WORLD_SIZE=1, which must not hide a larger job.
    if places[0][:3] == ("torchrun", 0, 1) and places[1:]:
        del places[0]
    # A script may copy a launcher's numbers to RANK and WORLD_SIZE, and srun may give MPICH's.
    found = places[0]
    for inner, outer in itertools.pairwise(places):
        is_copy = inner.launcher == "torchrun" or inner.local_rank is None
        if not is_copy or (outer.rank, outer.size) != (inner.rank, inner.size):
            break
        found = outer if found.local_rank is None else outer._replace(local_rank=found.local_rank)
    return found


def _read(launcher: _Launcher) -> Place | None:
    rank, size = number(launcher.rank), number(launcher.size)
    if rank is None or size is None:
        return None
    job_id = ".".join(filter(None, map(os.environ.get, launcher.job_id))) or None
    nodes = _expand(os.environ.get(launcher.nodes, ""))
    first_host = next(iter(nodes), None)
    is_id_a_guess = job_id is None
    if len(nodes) == 1 or _index(launcher.local_size) == size:
        first_host = "127.0.0.1"
        job_id = job_id or f"process {_starter(launcher.rank)}"
    return Place(
        launcher.name, rank, size, _index(launcher.local_rank), job_id, first_host, is_id_a_guess
    )


def _starter(variable: str) -> int:
    """The launcher's own process on this host: the nearest ancestor without a rank's variable."""
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while f"\0{variable}=".encode() in b"\0" + Path(f"/proc/{pid}/environ").read_bytes():
            pid = process_stat(pid, 4)
    return pid


def process_stat(pid: int | str, field: int) -> int:
    """A number from Linux's /proc/PID/stat, by its place as proc(5) counts."""
    return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[field - 3])


def _expand(nodes: str) -> list[str]:
    """Slurm's list of hosts, such as "gpu[01-02,07],login"."""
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


def planned_hosts(place: Place | None) -> list[str]:
    """The host of each rank, where the launcher tells it. It names hosts that never answer."""
    layout = os.environ.get("SLURM_DISTRIBUTION", "block")
    if place is None or place.launcher != "slurm" or not layout.startswith("block"):
        return []
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, times in runs for _ in range(int(times or 1))]
    nodes = _expand(os.environ.get("SLURM_STEP_NODELIST", ""))
    hosts = [node for node, count in zip(nodes, counts, strict=False) for _ in range(count)]
    return hosts if len(hosts) == place.size else []


def devices_per_rank(place: Place | None) -> int:
    """From Slurm's --gpus-per-task, such as "2" or "a100:2"."""
    count = os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    return max(int(count), 1) if place and place.launcher == "slurm" and count.isdecimal() else 1
