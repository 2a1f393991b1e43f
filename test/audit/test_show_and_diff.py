"""The commands that read stored audits."""

import json
import re
import sys

import pytest

from helpers import ROOT, cli, code_blocks, python, run, run_python
from jobs import cluster
from simulated_cuda import EIGHT

OLD = [ROOT / "test/data" / release / "audit.json" for release in ("9c6c32e", "f5d0cd4")]
TEXT = OLD[1].read_text()


@pytest.mark.parametrize("path", OLD)
def test_files_of_earlier_releases(path):
    assert "\nerror shared_device: ranks 0-1" in cli("show", path).stdout
    assert cli("show", path, "--suspect-nodes").stdout == ""
    assert (
        json.loads(cli("show", path, "--json").stdout)["records"]
        == json.loads(path.read_text())["records"]
    )
    assert cli("diff", path, path).stdout == ""


def test_standard_input():
    ours = f"{python()} -m torch_accel_ext"
    shown = run("sh", "-c", f"{ours} audit --devices-per-host=0 --json | {ours} show -").stdout
    assert shown == cli("audit", "--devices-per-host=0").stdout
    changes = run("sh", "-c", f"{ours} --json diff {OLD[0]} - < {OLD[1]}", status=1).stdout
    assert json.loads(changes)["changes"][0] == {
        "kind": "world_size",
        "nodes": [],
        "before": "2",
        "after": "3",
        "message": "the job had 2 ranks, and has 3",
    }
    assert "only one of the two" in cli("diff", "-", "-", status=2).stderr
    assert "standard input: it is empty" in cli("show", "-", status=2).stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "file").write_text(TEXT, encoding, newline="\r\n")
    assert cli("diff", OLD[1], tmp_path / "file").stdout == ""


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"\n", "it is empty"),
        (TEXT[:900].encode(), "it is cut short"),
        (b"\x80\x04pickle", "is not JSON"),
        (b"[]", "must be a mapping, not list"),
        (b'{"devices": []}', "schema_version is missing"),
        (b"[" * 100_000, "nested too deeply|cut short"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_trouble_is_one_line_that_names_the_file(tmp_path, content, cause):
    path = tmp_path / "audit.json"
    if content:
        path.write_bytes(content)
    for arguments in (["show", path], ["diff", OLD[0], path]):
        result = cli(*arguments, status=2)
        assert re.fullmatch(f"torch-accel-ext: error: {path}: .*({cause}).*\n", result.stderr)
        assert result.stdout == ""


def test_the_report_of_another_rank_shows_but_cannot_be_compared(tmp_path):
    (path := tmp_path / "other").write_text(json.dumps({**json.loads(TEXT), "records": []}))
    assert "ranks 0-1: NVIDIA A100" in cli("show", path).stdout
    assert f"{path}: it has no records" in cli("diff", path, OLD[1], status=2).stderr


@pytest.mark.slow
def test_output_that_is_lost_is_trouble_and_no_difference():
    command = f"{sys.executable} -m torch_accel_ext diff {OLD[0]} {OLD[1]} >/dev/full"
    assert "No space left" in run("sh", "-c", command, status=2).stderr


def test_little_memory_is_enough_for_small_files_and_trouble_for_large_ones():
    code = """
        import resource, sys, torch_accel_ext._cli as cli
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, [used + 2**28] * 2)
        print(*(cli.main(["diff", {0!r}, later]) for later in ({0!r}, "/dev/zero")))
    """
    result = run_python(code.format(str(OLD[1])))
    assert (result.stdout, "does not fit into memory" in result.stderr) == ("0 2\n", True)


def test_names_from_a_file_stay_text(tmp_path):
    names = ["ALL", "a,b", "gpu[1-9]", "/etc/hosts", "-x", "$(id)", "a\x1b[2J\nb", "gpu01", "gpu02"]

    def change(host, record):
        if host > 1:
            record["node"] = names[host - 2]
            record.update(visible_error="A\x9b100", fault="error")

    (bad := tmp_path / "bad").write_text(cluster(10, change).to_json())
    result = cli("show", bad, "--suspect-nodes")
    assert (result.stdout, result.stderr.count("is suspect too")) == ("gpu01,gpu02\n", 7)
    listed = json.loads(cli("show", bad, "--suspect-nodes", "--json").stdout)
    assert listed == {"suspect_nodes": sorted(names)}
    text = result.stderr + cli("show", bad).stdout + cli("diff", OLD[0], bad, status=1).stdout
    assert text.replace("\n", "").isprintable()


def test_the_example_of_diff(tmp_path):
    def swap(number):
        def change(host, record):
            record["node"] = f"gpu0{host}"
            if host == 2:
                record["visible"][1].update(uuid=(id := EIGHT[number].uuid), vendor_id=f"GPU-{id}")

        return change

    (tmp_path / "yesterday.json").write_text(cluster([1, 2, 3], swap(1)).to_json())
    (tmp_path / "today.json").write_text(cluster([9, 1, 2], swap(7)).to_json())
    (example,) = code_blocks("operating.md", "console")
    command, output = re.fullmatch(r"\$ torch-accel-ext (diff.*?)\n(.*)", example, re.S).groups()
    assert cli(*command.split(), cwd=tmp_path, status=1).stdout == output
