"""The `list` command, and wrong calls."""

import dataclasses
import json
import os
import socket
import subprocess
import sys

import pytest
from expecttest import assert_expected_inline

import torch_accel_ext as accel
from helpers import ROOT, cli, python, run
from simulated_cuda import H100, plug_in

CPU = "--devices-per-host=0"


@pytest.mark.cuda
def test_the_table(driver):
    assert_expected_inline(
        cli().stdout,
        """\
device    name                                      memory    arch    units    PCI address
--------  ----------------------------------------  --------  ------  -------  -------------
cuda:0    NVIDIA H100 80GB HBM3                     80.0 GiB  sm_90   132      0000:2a:00.0
          GPU-7f57f032-34ab-a064-c37c-7a4f75601cc5
cuda:1    NVIDIA A100-SXM4-40GB                     40.0 GiB  sm_80   108      0000:07:00.0
          GPU-13096139-7ada-8313-ee08-000dd8540fe1
cuda:2    Tesla T4                                  16.0 GiB  sm_75   40       0000:1b:00.0
          GPU-7f5c9c30-f12f-20bf-e14e-d3c4c965af32
""",
    )


@pytest.mark.cuda
def test_json_holds_the_records(driver):
    listed = json.loads(cli("list", "--json").stdout)
    assert listed == {
        "devices": [d.to_dict() for d in accel.list_devices()],
        "simulated": False,
        "fake": False,
    }


def test_without_an_accelerator_it_shows_the_cpu_and_says_why():
    result = cli(env={"CUDA_VISIBLE_DEVICES": ""})
    assert accel.get_device_name("cpu") in result.stdout.splitlines()[2]
    assert "built with" in result.stderr
    result = cli("--json", env={"CUDA_VISIBLE_DEVICES": ""})
    assert json.loads(result.stdout)["devices"] == [accel.get_device_properties("cpu").to_dict()]


@pytest.mark.native
def test_simulated_devices_say_so():
    assert_expected_inline(
        cli("--simulate", "1e3", "list", "--simulate", "B").stdout,
        """\
device    name    memory    arch    units    PCI address
--------  ------  --------  ------  -------  -------------
sim:0     1e3     -         -       -        -
sim:1     B       -         -       -        -
These devices are simulated.
""",
    )
    assert json.loads(cli("--json", "--simulate", "A").stdout)["simulated"] is True


@pytest.mark.cuda
def test_a_name_stays_text(driver):
    name = "A\x1b[2J\r\n\x9b\x7f\u202eé"
    plug_in(dataclasses.replace(H100, name=name))
    table = cli(env={"PYTHONIOENCODING": "ascii"}, cold=True).stdout
    assert r"A\x1b[2J\r\n\x9b\x7f\u202e\xe9" in table
    text = cli("--json").stdout
    assert json.loads(text)["devices"][0]["name"] == name
    assert all(line.isprintable() for line in (table + text).split("\n"))


def test_import_serves_any_plugin(tmp_path):
    (tmp_path / "vendor.py").write_text(
        "import helpers\n"
        "helpers.add_plugin('npu', get_device_name='Chip {}'.format, _lazy_init=lambda: None)"
    )
    path = os.pathsep.join([str(tmp_path), f"{ROOT}/test", os.getenv("PYTHONPATH", "")])
    listed = json.loads(cli("--import", "vendor", "--json", env={"PYTHONPATH": path}).stdout)
    assert [device["name"] for device in listed["devices"]] == ["Chip 0", "Chip 1"]


@pytest.mark.cuda
def test_a_hanging_driver_is_a_failure(driver):
    result = cli("--timeout", "1", env={"SIMULATED_CUDA_FAULT": "hang"}, status=1)
    assert (result.stdout, "no answer within 1 s" in result.stderr) == ("", True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--import", "nonesuch"], "cannot import 'nonesuch'"),
        (["--simulate", ""], "needs a name"),
        (["audit", "--timeout", "0"], "timeout must be above 0"),
        (["audit", "--devices-per-host=-1"], "no whole number from 0 up"),
        (["audit", "--require-name", "("], "no regular expression"),
        (["--\x1b[2J"], r"unrecognized arguments: --\x1b[2J"),
    ],
)
def test_a_wrong_call(arguments, message):
    result = cli(*arguments, status=2)
    assert message in result.stderr
    assert result.stdout == ""


def shell(script, folder, **options):
    audit = f'audit() {{ {python()} -m torch_accel_ext audit {CPU} "$@"; }}'
    return run("bash", "-c", f"set -o pipefail; {audit}; {script}", cwd=folder, **options)


@pytest.mark.parametrize(
    ("target", "redirection"),
    [
        ("/dev/stdout", ">log"),
        ("log", ">log"),
        ("/dev/stderr", "2>log >&2"),
        ("/dev/stdout", "|cat >log"),
    ],
)
def test_output_adds_to_a_stream_or_a_log(tmp_path, target, redirection):
    shell(f"(echo before; audit --output {target}; echo after) {redirection}", tmp_path)
    log = (tmp_path / "log").read_text()
    document, end = json.JSONDecoder().raw_decode(log, log.index("{"))
    assert log.startswith("before\nHardware audit")
    assert (document["ok"], log[end:]) == (True, "\nafter\n")


def test_output_adds_to_any_open_log_and_an_ordinary_file_keeps_its_mode(tmp_path):
    for name in ("log", "file"):
        (tmp_path / name).write_text("before\n")
        (tmp_path / name).chmod(0o640)
    shell(f"{sys.executable} -m torch_accel_ext audit {CPU} --output /dev/fd/7 7>>log", tmp_path)
    assert (tmp_path / "log").read_text().startswith("before\n{")
    shell(f"{sys.executable} -m torch_accel_ext audit {CPU} --output /dev/fd/7 7<>log", tmp_path)
    assert (tmp_path / "log").read_text().count("schema_version") == 2
    shell("ln -s file link; audit --output link", tmp_path)
    assert json.loads((tmp_path / "file").read_text())["ok"] is True
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o640


def test_output_to_a_file_that_is_open_for_reading_is_one_report(tmp_path):
    (file := tmp_path / "file").write_text("old " * 9999)
    run("flock", file, sys.executable, "-m", "torch_accel_ext", "audit", CPU, "--output", file)
    assert json.loads(file.read_text())["ok"] is True


def test_output_to_a_dash_and_to_a_pipe(tmp_path):
    assert json.loads(cli("audit", CPU, "--output", "-", cwd=tmp_path).stdout)["ok"] is True
    assert os.listdir(tmp_path) == []
    assert '"ok": true' in shell("mkfifo p; (sleep 2; cat p) & audit --output p", tmp_path).stdout
    result = shell("audit --timeout 1 --output p", tmp_path, status=1, timeout=30)
    assert result.stdout.startswith("Hardware audit of 1 rank: ok")
    assert "cannot write p: nothing reads it" in result.stderr


def test_output_to_a_socket_as_under_systemd(tmp_path):
    ours, theirs = socket.socketpair()
    command = python(), "-m", "torch_accel_ext", "audit", CPU, "--output", "/dev/stdout"
    subprocess.run(command, stdout=theirs, check=True, cwd=tmp_path)
    assert b'"schema_version": 1' in ours.recv(2**16)


def test_the_option_that_deepspeed_adds():
    assert cli("--local_rank=0", "audit", CPU).stdout == cli("audit", CPU, "--local-rank=0").stdout


@pytest.mark.launchers
def test_output_to_a_bind_mounted_file(tmp_path):
    script = (
        f"touch a b; mount --bind a b; {sys.executable} -m torch_accel_ext audit {CPU} --output b"
    )
    run("unshare", "-m", "sh", "-ec", script, cwd=tmp_path)
    assert json.loads((tmp_path / "a").read_text())["ok"] is True
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]


@pytest.mark.slow
@pytest.mark.parametrize("ending", [">&-", "| true", "--json | true"])
def test_a_closed_stdout_ends_quietly_with_the_verdict(tmp_path, ending):
    for options, status in [("--output out", 0), ("--devices-per-host 99", 1)]:
        script = f"{sys.executable} -m torch_accel_ext audit {CPU} {options} {ending}"
        assert shell(script, tmp_path, status=status).stderr == ""
    assert json.loads((tmp_path / "out").read_text())["ok"] is True


def test_audit_asks_a_plugin_in_the_main_thread(tmp_path):
    (tmp_path / "vendor.py").write_text(
        "import helpers, threading\n"
        "def properties(index):\n"
        "    assert threading.current_thread() is threading.main_thread()\n"
        "    return {'name': 'Chip'}\n"
        "helpers.add_plugin('npu', get_device_properties=properties)"
    )
    path = os.pathsep.join([str(tmp_path), f"{ROOT}/test", os.getenv("PYTHONPATH", "")])
    assert "rank 0: Chip" in cli("--import", "vendor", "audit", env={"PYTHONPATH": path}).stdout
