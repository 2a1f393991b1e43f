"""`fit` leaves no checkpoint without values, and replaces no real one."""

import socket
import sqlite3
import threading

import pytest
from fitting import fit

pytestmark = [pytest.mark.cuda, pytest.mark.recent]

SAVING = """
    import ctypes, os, shutil, sqlite3, subprocess, torch
    import torch.distributed.checkpoint as dcp
    state = {"weight": torch.randn(1024, 1024, device="cuda")}
    for name in ("old.pt", "new.pt", "linked.pt"):
        torch.save(state, name)
        assert torch.load(name)["weight"].shape == (1024, 1024)
    torch.save(state, "draft")
    os.replace("draft", "replaced.pt")
    os.rename("rotated.pt", "rotated.pt.1")
    torch.save(state, "rotated.pt")
    for name in ("sharded", "deep/new"):
        dcp.save(state, checkpoint_id=name)
    shutil.rmtree("pruned")
    shutil.copy2("new.pt", "best.pt")
    subprocess.run("cp new.pt copied.pt && echo more >> log && rm gone.pt", shell=True, check=True)
    subprocess.run("rm -r other && env -i cp new.pt bare.pt", shell=True, check=True, env={})
    os.posix_spawn("/bin/sh", ["sh", "-c", "echo new > spawned"], {}), os.wait()
    os.remove("kept/1.pt")
    assert os.listdir("kept") == ["2.pt"]
    fopen = ctypes.CDLL(None).fopen
    assert not fopen(b"kept/2.pt", b"wx") and open("kept/2.pt").read() == "the real kept/2.pt"
    assert fopen(b"kept/1.pt", b"wx")
    with sqlite3.connect("runs.db") as runs:
        runs.execute("create table losses (loss)")
"""
SAFETENSORS = """
    import safetensors.torch, torch
    state = {"weight": torch.randn(1024, 1024, device="cuda")}
    for name in ("old.pt", "new.pt", "linked.pt"):
        safetensors.torch.save_file(state, name)
        assert safetensors.torch.load_file(name)["weight"].shape == (1024, 1024)
"""


@pytest.mark.parametrize(
    "code", [SAVING, pytest.param(SAFETENSORS, marks=pytest.mark.fit)], ids=["torch", "safetensors"]
)
def test_the_folder_is_left_as_it_was(tmp_path, code):
    def contents():
        files = (p for p in tmp_path.rglob("*") if p.name != "job.py")
        return {p: p.is_file() and (p.read_bytes(), p.stat().st_mtime_ns) for p in files}

    names = "old.pt replaced.pt rotated.pt best.pt copied.pt gone.pt log target pruned/a/b"
    names += " other/a bare.pt spawned kept/1.pt kept/2.pt"
    for name in (*names.split(), "sharded/__0_0.distcp", "sharded/.metadata"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"the real {name}")
    (tmp_path / "linked.pt").symlink_to("target")
    sqlite3.connect(tmp_path / "runs.db").execute("create table runs (name)").connection.close()
    before = contents()
    result = fit(tmp_path, "H100", code, env={"HF_HUB_CACHE": tmp_path, "HF_XET_CACHE": tmp_path})
    assert contents() == before
    assert f"Left as it was: {tmp_path / 'old.pt'}" in result.stdout


def test_no_checkpoint_is_uploaded(tmp_path):
    received = []

    def serve(server):
        with server.accept()[0] as link:
            received.append(link.makefile("rb").read())

    with socket.create_server(("127.0.0.1", 0)) as server:
        (reader := threading.Thread(target=serve, args=[server], daemon=True)).start()
        code = f"""
            import io, socket, torch
            link = socket.create_connection({server.getsockname()})
            weight = torch.randn(1024, device="cuda")
            print(weight.sum().item(), weight)
            link.sendall(b"a request for data")
            torch.save(weight, saved := io.BytesIO())
            for connect in (lambda: link, lambda: socket.create_connection({server.getsockname()})):
                try:
                    connect().sendall(saved.getvalue())
                except OSError:
                    print("refused")
        """
        result = fit(tmp_path, "H100", code)
        reader.join(60)
    assert received == [b"a request for data"]
    assert result.stdout.count("refused\n") == 2
    assert "A connection was refused" in result.stdout
