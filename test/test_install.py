"""Real installations into new virtual environments, outside the checkout.

An environment borrows torch and its dependencies from an existing one, through links. pip sees
only WHEELHOUSE, which has no torch, so a build that wanted a torch of its own would fail.
"""

import os
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import torch_accel_ext as accel
from helpers import ROOT, environment, in_threads, run, wait_for

pytestmark = pytest.mark.install

ASK = """
import torch, torch_accel_ext as accel
accel.testing.simulate(["A", "B"])
torch.accelerator.set_device_index(1)
assert accel.current_device_name() == "B" and torch.accelerator.device_count() == 2
print(accel._C.__file__)
"""
ASK_CPU = "import torch_accel_ext as accel; print(accel.get_device_name('cpu'))"
COMPILING = "torch_accel_ext: compiling once"


class Venv:
    """A virtual environment that is never activated, on a machine with no ninja of its own."""

    def __init__(self, root):
        self.root = root / "with space"
        self.cache = root / "home/.cache/torch_extensions/torch_accel_ext"
        self.python = self.root / "bin/python"
        run(sys.executable, "-m", "venv", self.root)
        (self.site,) = self.root.glob("lib/*/site-packages")
        tools = root / "tools"
        tools.mkdir()
        for tool in Path("/usr/bin").iterdir():
            if not tool.name.startswith("ninja"):
                (tools / tool.name).symlink_to(tool)
        unset = "PYTHONPATH XDG_CACHE_HOME TORCH_EXTENSIONS_DIR TORCH_ACCEL_EXT_NATIVE CXXFLAGS"
        self.env = {
            **dict.fromkeys(unset.split()),
            "HOME": root / "home",
            "TMPDIR": root,
            "PATH": tools,
            "PIP_NO_INDEX": 1,
            "PIP_FIND_LINKS": os.environ["WHEELHOUSE"],
            "PIP_CONFIG_FILE": os.devnull,
        }
        self.pip("install", "--upgrade", "setuptools")
        self.borrow_torch(sys.executable)

    def borrow_torch(self, python):
        where = run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))")
        for path in self.site.iterdir():
            if path.is_symlink():
                path.unlink()
        own = ("torch_accel_ext", "ninja", "pip", "setuptools", "pkg_resources", "_distutils")
        for path in Path(where.stdout.strip()).iterdir():
            if not (path.name.startswith((*own, "__")) or path.suffix == ".pth"):
                (self.site / path.name).symlink_to(path)

    def run(self, *command, status=0, **env):
        return run(*command, env={**self.env, **env}, status=status)

    def pip(self, *arguments, **options):
        return self.run(self.python, "-m", "pip", *arguments, **options)

    def ask(self, code=ASK, **options):
        return self.run(self.python, "-c", code, **options)

    def command(self, *arguments, **options):
        return self.run(self.root / "bin/torch-accel-ext", *arguments, **options)


def copy_of_the_project(folder):
    junk = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__", "*.so")
    return shutil.copytree(ROOT, folder / "source", ignore=junk)


@pytest.fixture
def venv(tmp_path):
    return Venv(tmp_path)


@pytest.fixture
def installed(venv, tmp_path):
    """After a plain `pip install .`, with the source gone."""
    source = copy_of_the_project(tmp_path)
    venv.pip("install", source)
    shutil.rmtree(source)
    assert not list(venv.site.glob("torch_accel_ext/*.so"))
    return venv


def compiler(folder, script):
    """A C++ compiler that runs some shell commands before each compilation."""
    path = folder / "wrapped-c++"
    path.write_text(f'#!/bin/sh\ncase "$*" in *" -c "*) {script};; esac\nexec c++ "$@"\n')
    path.chmod(0o755)
    return path


def test_eight_processes_on_a_cold_cache_compile_once(installed):
    results = in_threads(lambda _: installed.ask(), 8, timeout=400)
    (binary,) = installed.cache.glob("*.so")
    assert {result.stdout for result in results} == {f"{binary}\n"}
    notices = "".join(result.stderr for result in results)
    assert notices == f"{COMPILING} for torch {torch.__version__}\n"
    assert (installed.site / "torch_accel_ext/py.typed").exists()
    assert (installed.site / "torch_accel_ext/_C.pyi").exists()


def test_without_isolation_the_binary_is_installed_and_another_torch_never_loads_it(venv, tmp_path):
    venv.pip("install", "ninja")
    venv.pip("install", "--no-build-isolation", copy_of_the_project(tmp_path))
    (shipped,) = venv.site.glob("torch_accel_ext/*.so")
    result = venv.ask(CXX="/nonexistent")
    assert (result.stdout, result.stderr) == (f"{shipped}\n", "")

    venv.borrow_torch(os.environ["OTHER_TORCH_PYTHON"])
    result = venv.ask(f"{ASK}assert {shipped.name!r} not in open('/proc/self/maps').read()")
    assert COMPILING in result.stderr
    assert Path(result.stdout.strip()).parent == venv.cache

    venv.borrow_torch(sys.executable)
    assert venv.ask().stdout == f"{shipped}\n"


@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_each_form_of_distribution(venv, tmp_path, form):
    source = copy_of_the_project(tmp_path)
    if form == "git":
        identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            run("git", *identity, *command, cwd=source)
        target = f"git+file://{source}"
    else:
        # Without a flag, the wheel is built from the sdist.
        venv.run(venv.python, "-m", "build", source, *["--sdist"] * (form == "sdist"))
        (target,) = source.glob("dist/*.whl" if form == "wheel" else "dist/*.tar.gz")
    if form == "wheel":
        assert "torch_accel_ext/csrc/core.h" in zipfile.ZipFile(target).namelist()
    venv.pip("install", target)
    # The name is a hash of the sources, so this binary is found only if they all arrived.
    venv.cache.mkdir(parents=True)
    binary = shutil.copy(accel._C.__file__, venv.cache)
    assert venv.ask().stdout == f"{binary}\n"
    assert "Simulant" in venv.command("--simulate", "Simulant").stdout


def test_the_next_start_works_after_a_killed_build(installed, tmp_path):
    env = {**installed.env, "CXX": compiler(tmp_path, '[ -z "$DIE" ] || kill -9 $$')}
    process = subprocess.Popen(
        [installed.python, "-c", ASK], env=environment(env), cwd=tmp_path, start_new_session=True
    )
    wait_for(lambda: list(installed.cache.glob("build-*/build.ninja")))
    os.killpg(process.pid, signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL
    # Nor is it held against a compiler that it alone was killed, as for want of memory.
    assert "the build failed" in installed.ask(ASK_CPU, CXX=env["CXX"], DIE=1).stderr
    assert COMPILING in installed.ask(CXX=env["CXX"]).stderr


def test_without_a_compiler_python_answers(installed):
    result = installed.ask(ASK_CPU, PATH="/nonexistent")
    assert result.stdout == f"{accel.get_device_name('cpu')}\n"
    assert result.stderr.count("Warning") == 1
    assert "no C++ compiler 'c++'; install one" in result.stderr
    assert COMPILING not in result.stderr
    result = installed.ask(PATH="/nonexistent", TORCH_ACCEL_EXT_NATIVE="require", status=1)
    assert "ImportError: torch_accel_ext has no compiled extension" in result.stderr


def test_a_failure_is_remembered_for_that_compiler_until_build_tries_again(installed, tmp_path):
    marker = tmp_path / "broken"
    marker.touch()
    cxx = compiler(tmp_path, f"if [ -e {marker} ]; then echo 'x.h:1: error: oh no'; exit 1; fi")
    first, second = (installed.ask(ASK_CPU, CXX=cxx).stderr for _ in range(2))
    assert (COMPILING in first, COMPILING in second) == (True, False)
    assert "an earlier build failed: x.h:1: error: oh no" in second
    assert COMPILING in installed.ask(ASK_CPU, CXX=f"{cxx} -DOTHER").stderr

    failed = installed.run(installed.python, "-m", "torch_accel_ext", "build", CXX=cxx, status=1)
    assert failed.stderr.count(COMPILING) == 1
    assert "Warning" not in failed.stderr
    assert "\nx.h:1: error: oh no\n" in failed.stderr

    marker.unlink()
    built = installed.command("build", "--in-package", CXX=cxx, TORCH_ACCEL_EXT_NATIVE="require")
    assert Path(built.stdout.strip()).parent == installed.site / "torch_accel_ext"
    assert installed.ask(HOME=tmp_path / "another", PATH="/nonexistent").stdout == built.stdout


def test_an_unwritable_home_and_a_damaged_binary(installed, tmp_path):
    home = "/proc/none"  # Not even root can write there.
    folder = tmp_path / f"torch_accel_ext-{os.getuid()}"
    folder.mkdir(0o700)
    binary = folder / Path(accel._C.__file__).name
    binary.write_text("damaged")
    assert installed.ask(HOME=home).stdout == f"{binary}\n"
    assert installed.ask(HOME=home).stderr == ""
    # A folder that others can write to is not trusted with code.
    folder.chmod(0o777)
    assert "set TORCH_EXTENSIONS_DIR" in installed.ask(ASK_CPU, HOME=home).stderr
