"""What the launchers tell each process of its job."""

import contextlib
import itertools
import os
import re
from pathlib import Path
from typing import NamedTuple

from .ranges import expand


class _Launcher(NamedTuple):
    """A launcher's variables. Of several for one number, the first that is set counts."""

    name: str
    rank: str
    size: str
    local_rank: str
    local_size: str
    job_id: str


def _named(name: str, prefix: str, job_id: str) -> _Launcher:
    parts = "RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"
    return _Launcher(*[name, *(f"{prefix}_{part}" for part in parts), job_id])


_PALS = "PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"
_PMI = "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID PMI_LOCAL_RANK", "MPI_LOCALNRANKS PMI_LOCAL_SIZE"
_SRUN = "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""  # A batch script has no step.
# Innermost first: torchrun may run inside mpiexec, and that inside srun.
_LAUNCHERS = (
    _Launcher("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "", "TORCHELASTIC_RUN_ID"),
    _named("openmpi", "OMPI_COMM_WORLD", "PMIX_NAMESPACE OMPI_MCA_ess_base_jobid"),
    _named("jsrun", "JSM_NAMESPACE", "LSB_JOBID PMIX_NAMESPACE"),
    _Launcher("pals", *_PALS, "PALS_APID"),
    _Launcher("mpich", *_PMI, ""),
    _Launcher("slurm", *_SRUN, "SLURM_JOB_ID SLURM_STEP_ID"),
)
# How launchers, listed or not, name a rank and a size. Not every *_RANK is that of a process.
_SCOPE = r"(.*_)?(WORLD|LOCAL|GLOBAL|NODE|TASK|JOB|NAMESPACE|MPI|MPIRUN|PMIX?|HOROVOD)_?"
_RANK = re.compile(rf"({_SCOPE}|GROUP_)?RANK|.*RANK_?ID|.*PROC_?ID|ALPS_APP_PE|PMI_ID")
_SIZE = re.compile(rf"({_SCOPE}|RANK_)SIZE|.*(N|NUM_)RANKS|MPIRUN_NPROCS")
# These launchers may tell no size, so even their rank 0 cannot know that it is alone.
_RANKS_WITHOUT_SIZE = "PALS_RANKID", "PMIX_RANK", "ALPS_APP_PE"


class Place(NamedTuple):
    """A process in its job. None is what the launcher does not tell."""

    launcher: str
    rank: int
    size: int
    local_rank: int | None
    job_id: str | None
    first_host: str | None  # Where rank 0 runs.
    is_id_a_guess: bool  # A wrapper may hide the launcher, and ranks then guess differently.

    def as_rank(self, rank: int, size: int) -> "Place":
        """A program may deal the ranks anew, or form a group that is not this launch."""
        if size != self.size:
            return self._replace(size=0, first_host=None)
        is_known = rank == self.rank or self.first_host == "127.0.0.1"
        return self._replace(rank=rank, first_host=self.first_host if is_known else None)


def _text(variables: str) -> str:
    return next(filter(None, (os.environ.get(name, "").strip() for name in variables.split())), "")


def number(variables: str) -> int | None:
    try:
        return int(text) if (text := _text(variables)) else None
    except ValueError:
        name = variables.replace(" ", " or ")
        raise ValueError(f"{name} must be a whole number, not {text!r}") from None


def _index(variables: str) -> int | None:
    return int(text) if re.fullmatch(r"\+?[0-9]{1,18}", text := _text(variables)) else None


def local_rank(place: Place | None) -> int | None:
    return _index("LOCAL_RANK") if place is None or place.local_rank is None else place.local_rank


def node_name() -> str:
    """What the scheduler calls this machine, if it says. A pod gets NODE_NAME only if it asks."""
    return _text("SLURMD_NODENAME NODE_NAME")


def job_name(place: Place | None) -> str | None:
    """For the report. Slurm's id is the one that an operator can look up."""
    if _text("SLURM_JOB_ID"):
        return ".".join(filter(None, map(_text, ("SLURM_JOB_ID", "SLURM_STEP_ID"))))
    return place.job_id if place and place.job_id != "none" else None  # That is torchrun's default.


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
        if not is_copy or outer.size != inner.size:
            break
        local = outer.local_rank if found.local_rank is None else found.local_rank
        found = outer.as_rank(found.rank, found.size)._replace(local_rank=local)
    return found


def sign_of_other_ranks(place: Place | None) -> str | None:
    """A variable which says that this process is not alone, unless torchrun itself says it is."""
    if place and "TORCHELASTIC_RUN_ID" in os.environ:
        return None
    # An outer Slurm step is no sign, and nor is an adapter's rank.
    numbers = {
        name: value
        for name in sorted(os.environ)
        if (value := _index(name)) is not None
        if not (place and name.startswith("SLURM_")) and "LORA" not in name
    }
    # A size counts beside a rank. A batch script often exports one for the steps that it starts.
    has_rank = any(_RANK.fullmatch(name) and not re.match("SLURM_|NODE_", name) for name in numbers)
    is_batch_shell = not place and "SLURM_JOB_ID" in os.environ
    for name, value in numbers.items():
        is_size = (
            (has_rank and _SIZE.fullmatch(name))
            or (name == "WORLD_SIZE" and not is_batch_shell)
            or (name.endswith("_SIZE") and f"{name[:-5]}_RANK" in numbers)
        )
        is_in_doubt = not place and name in _RANKS_WITHOUT_SIZE
        if (value > 0 and _RANK.fullmatch(name)) or (value > 1 and is_size) or is_in_doubt:
            return f"{name}={value}"
    return None


def _read(launcher: _Launcher) -> Place | None:
    if (rank := number(launcher.rank)) is None:
        return None
    # PALS may tell no size. Beside RANK, WORLD_SIZE could be that of several launches.
    borrows = launcher.name == "pals" and not _text("RANK")
    if (size := number(launcher.size + " WORLD_SIZE" * borrows)) is None:
        return None
    job_id = ".".join(filter(None, map(os.environ.get, launcher.job_id.split()))) or None
    nodes = expand(_text("SLURM_STEP_NODELIST")) if launcher.name == "slurm" else []
    first_host = next(iter(nodes), None)
    is_id_a_guess = job_id is None
    if len(nodes) == 1 or _index(launcher.local_size) == size:
        first_host = "127.0.0.1"
        job_id = job_id or f"process {_starter(launcher.rank)}"
    local = _index(launcher.local_rank)
    return Place(launcher.name, rank, size, local, job_id, first_host, is_id_a_guess)


def _starter(variable: str) -> int:
    """The launcher's own process on this host: the nearest ancestor without a rank's variable."""
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while f"\0{variable}=".encode() in b"\0" + Path(f"/proc/{pid}/environ").read_bytes():
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return pid


def planned_hosts(place: Place | None) -> list[str]:
    """The host of each rank, where the launcher tells it. It names hosts that never answer."""
    layout = os.environ.get("SLURM_DISTRIBUTION", "block")
    if place is None or place.launcher != "slurm" or not layout.startswith("block"):
        return []
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, times in runs for _ in range(int(times or 1))]
    nodes = expand(_text("SLURM_STEP_NODELIST"))
    hosts = [node for node, count in zip(nodes, counts, strict=False) for _ in range(count)]
    return hosts if len(hosts) == place.size else []
