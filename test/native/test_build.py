"""Compiling after the installation, on machines that get in the way."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import torch_accel_ext as accel
from helpers import (
    ASK,
    IS_COMPILED,
    cli,
    environment,
    in_threads,
    is_running,
    run,
    run_python,
    wait_for,
)

pytestmark = pytest.mark.install
COMPILING = f"torch_accel_ext: compiling for torch {torch.__version__}\n"


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "home/.cache/torch_extensions/torch_accel_ext"


def compiler(folder, script):
    """A C++ compiler that runs some shell commands before each compilation."""
    path = folder / "wrapped-c++"
    path.write_text(f'#!/bin/sh\ncase "$*" in *" -c "*) {script};; esac\nexec c++ "$@"\n')
    path.chmod(0o755)
    return path


def test_eight_processes_on_a_cold_cache_compile_once(bare, cache):
    # simulate() asks for the extension, and so does the import under `require` or with fakes.
    fakes = "import torch_accel_ext; print(torch_accel_ext._C.__file__)"
    ways = [(ASK, {}), (ASK, {"TORCH_ACCEL_EXT_NATIVE": "require"})]
    ways += [(fakes, {"TORCH_ACCEL_EXT_FAKE_DEVICES": "T4"})] * 2
    results = in_threads(lambda i: run_python(ways[i % 4][0], env=bare | ways[i % 4][1]), 8, 400)
    (binary,) = cache.glob("*.so")
    assert {result.stdout for result in results} == {f"{binary}\n"}
    lines = (line for result in results for line in result.stderr.splitlines(keepends=True))
    assert [line for line in lines if "fake devices" not in line] == [COMPILING]


def test_ccache_a_colon_in_the_path_and_a_binary_that_was_cut_short(bare, tmp_path):
    binary = tmp_path / "a:b/torch_accel_ext" / Path(accel._C.__file__).name
    binary.parent.mkdir(parents=True)
    binary.write_bytes(Path(accel._C.__file__).read_bytes()[:20_000])
    env = {**bare, "TORCH_EXTENSIONS_DIR": tmp_path / "a:b", "CXX": "ccache g++"}
    assert run_python(IS_COMPILED, env=env).stdout == "False\n"
    assert cli("build", env={**env, "CCACHE_DIR": tmp_path / "ccache"}).stdout == f"{binary}\n"
    assert list((tmp_path / "ccache").iterdir())
    assert run_python(ASK, env=env).stdout == f"{binary}\n"

    shared = cli("build", "--in-package", env=env).stdout
    assert shared == f"{tmp_path}/package/torch_accel_ext/{binary.name}\n"
    assert run_python(ASK, env={**bare, "CXX": "none"}).stdout == shared


def test_a_killed_build_and_an_unwritable_home(bare, tmp_path):
    env = {**bare, "HOME": "/proc/none"}  # Not even root can write there.
    folder = tmp_path / f"torch_accel_ext-{os.getuid()}"
    process = subprocess.Popen([sys.executable, "-c", ASK], env=environment(env), cwd=tmp_path)
    wait_for(lambda: list(folder.glob("*/build.ninja")))
    process.kill()
    assert process.wait() == -signal.SIGKILL
    ignoring = f"import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN){ASK}"
    assert Path(run_python(ignoring, env=env).stdout.strip()).parent == folder
    # A folder that others can write to is not trusted with code.
    folder.chmod(0o777)
    assert run_python(IS_COMPILED, env=env).stdout == "False\n"
    assert "can be written by other users" in cli("build", env=env, status=1).stderr


def test_a_cache_that_has_become_read_only_is_passed_over(bare, cache, tmp_path):
    cache.mkdir(parents=True)
    cxx = compiler(tmp_path, 'echo "error: in $PWD"; exit 1')
    script = 'mount --bind -o ro "$HOME" "$HOME" && exec "$0" -m torch_accel_ext build'
    env = {**bare, "CXX": cxx}
    failed = run("unshare", "-rm", "sh", "-c", script, sys.executable, env=env, status=1).stderr
    assert f"error: in {tmp_path}/torch_accel_ext-0/" in failed


def test_without_a_compiler(bare, cache):
    env = {**bare, "PATH": "/nonexistent"}
    cause = "no C++ compiler 'c++'; install one"
    assert cause in cli("build", env=env, status=1).stderr
    assert cause in run_python(ASK, env=env, status=1).stderr
    result = run_python(IS_COMPILED, env={**env, "TORCH_ACCEL_EXT_NATIVE": "require"}, status=1)
    assert "ImportError: torch_accel_ext has no compiled extension" in result.stderr
    assert cause in result.stderr
    assert not cache.exists()


def test_a_failing_compilers_output_is_shown(bare, tmp_path):
    cxx = compiler(tmp_path, "echo 'x.h:1: error: oh no'; exit 1")
    failed = cli("build", env={**bare, "CXX": cxx}, status=1).stderr
    assert "\nx.h:1: error: oh no\n" in failed
    assert failed.endswith("the build failed: x.h:1: error: oh no\n")


def test_msvc_gets_its_own_flags(bare, tmp_path):
    cl = compiler(tmp_path, 'echo "error: got $*"; exit 1').rename(tmp_path / "cl")
    message = cli("build", env={**bare, "CXX": cl}, status=1).stderr
    assert "/O2 /DNDEBUG" in message
    assert "-fvisibility" not in message


def test_a_compiler_that_hangs_is_ended(bare, tmp_path):
    cxx = compiler(tmp_path, f"echo $$ >> {tmp_path}/pids; exec sleep 600")
    began = time.monotonic()
    failed = cli("build", env={**bare, "CXX": cxx, "TORCH_ACCEL_EXT_BUILD_TIMEOUT": 20}, status=1)
    assert "no answer within 20 s" in failed.stderr
    assert time.monotonic() - began < 30
    wait_for(lambda: not any(map(is_running, (tmp_path / "pids").read_text().split())), 5)
    wrong = cli("build", env={**bare, "TORCH_ACCEL_EXT_BUILD_TIMEOUT": "soon"}, status=1)
    assert "TORCH_ACCEL_EXT_BUILD_TIMEOUT is wrong" in wrong.stderr


@pytest.mark.parametrize(
    ("option", "cause"), [("size=64k", "No space left on device"), ("noexec", "Permission denied")]
)
def test_a_cache_that_is_full_or_noexec(bare, tmp_path, option, cause):
    (mount := tmp_path / "mount").mkdir()
    script = f'mount -t tmpfs -o {option} none "$TMPDIR" && exec "$0" -m torch_accel_ext build'
    env = {**bare, "TORCH_EXTENSIONS_DIR": mount, "TMPDIR": mount}
    failed = run("unshare", "-rm", "sh", "-c", script, sys.executable, env=env, status=1).stderr
    assert cause in failed
    assert "set TORCH_EXTENSIONS_DIR" in failed
