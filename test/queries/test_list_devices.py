"""list_devices and find_device, which must leave the calling process as they found it."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import textwrap
import time
import uuid

import pytest
import torch

import torch_accel_ext as accel
from helpers import add_plugin, in_fork, in_threads, is_running, python, run, run_python, wait_for
from simulated_cuda import A100, H100, MACHINE, MIG_1G, MIG_2G, T4, plug_in, starts

cuda = pytest.mark.cuda
NAMES = [gpu.name for gpu in MACHINE]


def names(_=None):
    return [device.name for device in accel.list_devices()]


@cuda
def test_a_fork_and_a_new_mask_still_work_afterwards(driver):
    assert names() == NAMES
    assert accel.find_device(T4.uuid) == torch.device("cuda", 2)
    assert not driver.simulatedStarted()
    assert in_fork(torch.cuda.get_device_name) == H100.name
    os.environ["CUDA_VISIBLE_DEVICES"] = "2"
    assert names() == [T4.name]
    assert torch.cuda.get_device_name() == T4.name


@cuda
@pytest.mark.parametrize(("fault", "count"), [("outdated", 0), ("behind", 3)])
def test_only_a_driver_that_torch_can_use_has_devices(driver, fault, count):
    os.environ["SIMULATED_CUDA_FAULT"] = fault
    before = accel.is_available(), accel.device_count()
    assert not driver.simulatedStarted()
    assert before == (torch.cuda.is_available(), count) == (count > 0, count)
    assert (accel.is_available(), accel.device_count()) == before
    assert (accel.current_accelerator(check_available=True) is None) == (count == 0)


@cuda
def test_the_error_on_too_old_a_driver_gives_both_versions(driver):
    os.environ["SIMULATED_CUDA_FAULT"] = "outdated"
    older = f"{int(torch.version.cuda.partition('.')[0]) - 1}.2"
    versions = f"torch is for CUDA {torch.version.cuda}, and the driver for CUDA {older}"
    assert versions in str(in_fork(accel.current_device_name))
    with pytest.raises(accel.NoAcceleratorError, match=versions):
        accel.current_device_name()


@cuda
def test_threads_share_one_child(driver):
    os.environ["SIMULATED_CUDA_FAULT"] = "slow"
    assert in_threads(names, 16) == [NAMES] * 16
    assert len(starts()) == 1


@cuda
def test_threads_that_wait_for_a_child_keep_their_own_timeouts(driver):
    os.environ["SIMULATED_CUDA_FAULT"] = "hang"

    def seconds_to_fail(number):
        wait_for(lambda: number == 0 or starts())
        began = time.monotonic()
        with pytest.raises(RuntimeError, match="gave no answer within"):
            accel.list_devices(timeout=[3, 0.3, 3][number])
        return time.monotonic() - began

    assert in_threads(seconds_to_fail, 3) == pytest.approx([3, 0.3, 3], abs=1.5)


@cuda
def test_no_answer_is_kept_under_another_mask(driver):
    """The mask changes and changes back at each point of a listing, as another thread may do."""

    def list_with_a_change_at(point):
        calls = itertools.count()

        def change(frame, event, argument):
            if event == "call" and "torch_accel_ext" in frame.f_globals["__name__"]:
                os.environ["CUDA_VISIBLE_DEVICES"] = "1" if next(calls) >= point else "0,2"

        os.environ["CUDA_VISIBLE_DEVICES"] = "0,2"
        sys.setprofile(change)
        accel.list_devices()
        sys.setprofile(None)
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,2"
        assert names() == [H100.name, T4.name]
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        assert names() == [A100.name]
        return next(calls) > point

    assert sum(1 for _ in itertools.takewhile(list_with_a_change_at, itertools.count())) > 10


@cuda
@pytest.mark.parametrize(
    ("mask", "order", "expected"),
    [
        (None, "FASTEST_FIRST", MACHINE),
        (None, "PCI_BUS_ID", (A100, T4, H100)),
        ("2,0", "FASTEST_FIRST", (T4, H100)),
        ("2,0", "PCI_BUS_ID", (H100, A100)),
        (f"GPU-{T4.uuid},GPU-{A100.uuid}", "PCI_BUS_ID", (T4, A100)),
        ("GPU-1309,GPU-7f57", "FASTEST_FIRST", (A100, H100)),
        ("1,7,0", "FASTEST_FIRST", (A100,)),
        ("", "FASTEST_FIRST", ()),
    ],
)
def test_it_agrees_with_the_calls_in_this_process(driver, mask, order, expected):
    os.environ["CUDA_DEVICE_ORDER"] = order
    if mask is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = mask
    listed = accel.list_devices()
    assert [str(device.uuid) for device in listed] == [gpu.uuid for gpu in expected]
    assert listed == [accel.get_device_properties(i) for i in range(torch.cuda.device_count())]
    assert listed == accel.list_devices()


@cuda
def test_a_driver_that_has_started_is_asked_directly(driver):
    assert torch.cuda.is_available()
    os.environ["CUDA_VISIBLE_DEVICES"] = "2"  # Too late to have any effect.
    assert names() == NAMES
    assert starts() == [os.getpid()]
    assert not torch.cuda.is_initialized()
    assert accel.get_device_name(2) == T4.name


@cuda
def test_one_child_for_each_environment(driver):
    accel.list_devices().clear()
    assert names() == NAMES
    accel.find_device(A100.pci)
    assert len(starts()) == 1
    assert not is_running(starts()[0])
    os.environ["PYTEST_CURRENT_TEST"] = "another"
    assert (names(), len(starts())) == (NAMES, 1)
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    assert (names(), len(starts())) == ([*NAMES[1:], NAMES[0]], 2)


@cuda
def test_counting_starts_nothing_and_follows_the_mask(driver):
    def answers():
        return accel.device_count(), accel.is_available(), accel.current_accelerator(True)

    for mask, count in [("0,1,2", 3), ("", 0), ("2", 1)] * 2:
        os.environ["CUDA_VISIBLE_DEVICES"] = mask
        assert answers() == answers() == (count, count > 0, torch.device("cuda") if count else None)
    assert not driver.simulatedStarted()
    assert in_fork(torch.cuda.get_device_name) == T4.name


@cuda
def test_a_remembered_list_gives_way_to_a_driver_that_starts_under_another_mask(driver):
    assert accel.device_count() == accel.device_count() == 3
    os.environ["CUDA_VISIBLE_DEVICES"] = "1"
    torch.cuda.is_available()
    del os.environ["CUDA_VISIBLE_DEVICES"]
    assert names() == [A100.name]


@cuda
def test_once_cuda_has_started_the_list_is_a_look_up_until_the_accelerator_changes(driver):
    torch.cuda.init()
    first = accel.list_devices()
    assert [id(gpu) for gpu in accel.list_devices()] == [id(gpu) for gpu in first]
    add_plugin("npu", get_device_name=lambda index: "NPU")
    assert (names(), accel.device_count()) == (["NPU"] * 2, 2)


@cuda
def test_a_driver_that_failed_is_asked_again(driver):
    os.environ["SIMULATED_CUDA_FAULT"] = "802"
    assert names() == names() == []
    assert len(starts()) == 2


@cuda
def test_the_child_does_not_import_torch(driver, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    os.environ["PYTHONPATH"] = str(tmp_path)
    assert names() == NAMES


@cuda
def test_in_workers_forked_after_cuda_started(driver):
    torch.cuda.init()
    assert in_fork(names) == NAMES
    loader = torch.utils.data.DataLoader(range(2), num_workers=2, collate_fn=names)
    assert list(loader) == [NAMES, NAMES]


@cuda
def test_from_a_script_without_a_main_guard(driver, tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import torch_accel_ext as a\nprint('once')\nprint(len(a.list_devices()))")
    assert run(sys.executable, script).stdout == "once\n3\n"


@cuda
def test_noise_on_stdout(driver):
    os.environ["SIMULATED_CUDA_FAULT"] = "noise"
    assert names() == NAMES


@cuda
@pytest.mark.parametrize(
    ("fault", "message"),
    [("hang", "no answer within 2 s"), ("crash", "killed by signal 6: simulated driver fault")],
)
def test_a_child_that_hangs_or_dies(driver, fault, message):
    os.environ["SIMULATED_CUDA_FAULT"] = fault
    for attempt in (1, 2):
        began = time.monotonic()
        with pytest.raises(RuntimeError, match=f"lists 'cuda' devices.*{message}"):
            accel.list_devices(timeout=2)
        assert time.monotonic() - began < 4
        assert len(starts()) == attempt
    with pytest.raises(ChildProcessError):
        os.wait()


@cuda
def test_a_hanging_child_ends_though_its_parent_was_killed(driver, tmp_path):
    os.environ["SIMULATED_CUDA_FAULT"] = "hang"
    code = "import torch_accel_ext as a; a.list_devices(timeout=2)"
    parent = subprocess.Popen([python(), "-c", code], cwd=tmp_path)
    (child,) = wait_for(starts)
    parent.kill()
    assert parent.wait() == -signal.SIGKILL
    wait_for(lambda: not is_running(child), timeout=10)


@pytest.mark.parametrize(
    ("timeout", "error"), [(0, ValueError), (float("nan"), ValueError), ("1", TypeError)]
)
def test_a_bad_timeout(timeout, error):
    with pytest.raises(error, match="timeout must be"):
        accel.list_devices(timeout=timeout)


PLUGIN = """
import os, sys, torch
started = False
def _lazy_init():
    global started
    started = True
def is_initialized(): return started
def device_count(): return 2
def get_device_name(index): return f"Chip {index} asked in {os.getpid()}"
def register():
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", sys.modules[__name__])
"""


def import_plugin(folder, source):
    (folder / "vendor.py").write_text(source)
    sys.path.append(str(folder))
    return __import__("vendor")


def test_a_plugin_is_asked_in_a_child_until_it_has_started(tmp_path):
    vendor = import_plugin(tmp_path, PLUGIN + "register()")
    assert [name[:6] for name in names()] == ["Chip 0", "Chip 1"]
    assert not vendor.started
    vendor._lazy_init()
    assert names()[1] == f"Chip 1 asked in {os.getpid()}"


def test_a_plugin_that_its_import_does_not_set_up(tmp_path):
    vendor = import_plugin(tmp_path, PLUGIN)
    vendor.register()
    with pytest.raises(accel.UnsupportedBackendError, match="starting their runtime in this"):
        accel.list_devices()
    assert not vendor.started


def test_a_plugin_that_a_child_cannot_import():
    add_plugin("npu", _lazy_init=lambda: pytest.fail("started"))
    with pytest.raises(accel.UnsupportedBackendError, match="cannot import their device module"):
        accel.list_devices()


@cuda
def test_find_device_takes_each_kind_of_identifier(driver):
    for identifier in [
        uuid.UUID(H100.uuid),
        f" {H100.uuid.upper()}\n",
        f"GPU-{H100.uuid}",
        "gpu-7F57",
        "0000:2a:00.0",
        "00000000:2A:00.0",
        "2a:00.0",
        "PCI:0000:2a:00",
        "pci@0000:2a:00.0",
        "GPU0000:2A:00.0",
        "7f57f032",
        "7F57F03234AB",
        "GPU-7f57f032-…",
        f"\ufeff'GPU-{H100.uuid}'\r\n",
        f"(UUID: GPU-{H100.uuid})",
    ]:
        assert accel.find_device(identifier) == torch.device("cuda", 0)
    assert accel.find_device(torch.cuda.get_device_properties(1).uuid) == torch.device("cuda", 1)


@cuda
def test_find_device_errors(driver):
    with pytest.raises(ValueError, match="ambiguous") as caught:
        accel.find_device("GPU-7f5")
    assert [gpu for gpu in MACHINE if gpu.uuid in str(caught.value)] == [H100, T4]
    for identifier in ("GPU-0", "1", "0000:2a:00.1", uuid.UUID(int=0)):
        with pytest.raises(LookupError) as caught:
            accel.find_device(identifier)
        assert all(gpu.uuid in str(caught.value) for gpu in MACHINE)
    with pytest.raises(ValueError, match="empty"):
        accel.find_device(" ")
    with pytest.raises(TypeError, match="not int"):
        accel.find_device(0)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with pytest.raises(LookupError, match="Visible devices: none"):
        accel.find_device(H100.uuid)


def test_find_device_on_other_vendors_and_forms_that_it_explains():
    cpu = torch.device("cpu")
    amd = [
        accel.DeviceProperties(cpu, "A", None, "GPU-5ab32c7e97ef5251", "0000:02:00.0"),
        accel.DeviceProperties(cpu, "B", None, "GPU-00b32c7e97ef5251", "0001:02:00.0"),
    ]
    with accel.testing.fake_devices(amd):
        assert accel.find_device("0x5ab32c7e97ef5251").index == 0
        assert accel.find_device("0xb32c7e97ef5251").index == 1
        with pytest.raises(ValueError, match="ambiguous"):
            accel.find_device("02:00.0")
    with accel.testing.fake_devices([*amd, accel.DeviceProperties(cpu, "C", None, "0x12ab")]):
        assert accel.find_device("0x12AB").index == 2
    with accel.testing.fake_devices(["Arc"], device_type="xpu"):
        for identifier, message in [
            (f"MIG-GPU-{H100.uuid}/1/0", "old form.*Use the form MIG-<UUID>"),
            ("0000:29:00.0", "is a PCI address, but the backend gives none"),
            (H100.uuid, "gives no UUID"),
            ("0", "is an index"),
            ("GPU-{1},GPU-2", "is a list"),
        ]:
            with pytest.raises(LookupError, match=message):
                accel.find_device(identifier)


@cuda
def test_a_frozen_program_is_never_started_again(driver):
    sys.frozen, sys.executable = True, "/bin/false"
    with pytest.raises(accel.UnsupportedBackendError, match=r"no interpreter.*Start it first"):
        accel.list_devices()
    assert accel.current_device_name() == H100.name
    assert names() == NAMES


@pytest.mark.launchers
def test_under_uwsgi_only_a_python_is_started(driver, tmp_path):
    (tmp_path / "app.py").write_text("""if True:
        import os, sys, torch_accel_ext as accel
        print("RESULT", os.path.basename(sys.executable), accel.device_count(), flush=True)
        os._exit(0)
    """)
    options = "--plugin=python3", f"--pythonpath={sysconfig.get_path('purelib')}", "--import=app"
    server = "uwsgi-core", f"--socket={tmp_path}/socket", *options
    result = run(*server, cwd=tmp_path, env={"TORCH_ACCEL_EXT_NATIVE": "off"})
    assert "RESULT uwsgi-core 3\n" in result.stdout + result.stderr


@cuda
def test_an_embedded_python_without_an_interpreter(driver, tmp_path):
    sys.executable, sys.exec_prefix = "/bin/false", str(tmp_path)
    with pytest.raises(accel.UnsupportedBackendError, match="no interpreter"):
        accel.list_devices()


def test_a_child_never_starts_a_child(tmp_path):
    lists_on_import = f"""
        register()
        open({str(tmp_path / "imports")!r}, "a").write(".")
        import torch_accel_ext
        torch_accel_ext.list_devices()
    """
    import_plugin(tmp_path, PLUGIN + textwrap.dedent(lists_on_import))
    assert len(names()) == 2
    assert (tmp_path / "imports").read_text() == ".."


@cuda
def test_from_a_zip_file_while_sigchld_is_ignored(driver, bare, tmp_path):
    archive = shutil.make_archive(tmp_path / "zipped", "zip", bare["PYTHONPATH"])
    code = """
        import signal, torch_accel_ext as accel
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        print(".zip" in accel.__file__, len(accel.list_devices()))
        accel.testing.simulate(["A"])
    """
    result = run_python(code, env={**bare, "PYTHONPATH": archive}, status=1)
    assert (result.stdout, "as in a zip file" in result.stderr) == ("True 3\n", True)


@cuda
def test_find_device_under_mig(driver):
    plug_in(MIG_2G, MIG_1G, A100)
    assert accel.find_device("MIG-f39a").index == 1
    with pytest.raises(ValueError, match="ambiguous"):
        accel.find_device(H100.pci)
    os.environ["CUDA_VISIBLE_DEVICES"] = f"MIG-{MIG_1G.mig_uuid},2"
    for index in (0, 1):
        assert accel.find_device(torch.cuda.get_device_properties(index).uuid).index == index
