"""The columns of the evaluation: builds what each needs, and runs the probes in it."""

import json
import sys
from pathlib import Path
from typing import NamedTuple

from tools.commands import ToolError, run
from tools.compiler import compile_cxx
from tools.patch_series import series, wheel

HERE = Path(__file__).resolve().parent

# What a backend provides before it opts in.
REQUIRED = (
    "primary contexts",
    "events",
    "streams",
    "pinned memory",
    "device allocator",
    "device module",
    "RNG state",
    "process group backend",
)
OPTED_IN = ("guard", "hooks", "opt-in")

VARIABLES = {
    # Anything else makes torch_xla look for a TPU, by asking a cloud's metadata server.
    "PJRT_DEVICE": "CPU",
    "TPU_SKIP_MDS_QUERY": "1",
    "CPU_NUM_DEVICES": "4",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
}


class Result(NamedTuple):
    outcome: str
    error: str


class Cost(NamedTuple):
    """Of one call of getAccelerator."""

    stock_ns: float
    patched_ns: float
    allocations: float


Column = dict[str, Result]


def on_torch_xla(python: Path, folder: Path) -> dict[str, Column]:
    """The columns for real torch_xla, which `python` must have."""
    query = (
        "import importlib.metadata as m, importlib.util as u;"
        "print(m.version('torch'), m.version('torch_xla'), u.find_spec('torch').origin, sep='\\n')"
    )
    try:
        version, xla_version, origin = run(python, "-c", query).splitlines()
    except ToolError as error:
        raise ToolError(f"{python} must be an interpreter that has torch_xla: {error}") from None
    naive = _interposer(folder / "naive_for_torch_xla.so", Path(origin).parent)
    label = f"torch {version}, torch_xla {xla_version}"
    return {
        f"stock ({label})": _measure(python, folder, "", ""),
        f"naive ({label})": _measure(python, folder, naive, ""),
    }


class StandIn:
    """The stand-in backend and the patch's own lines, built for this interpreter's torch."""

    def __init__(self, tree: Path, folder: Path) -> None:
        """`tree` has the series applied, and `folder` takes the binaries."""
        if wheel.installed_release() != wheel.VERSION:
            raise ToolError(f"this needs torch {wheel.VERSION}, not {wheel.installed_release()}")
        self._tree, self._folder = tree, folder
        hunks = series.added_lines("aten/src/ATen/DeviceAccelerator.cpp", series.parts()["xla"])
        for function, lines in zip(["getAccelerator", "isAccelerator"], hunks, strict=True):
            (folder / f"{function}.inc").write_text(lines)
        self.patch = _interposer(folder / "patch.so", wheel.package(), tree)
        self.library = folder / "stand_in.so"
        compile_cxx(
            *("-shared", HERE / "stand_in.cpp", "-o", self.library),
            torch=wheel.package(),
            patched=tree,
            libraries=["c10", "torch_cpu"],
        )

    def columns(self) -> dict[str, Column]:
        naive = _interposer(self._folder / "naive.so", wheel.package())
        label = f"torch {wheel.VERSION}, stand-in"
        return {
            f"stock ({label})": self._measure("", "guard"),
            f"naive ({label})": self._measure(naive, "guard"),
            f"patch, not opted in ({label})": self._measure(self.patch, "guard", "hooks"),
            f"patch, opted in ({label})": self._measure(self.patch, *OPTED_IN, *REQUIRED),
        }

    def without_each_requirement(self) -> dict[str, Column]:
        return {
            lacking: self._measure(self.patch, *OPTED_IN, *(a for a in REQUIRED if a != lacking))
            for lacking in REQUIRED
        }

    def costs(self) -> dict[str, Cost]:
        program = self._folder / "cost"
        compile_cxx(
            *(HERE / "cost.cpp", "-O2", f"-I{self._folder}", "-o", program, self.library),
            torch=wheel.package(),
            patched=self._tree,
            libraries=["c10", "torch_cpu"],
        )
        states = {
            "not loaded": (),
            "a guard, as in torch_xla 2.9": ("guard",),
            "opted in": OPTED_IN,
        }
        return {
            state: Cost(*map(float, run(program, *abilities).split()))
            for state, abilities in states.items()
        }

    def _measure(self, interposer: Path | str, *abilities: str) -> Column:
        return _measure(Path(sys.executable), self._folder, interposer, self.library, *abilities)


def _interposer(output: Path, torch: Path, patched: Path | None = None) -> Path:
    compile_cxx(
        *("-shared", HERE / "accelerator.cpp", "-o", output, "-Wl,--no-as-needed"),
        f"-I{output.parent}" if patched else "-DNAIVE",
        torch=torch,
        patched=patched,
        libraries=["c10", "torch_cpu"],
    )
    return output


def _measure(python: Path, folder: Path, *arguments: Path | str) -> Column:
    output = folder / "results.json"
    command = [python, "-m", "tools.xla_evaluation.worker", output, *arguments]
    run(*command, env=VARIABLES, cwd=HERE.parents[1])
    return {row: Result(*result) for row, result in json.loads(output.read_text()).items()}
