"""Real installations into new virtual environments, outside the checkout.

An environment borrows torch and its dependencies from an existing one, through links. pip sees
only WHEELHOUSE, which has no torch, so a build that wanted a torch of its own would fail.
"""

import os
import shutil
import sys
from pathlib import Path

import pytest

import torch_accel_ext as accel
from helpers import ASK, IS_COMPILED, ROOT, run

pytestmark = pytest.mark.install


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
        unset = "PYTHONPATH XDG_CACHE_HOME TORCH_EXTENSIONS_DIR TORCH_ACCEL_EXT_NATIVE"
        self.env = {
            **dict.fromkeys(unset.split()),
            "HOME": root / "home",
            "TMPDIR": root,
            "CXXFLAGS": "-O0",  # For a quicker build.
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
        own = (
            "torch_accel_ext",
            "_torch_accel_plugins",
            "ninja",
            "tabulate",
            "pip",
            "setuptools",
            "pkg_resources",
            "_distutils",
        )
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


def test_a_plain_install_compiles_and_another_torch_never_loads_that_binary(venv, tmp_path):
    source = copy_of_the_project(tmp_path)
    venv.pip("install", source)
    shutil.rmtree(source)
    (shipped,) = venv.site.glob("torch_accel_ext/*.so")
    result = venv.ask(CXX="/nonexistent")
    assert (result.stdout, result.stderr) == (f"{shipped}\n", "")
    assert (venv.site / "torch_accel_ext/py.typed").exists()
    assert (venv.site / "torch_accel_ext/_C.pyi").exists()

    venv.borrow_torch(os.environ["OTHER_TORCH_PYTHON"])
    result = venv.ask(
        f"{IS_COMPILED}; assert {shipped.name!r} not in open('/proc/self/maps').read()"
    )
    assert (result.stdout, result.stderr, venv.cache.exists()) == ("False\n", "", False)
    built = venv.command("build").stdout
    assert Path(built.strip()).parent == venv.cache
    assert venv.ask().stdout == built

    venv.borrow_torch(sys.executable)
    assert venv.ask().stdout == f"{shipped}\n"
    venv.pip("uninstall", "--yes", "torch_accel_ext")
    assert not shipped.exists()


def check_fakes(venv, tmp_path):
    """Both entry points are installed, and a program needs no import of ours."""
    code = "import torch; assert torch.ones(2, device='cuda:1').sum() == 2"
    assert "fake devices" in venv.ask(code, TORCH_ACCEL_EXT_FAKE_DEVICES="2xH100").stderr
    (tmp_path / "test_it.py").write_text(f"def test_it(): {code}")
    venv.run(venv.python, "-m", "pytest", "--fake-devices", "2xT4", tmp_path / "test_it.py")


def test_a_git_url_compiles_too_also_where_fakes_are_asked_for(venv, tmp_path):
    source = copy_of_the_project(tmp_path)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run("git", *identity, *command, cwd=source)
    venv.pip("install", f"git+file://{source}", TORCH_ACCEL_EXT_FAKE_DEVICES="2xH100")
    (shipped,) = venv.site.glob("torch_accel_ext/*.so")
    assert venv.ask(CXX="/nonexistent").stdout == f"{shipped}\n"
    check_fakes(venv, tmp_path)


def test_a_wheel_from_elsewhere_has_no_binary_but_all_that_makes_one(venv, tmp_path):
    source = copy_of_the_project(tmp_path)
    venv.run(venv.python, "-m", "build", source)  # It makes the wheel from an sdist.
    (wheel,) = source.glob("dist/*-py3-none-any.whl")
    venv.pip("install", wheel)
    assert venv.ask(IS_COMPILED).stdout == "False\n"
    # The name is a hash of the sources, so this binary is found only if they all arrived.
    venv.cache.mkdir(parents=True)
    binary = shutil.copy(accel._C.__file__, venv.cache)
    assert venv.ask().stdout == f"{binary}\n"
    assert "Simulant" in venv.command("--simulate", "Simulant").stdout
    check_fakes(venv, tmp_path)


def test_without_a_compiler_the_install_succeeds_unless_the_extension_is_required(venv, tmp_path):
    source = copy_of_the_project(tmp_path)
    failed = venv.pip("install", source, CXX="none", TORCH_ACCEL_EXT_NATIVE="require", status=1)
    assert "no C++ compiler 'none'" in failed.stderr
    venv.pip("install", source, CXX="none")
    result = venv.ask(IS_COMPILED)
    assert (result.stdout, result.stderr) == ("False\n", "")


def test_a_build_that_cannot_see_torch_fails_if_the_extension_is_required(venv, tmp_path):
    source = copy_of_the_project(tmp_path)
    uv = Path(sys.executable).with_name("uv"), "pip", "install", f"--python={venv.python}"
    uv += "--no-deps", "--no-index", f"--find-links={os.environ['WHEELHOUSE']}"
    venv.run(*uv, source)  # Its cache now has a wheel without a binary.
    for command in ((*uv, "--reinstall"), (venv.python, "-m", "build")):
        failed = venv.run(*command, source, TORCH_ACCEL_EXT_NATIVE="require", status=1)
        assert "--no-build-isolation" in failed.stdout + failed.stderr

    # The way that docs/install.md gives.
    venv.run(*uv, "setuptools", "ninja", "tabulate")
    venv.run(*uv, "--no-cache", "--no-build-isolation", "--reinstall", source)
    (shipped,) = venv.site.glob("torch_accel_ext/*.so")
    assert venv.ask(CXX="/nonexistent").stdout == f"{shipped}\n"
