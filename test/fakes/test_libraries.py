"""Unchanged libraries decide under a fake card as they do on that card."""

import json
import os
import sys

import pytest

import simulated_cuda
from helpers import ROOT, run

pytestmark = [pytest.mark.libraries, pytest.mark.xdist_group("libraries")]

# From the libraries' own tables and rules.
EXPECTED = {
    "T4": ("cuda", "volta_turing", None, False, 312, False),
    "A100-80GB": ("cuda", "ampere_ada", None, False, 312, True),
    "H100": ("cuda", "hopper", "FA3", True, 989, True),
    "B200": ("cuda", "blackwell", "FA4", True, 2250, True),
    "MI250X": ("cuda", "cdna2", None, False, 191.5, True),
    "MI300X": ("cuda", "cdna3", None, True, 1300, True),
    "MI355X": ("cuda", "gfx950", None, True, 2500, True),
    "RX7900XTX": ("cuda", "rdna3", None, True, 312, True),  # torchtitan takes (11, 0) for FP8.
    "Max1550": ("xpu", "pvc", None, False, 512 * 512 * 1300e-6, True),
    "ArcB580": ("xpu", "arc", None, False, 312, True),
    "M3Max": ("mps", "cpu", None, False, None, None),  # Liger does not know MPS.
}
NVIDIA = list(EXPECTED)[:4]


def decisions(python, how, keys, env):
    env = {
        **env,
        "TORCH_ACCEL_EXT_NATIVE": "off",
        "PYTHONPATH": f"{ROOT}:{ROOT}/test",
        "HF_HUB_OFFLINE": 1,
    }
    output = run(python, ROOT / "test/fakes/library_decisions.py", how, *keys, env=env).stdout
    return json.loads(output.splitlines()[-1])


@pytest.fixture(scope="module")
def faked():
    return decisions(os.environ["CPU_TORCH_PYTHON"], "fake", EXPECTED, {})


def test_they_decide_alike_on_a_fake_and_over_the_driver(faked):
    real = decisions(sys.executable, "driver", NVIDIA, simulated_cuda.variables())
    for key in NVIDIA:
        assert len(real[key]) == 12, real[key]
        assert faked[key] == real[key], (faked[key], real[key])


@pytest.mark.parametrize("key", EXPECTED)
def test_they_follow_their_own_tables(faked, key):
    found = faked[key]
    assert isinstance(found, dict), found
    names = "torchtitan: device", "Liger: architecture", "torchtitan: attention", "torchtitan: FP8"
    names += "torchtitan: TFLOPS", "Inductor: big"
    assert tuple(map(found.get, names)) == pytest.approx(EXPECTED[key]), found
    assert found["accelerate: device"] == EXPECTED[key][0]
    assert found["accelerate: ROCm"] == key.startswith(("MI", "RX"))
