"""`nox` runs every check. docs/development.md describes the sessions."""

import os
import runpy
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nox
import nox.command

sys.path.insert(0, str(Path(__file__).parent))
from tools import environments as envs

nox.options.default_venv_backend = "none"
nox.options.sessions = [
    *("lint", "ahead", "readme", "cpu", "suites", "xla", "cuda", "oldest"),
    *("newest-python", "free-threaded", "windows", "macos"),
]
# uv compiles no bytecode, and importing torch without any is slow.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

TEST_COMMAND = "pip install '.[test]' && pytest -n 2"
DURATIONS = "--durations=10"
ON_TWO_CORES = "-n2", "--dist=loadgroup"
# The suites, as pytest markers, that only some sessions run.
OPTIONAL_SUITES = (
    "hardware cuda libcuda libraries xla patches install native slow recent saving windows "
    "launchers backport free_threaded suites fit fit_all whole"
)


def files(names: str) -> list[str]:
    folder = Path(__file__).parent
    found = (next(folder.glob(f"test/*/test_{name}.py")) for name in names.split())
    return [str(path.relative_to(folder)) for path in found]


# The tests that spend their time in the C++.
NATIVE_TESTS = files("queries cuda register_backend stress simulate")
# The tests whose code takes another way without the extension.
QUERY_TESTS = NATIVE_TESTS + files("backends properties list_devices fake_devices compile import")
QUERY_TESTS += files("patch_torch")
# The tests whose code is the same on each release of torch. `oldest` leaves them out, and `cuda`
# runs only those that `readme` cannot.
ANY_TORCH = files("audit cli fake_process judging launchers operating show_and_diff vendor_tools")
ANY_TORCH += files("audit_faults audit_of_fakes torchrun docs layout verdicts")
# Those of them that `oldest` runs all the same.
QUICK_AUDIT = files("audit judging audit_of_fakes")
WITHOUT_OPINFO = "--deselect=test/fakes/test_fake_tensors.py::test_the_operators_give"


def activate(session: nox.Session, name: str) -> None:
    envs.after(envs.set_up, name)
    session.env.update(envs.variables(name))


def run(session: nox.Session, *command: str | Path, **env: str) -> None:
    """Run a program of the active environment."""
    session.run("env", *command, env=env)


installed: set[str] = set()  # The environments that have got the project from a session itself.


def install(session: nox.Session, name: str) -> None:
    if name not in installed:
        envs.after(envs.add_project, name)
    session.env.update(envs.variables(name), TORCH_ACCEL_EXT_NATIVE="require")


def pytest(session: nox.Session, suites: str, *arguments: str, only: str = "", **env: str) -> None:
    """Run the common tests and the named suites, and fail any that would skip.

    `only` narrows that by markers. Arguments that were given to nox replace `arguments`.
    """
    left_out = [f"not {s}" for s in OPTIONAL_SUITES.split() if s not in suites.split()]
    selection = " and ".join([*left_out, f"({only})"] if only else left_out)
    options = "-q", DURATIONS, "--no-skips", *ON_TWO_CORES, "-m", selection
    env.update(TEST_SLOW="1", TEST_PATCHES="1", TEST_LAUNCHERS="1", TEST_SUITES="1")
    env.update(TEST_FIT="1", TEST_FIT_ALL="1")
    run(session, "pytest", *options, *(session.posargs or arguments), **env)


FOR_CUDA = envs.add_project, envs.add_patch_tools, envs.add_libraries, envs.add_programs


@nox.session
def ahead(session: nox.Session) -> None:
    """Queues what the later sessions need, in their order. They wait for it, and fail with it."""
    for step, name in (
        (envs.set_up, "cpu"),
        *((envs.add_project, name) for name in ("xla", "suites")),
        *((step, "cuda") for step in FOR_CUDA),
        (envs.set_up, "libcuda"),
        (envs.add_sanitized, "cuda"),
        (envs.add_patch_tools, "torch2.6"),
        *((envs.add_project, name) for name in ("torch2.6", "python3.14", "free-threaded")),
        (envs.add_windows_packages, "windows"),
        (envs.set_up, "zig"),
    ):
        envs.begin(step, name)


@nox.session
def readme(session: nox.Session) -> None:
    """The README's test command, beside torch 2.13.0."""
    if TEST_COMMAND not in Path("README.md").read_text():
        session.error("the README has another test command")
    activate(session, "cpu")
    run(session, "sh", "-c", TEST_COMMAND, PYTEST_ADDOPTS=DURATIONS, CXXFLAGS=envs.STRICT)
    installed.add("cpu")


@nox.session
def cpu(session: nox.Session) -> None:
    """What `readme` leaves out on torch 2.13.0: types, installing and building."""
    install(session, "cpu")
    tools = "mypy==2.5.0", "nox", "types-setuptools", "types-tabulate", "uv"
    run(session, "pip", "install", "-q", *tools)
    run(session, "mypy")
    with ThreadPoolExecutor() as pool:
        mypy = "mypy", "--cache-dir=/dev/null", "torch_accel_ext", "setup.py", "--platform"
        list(pool.map(lambda system: run(session, *mypy, system), ("darwin", "win32")))
    wheelhouse = str(envs.ENVS / "cpu" / "wheelhouse")
    run(session, "pip", "download", "-q", "-d", wheelhouse, "setuptools", "ninja", "tabulate")
    envs.after(envs.add_project, "xla")  # It must not change while a test borrows its torch.
    session.env.update(WHEELHOUSE=wheelhouse, OTHER_TORCH_PYTHON=str(envs.python("xla")))
    pytest(session, "native recent saving install slow", only="install")


@nox.session
def suites(session: nox.Session) -> None:
    """Other projects' GPU tests and trainers, on fakes. `-- all` adds three large suites."""
    if wants_all := "all" in session.posargs:
        session.posargs.remove("all")
    install(session, "suites")
    wanted = "not torchvision and not torchao" + " and not ignite" * (not wants_all)
    pytest(session, "suites", *files("suites"), "-k", wanted)
    for name in ("torchvision", "torchao") if wants_all else ():
        install(session, name)
        if name == "torchao":  # Its training modules fail to import under torch's own Triton, 3.9.
            run(session, "pip", "install", "-q", "--no-deps", "triton==3.8.0")
        pytest(session, "suites", *files("suites"), "-k", name, "-rP")


@nox.session
def cuda(session: nox.Session) -> None:
    """torch 2.16.0 over the simulated and the real driver, `fit`, the patches and sanitizers."""
    for step in FOR_CUDA:
        envs.after(step, "cuda")
    install(session, "cuda")
    envs.add_libraries("cpu")  # Not ahead: earlier sessions use that environment.
    session.env["CPU_TORCH_PYTHON"] = str(envs.python("cpu"))
    session.env["REAL_LIBCUDA"] = str(envs.after(envs.set_up, "libcuda") / "cuda-compat")
    chosen = "native recent cuda libcuda slow saving patches libraries launchers fit"
    pytest(session, chosen, *(f"--ignore={name}" for name in ANY_TORCH))
    if not session.posargs:
        pytest(session, chosen, *ANY_TORCH, only="cuda or slow or libraries or launchers")
        queries = *QUERY_TESTS, *files("libcuda")
        pytest(session, "recent cuda libcuda", *queries, TORCH_ACCEL_EXT_NATIVE="off")
        run_sanitized(session)


@nox.session
def xla(session: nox.Session) -> None:
    """torch 2.9.0 over the simulated driver, and torch_xla on its CPU plugin."""
    session.env.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")
    install(session, "xla")
    wanted = "xla or test_compile.py or test_cuda.py or triton or contract or named or offloading"
    pytest(session, "native recent cuda xla", "-k", wanted)


@nox.session
def oldest(session: nox.Session) -> None:
    """torch 2.6.0 over the simulated driver, on Python 3.10, and the patches for it."""
    envs.after(envs.add_patch_tools, "torch2.6")
    install(session, "torch2.6")
    wanted = "not patches or backport or either_series"
    ignored = (f"--ignore={name}" for name in ANY_TORCH if name not in QUICK_AUDIT)
    pytest(session, "native cuda patches backport", *ignored, WITHOUT_OPINFO, only=wanted)


@nox.session(name="newest-python")
def newest_python(session: nox.Session) -> None:
    """Python 3.14, with conda-forge's torch 2.10.0."""
    install(session, "python3.14")
    others = files("fake_tensors fake_jobs races contract cards storing docs layout")
    pytest(session, "native recent", *QUERY_TESTS, *others, WITHOUT_OPINFO)


@nox.session(name="free-threaded")
def free_threaded(session: nox.Session) -> None:
    """Python 3.14 without the GIL, with torch 2.16.0 over the simulated driver."""
    install(session, "free-threaded")
    tests = *NATIVE_TESTS, *files("import fake_tensors races"), "-k", "not (operators or triton)"
    pytest(session, "native recent saving cuda free_threaded", *tests)


@nox.session
def windows(session: nox.Session) -> None:
    """The Windows wheel of torch 2.16.0 under Wine."""
    folder = envs.after(envs.add_windows_packages, "windows")
    activate(session, "cuda")  # For the simulated driver's headers.
    session.env["TORCH_ACCEL_EXT_NATIVE"] = "off"
    run(session, "pip", "install", "-q", ".[test]")
    own_runtime = "ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b"
    session.env.update(
        WINDOWS_PYTHON=str(folder / "python.exe"),
        WINEPREFIX=str(folder / "wine"),
        WINEPATH=str(folder / "Library" / "bin"),
        WINEDEBUG="-all",
        WINEDLLOVERRIDES=f"mscoree,mshtml,winedbg.exe=;{own_runtime}",
        KMP_AFFINITY="disabled",
    )
    run(session, "winecfg", "-v", "win10")
    pytest(session, "windows", *files("windows"))


@nox.session
def macos(session: nox.Session) -> None:
    """Compiles the C++ for arm64 macOS, against the Linux wheel's headers. Nothing is run."""
    python, zig = (envs.after(envs.set_up, name) / "bin/python" for name in ("cpu", "zig"))
    code = "import sysconfig as s; print(s.get_path('include'), s.get_path('purelib'), sep='\\n')"
    headers, packages = subprocess.check_output([python, "-c", code], text=True).splitlines()
    folders = (
        headers,
        f"{packages}/torch/include",
        f"{packages}/torch/include/torch/csrc/api/include",
    )
    flags = "-target", "aarch64-macos", "-std=c++20", "-Wall", "-Wextra", "-Werror", "-O0", "-c"
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:

        def compile_one(unit: str) -> None:
            source = Path(scratch, f"{unit}.cpp")
            source.write_text("".join(f'#include "{name}.cpp"\n' for name in units[unit]))
            paths = ["-Icsrc", *(f"-isystem{f}" for f in folders), "-o", f"{source}.o"]
            session.run(zig, "-m", "ziglang", "c++", *flags, *paths, source)

        units = runpy.run_path("torch_accel_ext/_native/compiler.py")["_UNITS"]
        list(pool.map(compile_one, units))


def run_sanitized(session: nox.Session) -> None:
    (binary,) = (envs.after(envs.add_sanitized, "cuda") / "sanitized").rglob("*.so")
    if not all(name in binary.read_bytes() for name in (b"__asan_report", b"__ubsan_handle")):
        session.error("the binary is not instrumented")
    # ASan holds freed memory back, which the million calls would take for a leak.
    # Under ASan, cuDNN does not find its own parts, and a fork may find ASan's allocator
    # locked by another thread. The rest would only take time.
    wanted = "not (million or cudnn or forks_while or training or other_types or compil"
    wanted += " or mesh or fsdp or each_backend or in_place or overhead or loader or triton)"
    tests = *NATIVE_TESTS, *files("fake_tensors fake_jobs races graphs"), "-k", wanted
    pytest(session, "recent saving native cuda", *tests, **envs.sanitized("cuda"))


@nox.session
def lint(session: nox.Session) -> None:
    """ruff and clang-format. mypy needs torch, so the cpu session runs it."""
    activate(session, "lint")
    run(session, "ruff", "check", ".")
    run(session, "ruff", "format", "--check", ".")
    folders = map(Path, ("csrc", "test", "tools", "torch_accel_ext"))
    sources = [
        path for folder in folders for path in folder.rglob("*") if path.suffix in (".cpp", ".h")
    ]
    run(session, "clang-format", "--dry-run", "--Werror", *sources)


@nox.session
def benchmark(session: nox.Session) -> None:
    """The figures in docs/performance.md."""
    install(session, "cuda")
    failed = []
    for name in session.posargs or ("queries", "fakes", "audit_scale", "fit"):
        if name == "fit":
            install(session, "fit_all")
        try:
            run(session, "python", script := f"benchmarks/{name}.py")
        except nox.command.CommandFailed:
            failed.append(script)
    if failed:
        session.error(f"{' and '.join(failed)} missed a target or failed")


@nox.session
def fit(session: nox.Session) -> None:
    """All real programs under `fit`. `-- published` prints the table of docs/fit.md instead."""
    install(session, "fit_all")
    if session.posargs == ["published"]:
        run(session, "pip", "install", "-q", "--no-deps", "-rrequirements/fit_published.txt")
        run(session, "python", "benchmarks/fit_published.py")
    else:
        pytest(session, "native recent saving cuda fit fit_all", "test/fit")


@nox.session
def sweep(session: nox.Session) -> None:
    """All of OpInfo on four fake cards against the judge, and upstream's tests of graphs."""
    install(session, "cuda")
    tests = *files("judge fake_tensors attention products"), "-k", "judge or in_place or torchs_own"
    pytest(session, "native cuda saving slow whole", *tests, "-rP", WHOLE_SWEEP="1")
    install(session, "torch2.6")
    pytest(session, "backport suites", *files("upstream_graphs"), "-rP")


@nox.session(name="xla-evaluation")
def xla_evaluation(session: nox.Session) -> None:
    """The tables in docs/xla.md."""
    install(session, "xla")
    install(session, "cuda")
    run(session, "python", "-m", "tools.xla_evaluation", envs.python("xla"), *session.posargs)
