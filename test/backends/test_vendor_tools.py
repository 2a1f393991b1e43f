"""get_gpu_name and `verify`, against stand-ins that print what the vendors' tools print."""

import json
import os
import time

import pytest
import torch
from expecttest import assert_expected_inline

import torch_accel_ext as accel
from hardware_checks import CURRENT_DEVICE_NAME, check
from helpers import cli, is_running, run_python
from other_vendors import VendorUuid, as_a_build_for, replay
from simulated_cuda import A100, H100, MIG_1G, MIG_2G, ORIN, plug_in

pytestmark = pytest.mark.cuda
get_gpu_name = accel.testing.get_gpu_name

CARDS = """\
NVIDIA A100-SXM4-40GB, GPU-13096139-7ada-8313-ee08-000dd8540fe1, 00000000:07:00.0
Tesla T4, GPU-7f5c9c30-f12f-20bf-e14e-d3c4c965af32, 00000000:1B:00.0
NVIDIA H100 80GB HBM3, GPU-7f57f032-34ab-a064-c37c-7a4f75601cc5, 00000000:2A:00.0
"""
LISTING = """\
GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-13096139-7ada-8313-ee08-000dd8540fe1)
GPU 1: Tesla T4 (UUID: GPU-7f5c9c30-f12f-20bf-e14e-d3c4c965af32)
GPU 2: NVIDIA H100 80GB HBM3 (UUID: GPU-7f57f032-34ab-a064-c37c-7a4f75601cc5)
"""
INSTANCES = """\
  MIG 2g.20gb     Device  0: (UUID: MIG-377e0049-554c-540b-93c6-d0976f8426cb)
  MIG 1g.10gb     Device  1: (UUID: MIG-f39aa248-6f1b-5769-b119-8d650bb34b27)
"""


@pytest.fixture
def tool(tmp_path, monkeypatch, driver):
    """Writes a shell script that stands in for a vendor's tool."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def write(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    return write


def nvidia_smi(cards=CARDS, listing=LISTING):
    query = "--query-gpu=name,uuid,pci.bus_id --format=csv,noheader"
    return (
        f"""case "$*" in -L) printf '{listing}';; "{query}") printf '{cards}';; *) exit 2;; esac"""
    )


def test_the_rfcs_test_passes_under_a_mask_and_fails_on_a_wrong_name(tool):
    os.environ["CUDA_VISIBLE_DEVICES"] = "2,0"
    tool("nvidia-smi", nvidia_smi())
    run_python(CURRENT_DEVICE_NAME)
    tool("nvidia-smi", nvidia_smi(CARDS.replace("H100", "H800")))
    assert "AssertionError" in run_python(CURRENT_DEVICE_NAME, status=1).stderr


def test_the_hardware_check_against_nvidia_smi(tool):
    plug_in(H100)
    tool(
        "nvidia-smi",
        f'case "$1" in --id=*) echo "00000000:2A:00.0, 82000";; *) {nvidia_smi()};; esac',
    )
    check("against nvidia-smi")


def test_get_gpu_name_matches_by_uuid_and_starts_nothing(tool, driver):
    tool("nvidia-smi", nvidia_smi())
    assert [get_gpu_name("nvidia", index) for index in (0, 1)] == [H100.name, A100.name]
    assert not driver.simulatedStarted()
    for arguments, error, message in [
        (("amd", 0), ValueError, "'amd'"),
        (("nvidia", 3), ValueError, "no nvidia device 3"),
        (("nvidia", -1), ValueError, "no nvidia device -1"),
        (("nvidia", True), TypeError, "must be an int"),
    ]:
        with pytest.raises(error, match=message):
            get_gpu_name(*arguments)


def test_verify_under_mig(tool):
    plug_in(MIG_1G, MIG_2G, A100)
    tool("nvidia-smi", nvidia_smi(listing=LISTING + INSTANCES))
    assert_expected_inline(
        cli("verify").stdout,
        """\
device    name                               identity                                  result
--------  ---------------------------------  ----------------------------------------  --------
cuda:0    NVIDIA H100 80GB HBM3 MIG 1g.10gb  MIG-f39aa248-6f1b-5769-b119-8d650bb34b27  ok
cuda:1    NVIDIA H100 80GB HBM3 MIG 2g.20gb  MIG-377e0049-554c-540b-93c6-d0976f8426cb  ok
cuda:2    NVIDIA A100-SXM4-40GB              GPU-13096139-7ada-8313-ee08-000dd8540fe1  ok
""",
    )
    tool("nvidia-smi", nvidia_smi())
    with pytest.raises(LookupError, match=f"lists no device MIG-{MIG_1G.mig_uuid}"):
        get_gpu_name("nvidia", 0)


def test_verify_finds_each_kind_of_mismatch(tool):
    cards = CARDS.replace("Tesla T4", "Tesla\x1b P4").replace(":07:", ":08:")
    tool("nvidia-smi", nvidia_smi(*(x.replace("7f57", "0000") for x in (cards, LISTING))))
    assert_expected_inline(
        cli("verify", status=1).stdout,
        """\
device    name                   identity                                  result
--------  ---------------------  ----------------------------------------  -------------------------------------------------------------
cuda:0    NVIDIA H100 80GB HBM3  GPU-7f57f032-34ab-a064-c37c-7a4f75601cc5  MISMATCH: nvidia-smi lists no such UUID
cuda:1    NVIDIA A100-SXM4-40GB  GPU-13096139-7ada-8313-ee08-000dd8540fe1  MISMATCH: nvidia-smi has it at 0000:08:00.0, not 0000:07:00.0
cuda:2    Tesla T4               GPU-7f5c9c30-f12f-20bf-e14e-d3c4c965af32  MISMATCH: nvidia-smi names it 'Tesla\\x1b P4'
""",
    )
    result = json.loads(cli("verify", "--json", status=1).stdout)
    assert (result["ok"], [len(d["mismatches"]) for d in result["devices"]]) == (False, [1, 1, 1])


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo NVIDIA-SMI has failed; exit 9", "exited with status 9: NVIDIA-SMI has failed"),
        ("echo No devices were found", "unexpected: No devices were found"),
        ("true", "unexpected: nothing"),
        (nvidia_smi("", INSTANCES), "unexpected: nothing"),
        (None, "nvidia-smi is not on PATH"),
    ],
    ids=["fails", "prose", "silent", "orphan instance", "missing"],
)
def test_a_bad_tool_is_never_a_pass(tool, script, message):
    if script:
        tool("nvidia-smi", script)
    result = cli("verify", status=1, env={} if script else {"PATH": "/nonexistent"})
    assert (result.stdout, message in result.stderr) == ("", True)


def test_a_jetson(tool):
    plug_in(ORIN)
    tool(
        "nvidia-smi",
        nvidia_smi(
            f"Orin (nvgpu), {ORIN.uuid}, [N/A]\r\n", f"GPU 0: Orin (nvgpu) (UUID: {ORIN.uuid})"
        ),
    )
    assert cli("verify").stderr == ""
    assert get_gpu_name("nvidia", 0) == "Orin"


LOST = "Unable to determine the device handle for GPU0000:2A:00.0: Unknown Error\n"


@pytest.mark.parametrize("status", [15, 0])
def test_a_lost_card_does_not_void_the_others(tool, status):
    healthy = "".join(LISTING.splitlines(keepends=True)[:2])
    tool("nvidia-smi", f"{nvidia_smi(LOST, healthy + LOST + INSTANCES)}; exit {status}")
    result = cli("verify", "--json", env={"CUDA_VISIBLE_DEVICES": "2"})
    assert LOST in result.stderr
    assert LOST.strip() in json.loads(result.stdout)["complaints"][0]
    assert "lists no such UUID" in cli("verify", status=1).stdout
    plug_in(MIG_1G, A100)
    with pytest.warns(RuntimeWarning) as complaints:
        assert get_gpu_name("nvidia", 1) == A100.name
    assert LOST.strip() in str(complaints[0].message)
    # The instance must not be taken for a part of the T4, the last card before it.
    with pytest.warns(RuntimeWarning), pytest.raises(LookupError):
        get_gpu_name("nvidia", 0)


def test_a_tool_that_prints_without_end(tool):
    tool("nvidia-smi", "yes")
    with pytest.raises(RuntimeError, match="nvidia-smi printed without end"):
        get_gpu_name("nvidia", 0)


def test_a_tool_that_hangs_is_killed_with_its_children(tool, tmp_path):
    tool("nvidia-smi", f"sleep 600 & echo $! > {tmp_path}/pid; wait")
    with pytest.raises(RuntimeError, match="nvidia-smi gave no answer within 1 s"):
        get_gpu_name("nvidia", 0, timeout=1)
    time.sleep(0.2)
    assert not is_running((tmp_path / "pid").read_text().strip())


def test_verify_without_a_device_is_no_pass(tool):
    tool("nvidia-smi", nvidia_smi())
    result = cli("verify", "--json", env={"CUDA_VISIBLE_DEVICES": ""}, status=1)
    assert "no device was visible" in json.loads(result.stdout)["error"]


def test_xpu_smi_lists_the_card_of_a_tile(tool):
    name = "Intel(R) Data Center GPU Max 1550"
    replay(torch.xpu, None)
    tiles = [VendorUuid(f"8680d50b-2f00-0000-9000-00000000000{tile}") for tile in (1, 2)]
    torch.xpu.get_device_properties = lambda index: {"name": name, "uuid": tiles[index]}
    torch.xpu.is_initialized = lambda: True
    as_a_build_for("xpu")
    cards = [
        {"device_name": card, "uuid": f"00000000-0000-00{bus}-0000-002f0bd58086"}
        | {"device_id": index, "pci_bdf_address": f"0000:{bus}:00.0"}
        for index, (card, bus) in enumerate([("Another", "29"), (name, "90")])
    ]
    listing = json.dumps({"device_list": cards})
    tool("xpu-smi", f"""[ "$*" = "discovery -j" ] && echo '{listing}'""")
    assert [get_gpu_name("intel", index) for index in (0, 1)] == [name, name]
    broken = json.dumps({"device_list": [{"device_id": 0, "uuid": None}, cards[1]]})
    tool("xpu-smi", f"echo 'Warning: no permission'; echo '{broken}'; exit 1")
    with pytest.warns(RuntimeWarning) as complaints:
        assert get_gpu_name("intel", 0) == name
    assert len(complaints) == 3
    tool("xpu-smi", """echo '{"device_list": null}'""")
    with pytest.raises(LookupError, match="xpu-smi lists no device"):
        get_gpu_name("intel", 0)
    tool("xpu-smi", """echo '{"error": "Level Zero Initialization Error"}'""")
    with pytest.raises(RuntimeError, match=r"xpu-smi printed something unexpected.*Level Zero"):
        get_gpu_name("intel", 0)
