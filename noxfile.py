"""`nox` runs every check. docs/development.md describes the sessions."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nox

# The environments take about 14 GB, so they live outside the checkout and are reused.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torch_accel_ext"
ENVS = CACHE / "envs"
nox.options.envdir = str(ENVS)
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "xla", "cpu", "cuda"]

# The suites, as pytest markers, that each environment leaves to another.
ELSEWHERE = {
    "cpu": ["cuda", "xla", "patches"],
    "cuda": ["xla", "install"],
    "xla": ["patches", "install"],
}
CORE_TESTS = [
    f"test/test_{name}.py" for name in ("queries", "cuda", "register_backend", "stress", "simulate")
]


def python_of(session: nox.Session, name: str) -> str:
    """The interpreter of another session's environment, which is set up if need be."""
    python = ENVS / name / "bin" / "python"
    if not python.exists():
        session.run(sys.executable, "-m", "venv", ENVS / name, external=True)
    session.run(
        python, "-m", "pip", "install", "-q", "-r", f"requirements/{name}.txt", external=True
    )
    return str(python)


def install(session: nox.Session, name: str) -> None:
    """Install a fresh copy of the project, and compile it with warnings as errors."""
    python = python_of(session, name)
    session.env["PATH"] = f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as scratch:
        junk = shutil.ignore_patterns(".*", "build", "*.egg-info", "*.so")
        source = shutil.copytree(".", Path(scratch, "source"), ignore=junk)
        session.run(python, "-m", "pip", "install", "-q", f"{source}[test]", external=True)
    shutil.rmtree(ENVS / name / "extensions", ignore_errors=True)
    session.env["TORCH_EXTENSIONS_DIR"] = str(ENVS / name / "extensions")
    session.env["TORCH_ACCEL_EXT_NATIVE"] = "require"
    strict = {"CXXFLAGS": "-Wall -Wextra -Wpedantic -Werror"}
    session.run(ENVS / name / "bin" / "torch-accel-ext", "build", env=strict, external=True)


def pytest(session: nox.Session, *arguments: str, without: str = "", **env: str) -> None:
    markers = dict.fromkeys(["hardware", *ELSEWHERE[session.name], *without.split()])
    selection = " and ".join(f"not {marker}" for marker in markers)
    session.run("pytest", "-q", "--no-skips", "-m", selection, *arguments, env=env)


def run_tests(session: nox.Session) -> None:
    """The tests over the compiled extension, and then over the Python that stands in for it."""
    pytest(session, *session.posargs)
    if not session.posargs:
        # The slow suites reach the core through the same few calls, so one session repeats them.
        slow = [] if session.name == "cuda" else ["test_audit.py", "test_torchrun.py"]
        ignored = [f"--ignore=test/{name}" for name in ("patches", *slow)]
        pytest(session, *ignored, without="native install", TORCH_ACCEL_EXT_NATIVE="off")


@nox.session
def cpu(session: nox.Session) -> None:
    """torch 2.13.0, the types, and the ways to install."""
    install(session, "cpu")
    session.install("mypy==2.5.0", "nox", "types-setuptools", "types-tabulate")
    session.run("mypy")
    wheelhouse = str(ENVS / "cpu" / "wheelhouse")
    session.run("pip", "download", "-q", "-d", wheelhouse, "setuptools", "ninja")
    session.env.update(WHEELHOUSE=wheelhouse, OTHER_TORCH_PYTHON=python_of(session, "xla"))
    run_tests(session)


@nox.session
def cuda(session: nox.Session) -> None:
    """torch 2.16.0 over the simulated driver, the patch series, and the sanitizers."""
    install(session, "cuda")
    session.install("--no-deps", "-r", "requirements/patches.txt")
    run_tests(session)
    if not session.posargs:
        run_sanitized(session)


@nox.session
def xla(session: nox.Session) -> None:
    """torch 2.9.0 over the simulated driver, and torch_xla on its CPU plugin."""
    session.env.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")
    install(session, "xla")
    run_tests(session)


def run_sanitized(session: nox.Session) -> None:
    # Python is not linked with libstdc++, and ASan must find it at the start to see exceptions.
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    flags = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    with tempfile.TemporaryDirectory() as extensions:
        env = {
            "TORCH_EXTENSIONS_DIR": extensions,
            "CXXFLAGS": f"{flags} -O1 -g1",
            "LDFLAGS": flags,
            "LD_PRELOAD": " ".join(runtimes),
            "ASAN_OPTIONS": "detect_leaks=0",  # Python and torch leak by design.
        }
        session.run("torch-accel-ext", "build", env=env)
        (binary,) = Path(extensions).rglob("*.so")
        if not all(name in binary.read_bytes() for name in (b"__asan_report", b"__ubsan_handle")):
            session.error("the binary is not instrumented")
        # ASan holds freed memory back, which the million calls would take for a leak.
        pytest(session, *CORE_TESTS, "-k", "not million and not cpu_training", **env)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff and clang-format. mypy needs torch, so the cpu session runs it."""
    session.install("-r", "requirements/lint.txt")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    folders = map(Path, ("csrc", "test", "tools"))
    sources = [
        path for folder in folders for path in folder.rglob("*") if path.suffix in (".cpp", ".h")
    ]
    session.run("clang-format", "--dry-run", "--Werror", *sources)


@nox.session(venv_backend="none")
def benchmark(session: nox.Session) -> None:
    """The figures in docs/performance.md."""
    install(session, "cuda")
    for script in ("audit_scale", "queries"):
        session.run(ENVS / "cuda" / "bin" / "python", f"benchmarks/{script}.py")


@nox.session(name="xla-evaluation", venv_backend="none")
def xla_evaluation(session: nox.Session) -> None:
    """The tables in docs/xla.md."""
    install(session, "xla")
    install(session, "cuda")
    pythons = [ENVS / name / "bin" / "python" for name in ("cuda", "xla")]
    session.run(pythons[0], "-m", "tools.xla_evaluation", pythons[1], *session.posargs)
