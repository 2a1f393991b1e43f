"""Starts the processes of the judge, of a real card and of the fake."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch_accel_ext import _empty_runtime
from torch_accel_ext.testing import card

from . import comparing, steps

_FAKES = "TORCH_ACCEL_EXT_FAKE_DEVICES"
# Some of OpInfo's samples come from a set, whose order must be the same on both sides.
_COMMON = {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0", _FAKES: ""}


def of_the_judge(key: str) -> dict[str, str]:
    """Without torch's cache, each new tensor holds zeros and not an earlier one's values."""
    over_it = _empty_runtime.variables([card(key)] * 2)
    return {**os.environ, **_COMMON, **over_it, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}


def sweep(key: str, share: int = 1, names: Sequence[str] = ()) -> comparing.Comparison:
    def run(variables: dict[str, str]) -> dict[str, Any]:
        return steps.collect("tools.judge.sweep", [*names, f"--shares={share}"], variables)

    with ThreadPoolExecutor() as pool:
        sides = of_the_judge(key), {**os.environ, **_COMMON, _FAKES: f"2x{key}"}
        return comparing.compare(*pool.map(run, sides))


def with_values(key: str | None, names: Sequence[str] = ()) -> comparing.Sweep:
    """The sweep of one fake or, without a key, of the machine's first real card."""
    variables = {**os.environ, **_COMMON, _FAKES: key or "", "CUDA_VISIBLE_DEVICES": "0"}
    shares = 1 if names else len(os.sched_getaffinity(0))

    def run(share: int) -> comparing.Sweep:
        options = [f"--shares={shares}", f"--share={share}", "--values", *["--real"] * (not key)]
        return steps.collect("tools.judge.sweep", [*names, *options], variables)

    with ThreadPoolExecutor(shares) as pool:
        return {
            call: found for part in pool.map(run, range(shares)) for call, found in part.items()
        }


def probe() -> dict[str, Any]:
    """Without torch's kernels in Python, which take other dtypes for some shapes."""
    only_compiled = dict.fromkeys(("TORCH_DISABLE_NATIVE_JIT", "TORCH_DISABLE_NATIVE_AOT"), "1")
    return steps.collect("tools.judge.probing", [], of_the_judge("H100") | only_compiled)
