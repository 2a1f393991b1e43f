"""What only a real GPU can show: `pytest -m hardware`.

Each check runs in a new process, away from the simulated driver that conftest.py loads. So that
the checks themselves cannot rot, they also run over that driver.
"""

import re
import shutil
import subprocess

import pytest

import card_behaviours
from hardware_checks import CURRENT_DEVICE_NAME, NVIDIA_CHECKS, check
from helpers import ROOT, run_python


@pytest.mark.hardware
def test_current_device_name():
    run_python(CURRENT_DEVICE_NAME, cold=True)


@pytest.mark.hardware
@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("name", NVIDIA_CHECKS)
def test_on_an_nvidia_gpu(name):
    check(name, cold=True)


@pytest.fixture
def row(request):
    listing = subprocess.run("nvidia-smi -L", shell=True, capture_output=True, text=True).stdout
    if len(re.findall("^GPU ", listing, re.M)) < (
        cards := card_behaviours.TABLE[request.param].cards
    ):
        pytest.skip(f"needs {cards} of NVIDIA's GPUs")
    if "numpy" in request.param:
        pytest.importorskip("numpy")
    return request.param


@pytest.mark.hardware
@pytest.mark.parametrize("row", card_behaviours.TABLE, indirect=True)
def test_the_real_card_does_what_a_fake_does(row):
    code = f"import sys; sys.path.append({str(ROOT / 'test')!r}); import card_behaviours"
    run_python(f"{code}; card_behaviours.{row}()", cold=True)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "name", [pytest.param("against torch", marks=pytest.mark.recent), "no context", "fork safety"]
)
def test_the_checks_over_the_simulated_driver(driver, name):
    check(name)


def test_they_are_collected_with_only_torch_and_pytest():
    code = """
        import sys, pytest
        sys.modules.update(dict.fromkeys(["expecttest", "hypothesis", "build", "tabulate"]))
        sys.exit(pytest.main(["-q", "-pno:cacheprovider", "-m", "hardware", "--collect-only"]))
    """
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "TORCH_ACCEL_EXT_NATIVE": "off"}
    assert "::test_current_device_name\n" in run_python(code, cwd=ROOT, env=env).stdout
