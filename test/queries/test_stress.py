"""Threads, forks, long loops and the interpreter's exit."""

import os
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import torch_accel_ext as accel
from helpers import add_plugin, in_fork, in_threads, run_python, wait_for
from simulated_cuda import H100, MACHINE, starts


@pytest.mark.parametrize("python_provider", [False, True])
def test_sixteen_threads_from_a_cold_cache(start_machine, python_provider):
    kind = start_machine()

    def describe(index):
        time.sleep(0.01)  # Gives up the GIL in the middle of a query.
        return accel.DeviceProperties(torch.device(kind), MACHINE[index].name)

    if python_provider:
        accel.register_backend(kind, describe)
    sys.setswitchinterval(1e-5)
    barrier = threading.Barrier(16)

    def wrong_answers(thread):
        barrier.wait()
        wrong = accel.current_device_name() != H100.name
        for turn in range(300):
            index = (thread + turn) % 3
            torch.accelerator.set_device_index(index)
            query = torch.ops.torch_accel_ext.get_device_name if turn % 2 else accel.get_device_name
            wrong += query() != MACHINE[index].name
        return wrong

    assert in_threads(wrong_answers, 16) == [0] * 16


def test_a_million_calls_do_not_grow_memory(start_machine):
    kind = start_machine()

    def resident_after(rounds):
        for _ in range(rounds):
            accel.current_device_name(), accel.get_device_name(f"{kind}:1")
            accel.get_device_uuid(2), accel.get_device_properties()
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before = resident_after(1000)
    properties = accel.get_device_properties()
    references = sys.getrefcount(properties)
    assert resident_after(250_000) - before < 2**20
    assert sys.getrefcount(properties) == references


def blocked_in_another_thread(entered, query):
    threading.Thread(target=query, daemon=True).start()
    assert entered.wait(30)


def test_a_fork_while_another_thread_is_in_a_provider():
    entered, parent = threading.Event(), os.getpid()

    def describe(index):
        if os.getpid() == parent:
            entered.set()
            time.sleep(600)
        return accel.DeviceProperties(torch.device("ipu"), "IPU")

    accel.register_backend("ipu", describe)
    blocked_in_another_thread(entered, lambda: accel.get_device_name("ipu"))
    assert in_fork(lambda: accel.get_device_name("ipu")) == "IPU"


def test_a_fork_while_another_thread_starts_the_backend():
    entered, lock = threading.Event(), threading.Lock()

    def lazy_init():
        with lock:  # As torch.cuda does. The child inherits the lock, held.
            entered.set()
            time.sleep(600)

    add_plugin("npu", _lazy_init=lazy_init)
    blocked_in_another_thread(entered, accel.current_device_name)
    assert "forked after it started" in str(in_fork(accel.current_device_name))


@pytest.mark.cuda
def test_a_fork_while_another_thread_waits_for_the_child_process(driver):
    os.environ["SIMULATED_CUDA_FAULT"] = "slow"
    thread = threading.Thread(target=accel.list_devices)
    thread.start()
    wait_for(starts)
    assert len(in_fork(accel.list_devices)) == 3
    thread.join()


def test_the_interpreter_exits_cleanly_with_threads_still_asking():
    code = """
        import atexit, threading, time, torch, torch_accel_ext as accel

        def describe(index):
            time.sleep(0.001)
            return accel.DeviceProperties(torch.device("ipu"), "IPU")

        def ask():
            while True:
                accel.register_backend("ipu", describe)
                accel.get_device_name("ipu")

        for _ in range(4):
            threading.Thread(target=ask, daemon=True).start()
        atexit.register(lambda: print(accel.get_device_name("ipu")))
        time.sleep(0.2)
    """
    result = run_python(code, cold=True)
    assert (result.stdout, result.stderr) == ("IPU\n", "")
