"""audit() over real stores, with a thread for each rank. test_torchrun.py has real jobs."""

import datetime
import json
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline

import torch_accel_ext as accel
from audit_scale import requests_a_second
from helpers import ROOT, add_plugin, at_once, free_port, in_fork, in_threads, python, wait_for
from jobs import PCI, as_json, card, job, made_up, offer, this_thread, verdict


def test_a_lone_process_and_the_stored_format(monkeypatch):
    offer(card(1, pci="0000:2a:00.0"))
    for name in [name for name in os.environ if "VISIBLE" in name]:
        monkeypatch.delenv(name)
    os.environ.update(CUDA_VISIBLE_DEVICES=" 1,GPU-x", SECRET_TOKEN="hush", LOCAL_RANK="0")
    report = accel.audit(require_name="A100")
    with pytest.raises(RuntimeError, match="unexpected_device"):
        report.raise_for_errors()
    document = json.loads(report.to_json())
    record = document["records"][0]
    assert (record["pid"], record["torch_version"]) == (os.getpid(), torch.__version__)
    assert record["runtime_version"] == (torch.version.cuda and f"cuda {torch.version.cuda}")
    record.update(pid=1, torch_version="2.16.0", runtime_version="cuda 13.2", nccl_version=None)
    assert abs(record["began"] - time.time()) < 60
    record["began"] = 1798200000.0
    made = datetime.datetime.fromisoformat(document["created_at"])
    assert abs(made.timestamp() - time.time()) < 60
    document["created_at"] = "2026-12-25T12:00:00+00:00"
    assert document == json.loads((ROOT / "test/data/audit_v1.json").read_text())


def test_every_record_of_a_job_that_takes_several_fetches_arrives():
    report = made_up(520, lambda rank, record: None, timeout=100)
    assert [record["rank"] for record in report.records] == list(range(520))
    assert report.findings == []


@pytest.mark.parametrize("kind", ["hash", "file", "tcp", "prefix"])
def test_a_healthy_job_twice_on_any_store(kind, tmp_path):
    offer(*map(card, (1, 2, 3)))
    store = {
        "hash": dist.HashStore,
        "file": lambda: dist.FileStore(str(tmp_path / "store")),
        "tcp": lambda: dist.TCPStore("127.0.0.1", 0, is_master=True),
        "prefix": lambda: dist.PrefixStore("job", dist.HashStore()),
    }[kind]()
    began = time.monotonic()
    first, *others = job([0, 1, 2], store=store, require_name="H1", timeout=20)
    assert time.monotonic() - began < 5
    assert (first.ok, first.findings, first.raise_for_errors()) == (True, [], None)
    assert [record["rank"] for record in first.records] == [0, 1, 2]
    assert [report.records for report in others] == [[], []]
    assert verdict(job([0, 1, 1], store=store)[0]) == [("shared_device", "error", [1, 2])]


@pytest.mark.parametrize(
    ("devices", "hosts", "kind"),
    [
        ([card(1), card(1)], "ab", "shared_device"),
        ([card(1, prefix="MIG-"), card(1, prefix="MIG-")], "ab", "shared_device"),
        ([card(1, prefix=""), card(1, prefix="")], "aa", "shared_device"),
        ([card(1, prefix=""), card(1, prefix="")], "ab", None),
        ([card(pci=PCI), card(pci=PCI)], "aa", "shared_device"),
        ([card(pci=PCI), card(1, pci=PCI)], "aa", "shared_device"),
        ([card(pci=PCI), card(pci=PCI)], "ab", None),
        ([card(1, prefix="", pci=PCI), card(2, prefix="", pci=PCI)], "aa", None),
        ([card(), card()], "aa", None),
        ([card(n, prefix="MIG-", pci=PCI) for n in (1, 2)], "aa", "shared_card"),
        ([card(n, prefix="MIG-", pci=PCI) for n in (1, 2)], "ab", None),
    ],
)
def test_what_counts_as_one_device(devices, hosts, kind):
    offer(*devices)
    severity = "warning" if kind == "shared_card" else "error"
    assert verdict(job([0, 1], hosts=hosts)[0]) == ([(kind, severity, [0, 1])] if kind else [])


AMD = {"vendor": "amd", "pci": PCI}


@pytest.mark.parametrize(
    ("device", "hosts", "machines", "is_shared"),
    [
        (card(1, "Thor", is_integrated=True), "ab", "ab", False),
        (card(1, "Thor", is_integrated=True), "ab", "aa", True),
        (card(1, prefix=""), "aa", "ab", False),
        (card(**AMD), "aa", "ab", False),
        (card(**AMD), "ab", "aa", True),
        (card(1, prefix="", **AMD), "ab", "aa", True),
        (card(1), "aa", "ab", True),
        (card(name="A100 MIG 1g.5gb", pci=PCI), "aa", "aa", False),
        # Without a boot id, the name decides.
        (card(**AMD), "aa", ["", ""], True),
        (card(**AMD), "ab", ["", ""], False),
    ],
)
def test_a_machine_is_known_by_its_boot_id(device, hosts, machines, is_shared):
    offer(device)
    findings = job([0, 0], hosts=hosts, machines=machines)[0].findings
    named = tuple(sorted({f"node-{host}" for host in hosts}))
    assert [(f.kind, f.hosts) for f in findings] == [("shared_device", named)] * is_shared


def test_partitions_that_show_their_cards_id():
    offer(*[card(1, prefix="", **AMD)] * 3)
    assert job([0, 1, 2])[0].findings == []
    assert verdict(job([0, 1, 2, 1])[0]) == [("shared_device", "error", [1, 3])]


def test_amd_containers_with_one_host_name_that_number_a_card_differently():
    def change(rank, record):
        cards = [card(n, prefix="", vendor="amd") for n in ([1, 2], [2, 3])[rank]]
        record["visible"] = [as_json(each, index) for index, each in enumerate(cards)]
        record["device"] = record["visible"][1 - rank]

    assert verdict(made_up(2, change)) == [("shared_device", "error", [0, 1])]


@pytest.mark.parametrize(
    ("field", "usual", "odd", "text"),
    [
        ("architecture", "gfx942", "gfx950", "H100 (gfx950) on rank 2"),
        ("compute_units", 132, 114, "H100 (114 compute units) on rank 2"),
        ("total_memory", 80 * 2**30, 40 * 2**30, "against H100 (80 GiB) on 2 of 3"),
        ("total_memory", 16 * 2**30, 15 * 2**30, None),
        ("compute_units", 132, None, None),
    ],
)
def test_one_name_on_different_hardware(field, usual, odd, text):
    offer(*(card(n, **{field: value}) for n, value in enumerate([usual, usual, odd], 1)))
    report = job([0, 1, 2])[0]
    assert verdict(report) == [("mixed_hardware", "warning", [2])] * bool(text)
    assert (text or "ranks 0-2: H100") in " ".join(str(report).split())


def test_findings_name_their_hosts_and_cards_and_strict_fails_on_a_warning():
    offer(*(card(n + 1, "T4" if n in (1, 4) else "H100", pci=f"0000:0{n}:00.0") for n in range(6)))
    report = job(range(6), hosts="aabbcc")[0]
    (finding,) = report.findings
    assert (report.ok, finding.hosts) == (True, ("node-a", "node-c"))
    assert "ranks 1,4 (node-a at 0000:01:00.0, node-c at 0000:04:00.0)" in finding.message
    strict = job(range(6), hosts="aabbcc", strict=True)
    assert [(report.ok, report.findings) for report in strict] == [(False, [finding])] * 6
    with pytest.raises(RuntimeError, match="1 warning, failed as strict"):
        strict[1].raise_for_errors()
    assert job([0, 2], strict=True)[0].ok


def test_advice_on_sharing_and_allowing_it():
    offer(card(1), card(2))
    assert "set_device_index" in job([None, None])[0].findings[0].message
    assert "set_device_index" not in job([0, 0])[0].findings[0].message
    allowed = job([0, 0], allow_shared=True)[0]
    assert (allowed.ok, verdict(allowed)) == (True, [("shared_device", "warning", [0, 1])])


def test_a_job_with_many_faults():
    broken = OSError("GPU has fallen\x1b[2J off the bus")
    offer(card(1, "A100"), card(2), card(3), broken, accel.NoAcceleratorError("no driver"))
    report = job([0, 1, 2, 2, 3, 4, 9], require_name="^H100")[0]
    assert_expected_inline(
        str(report),
        """\
Hardware audit of 7 ranks: 6 errors, 1 warning
  ranks 1-3: H100
  ranks 4,6: query failed
  rank 0: A100
  rank 5: no accelerator
error query_failed: ranks 0-3,5 (node-a) could not describe every device: OSError: GPU has
  fallen\\x1b[2J off the bus
error query_failed: rank 4 (node-a) could not describe the device: OSError: GPU has fallen\\x1b[2J
  off the bus
error query_failed: rank 6 (node-a) could not describe the device: ValueError: device index 9 is out
  of range for 'npu': valid indices are 0 to 4
error query_failed: no accelerator on rank 5 (node-a): no driver. Other ranks have one.
error shared_device: ranks 2-3 (node-a) share one H100 (GPU-00000000-0000-0000-0000-000000000003).
  Give each rank a device of its own.
error unexpected_device: A100 on rank 0 (node-a) does not match the required name '^H100'.
warning mixed_hardware: A100 on rank 0 (node-a), against H100 on 3 of 4 ranks: the slowest sets the
  pace.""",
    )


def test_a_job_without_accelerators_must_say_that_it_is_meant_for_the_cpu():
    offer()
    assert verdict(job([None, None])[0]) == [("missing_device", "error", [0, 1])]
    assert job(["cpu", "cpu"])[0].findings == job([0, 0], devices_per_host=0)[0].findings == []


@at_once([[2], [0], [0, 3], [1, 2, 3]])
def test_absent_ranks_are_named_in_time(absent):
    offer(*map(card, (1, 2, 3, 4)))
    began = time.monotonic()
    report = job([0, 1, 2, 3], absent=absent, timeout=1)[0]
    assert verdict(report) == [("missing_rank", "error", absent)]
    assert 0.9 <= time.monotonic() - began < 2.2


@at_once([([], []), ([2], [2])])
def test_the_others_deadline_comes_before_rank_0s(case):
    offer(*map(card, (1, 2, 3)))
    report = job([0, 1, 2], delays={0: 1}, absent=case[0], timeout=2)[0]
    assert verdict(report) == [("missing_rank", "error", [2])] * len(case[1])


@at_once([0, 2])
def test_a_rank_that_comes_after_the_verdict_says_so(late):
    offer(*map(card, (1, 2, 3)))
    store = dist.HashStore()
    first = job([0, 1, 2], store=store, absent=[late], timeout=1)[0]
    (second,) = job([0, 1, 2], store=store, absent={0, 1, 2} - {late}, timeout=1)
    assert verdict(first) == [("missing_rank", "error", [late])]
    assert verdict(second) == [("missing_rank", "error", sorted({0, 1, 2} - {late}))]
    assert ["met nobody, and may be late" in r.findings[0].message for r in (first, second)] == [
        False,
        True,
    ]
    assert job([0, 1, 2], store=store, timeout=10)[0].ok


@at_once([(200, 1), (1, 200)])
def test_the_earliest_deadline_holds_for_all(timeouts):
    offer(*map(card, (1, 2, 3)))
    began = time.monotonic()
    report = job([0, 1, 2], absent=[2], timeouts=timeouts)[0]
    assert verdict(report) == [("missing_rank", "error", [2])]
    assert time.monotonic() - began < 2.5


def test_a_query_that_hangs_is_a_finding():
    offer()
    accel.register_backend("npu", lambda index: time.sleep(600))
    began = time.monotonic()
    report = accel.audit(timeout=1)
    assert time.monotonic() - began < 2
    assert verdict(report) == [("query_failed", "error", [0])]
    assert "no answer within the timeout" in report.findings[0].message


@at_once([0, 1], ["hangs", "is slow"])
def test_a_rank_whose_driver_hangs_is_not_missing(rank, trouble):
    def describe(index):
        time.sleep((index == rank) * (600 if trouble == "hangs" else 1))
        return card(index + 1)

    offer()
    accel.register_backend("npu", describe, count=lambda: 3)
    # The healthy ranks' deadline comes first.
    report = job([0, 1, 2], hosts="abc", delays={rank: 0.5}, timeout=4)[0]
    expected = [("query_failed", "error", [0, 1, 2])] * (trouble == "hangs")  # All see that card.
    assert verdict(report) == expected


def test_a_card_that_hangs_fails_the_job_though_no_rank_uses_it():
    offer()
    accel.register_backend(
        "npu", lambda i: time.sleep(600 * (i == 2)) or card(i + 1), count=lambda: 3
    )
    (finding,) = job([0, 1], timeout=2)[0].findings
    assert (finding.ranks, finding.message.endswith("the driver hung.")) == ((0, 1), True)


def test_a_late_ranks_driver_is_not_called_hung():
    offer()
    accel.register_backend("npu", lambda i: time.sleep(3 * i) or card(i + 1))
    report = job([0, 1], hosts="ab", delays={1: 3}, timeout=4)[0]
    assert (report.ok, report.suspect_nodes, "hung" in str(report)) == (False, (), False)


def test_a_plugin_that_needs_its_thread_is_asked_there_for_all_cards():
    asked = []

    def properties(index):
        assert threading.current_thread() is threading.main_thread()
        return asked.append(index) or {"name": "Chip"}

    add_plugin("npu", get_device_properties=properties)
    assert (accel.audit(device=0).ok, asked) == (True, [0, 1])


@at_once([False, True])
def test_a_rank_that_dies_while_it_waits_is_missing_unless_it_is_started_again(is_restarted):
    offer(*map(card, (1, 2, 3)))
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "store")
        if (child := os.fork()) == 0:
            threading.Timer(1, os._exit, [0]).start()
            accel.audit(device=1, store=dist.FileStore(path), rank=1, world_size=3)
        options = {"delays": {1: 2, 2: 2.5}, "absent": [] if is_restarted else [1], "timeout": 5}
        report = job([0, 1, 2], store=dist.FileStore(path), **options)[0]
        os.waitpid(child, 0)
    assert verdict(report) == ([] if is_restarted else [("missing_rank", "error", [1])])


def test_a_device_that_fails_after_it_has_answered():
    answers = [card(1), card(1), OSError("fell off the bus")]
    offer()

    def describe(index):
        if isinstance(answer := answers[0], Exception):
            raise answer
        return answers.pop(0)

    accel.register_backend("npu", describe, count=lambda: 1)
    assert (accel.current_device_name(), accel.audit().ok) == ("H100", True)
    assert verdict(accel.audit()) == [("query_failed", "error", [0])]


def test_a_device_that_fails_once_and_then_hangs():
    steps = [lambda: 1 / 0, lambda: time.sleep(600), lambda: time.sleep(600)]
    offer()
    accel.register_backend("npu", lambda index: steps.pop(0)())
    began = time.monotonic()
    assert "ZeroDivisionError" in accel.audit(timeout=2).findings[0].message
    assert time.monotonic() - began < 3


@at_once(["_lazy_init", "get_device_properties"], [1, 2], [TimeoutError, RuntimeError])
def test_a_signal_handlers_exception_reaches_the_caller(slow, world_size, kind):
    def handler(number, frame):
        raise kind("stop")

    add_plugin("npu", **{slow: lambda *_: time.sleep(30)})
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    with pytest.raises(kind, match="stop"):
        accel.audit(device=0, store=dist.HashStore(), rank=0, world_size=world_size, timeout=20)


def test_a_file_store_with_a_slow_rank_0_and_a_later_rank_1(tmp_path):
    offer()
    waits = [1.5]
    accel.register_backend("npu", lambda i: time.sleep(waits.pop() if waits else 0) or card(i + 1))
    store = dist.FileStore(str(tmp_path / "store"))
    assert job([0, 1], store=store, delays={1: 2}, timeout=8)[0].findings == []


def processes(claims, delays=(0, 0, 0), store=None):
    """The report of each process, which claims a rank and a size and has a host of its own."""
    offer(card(1), card(2), card(3, "T4"))
    store = store or dist.HashStore()

    def process(index):
        this_thread.host = f"node-{index}"
        time.sleep(delays[index])
        rank, size = claims[index]
        return accel.audit(device=index, store=store, rank=rank, world_size=size, timeout=4)

    return in_threads(process, len(claims))


@at_once([([0, 1, 1], 2, ("node-1", "node-2")), ([0, 0, 2], 3, ("node-0", "node-1"))])
def test_two_processes_with_one_rank(case):
    ranks, size, hosts = case
    for report in processes([(rank, size) for rank in ranks], delays=(0.3, 0, 0)):
        assert (report.findings[0].kind, report.findings[0].hosts) == ("inconsistent_job", hosts)
        assert f"more than one process claims to be rank {ranks[1]}" in str(report)
        assert "raise the timeout" not in str(report)


def test_a_second_process_that_comes_after_the_verdict_fails():
    reports = processes([(0, 2), (1, 2), (1, 2)], delays=(0, 0, 1))
    assert [report.ok for report in reports] == [True, True, False]


@at_once([(1, 2), (0, 2), (2, 3)])
def test_a_process_that_enters_while_the_verdict_is_reached_fails(claim):
    class Slow(dist.HashStore):
        def compare_set(self, key, expected, value):
            time.sleep(value.startswith("{"))
            return super().compare_set(key, expected, value)

    reports = processes([(0, 2), (1, 2), claim], delays=(0, 0, 0.5), store=Slow())
    assert "inconsistent_job" in [finding.kind for report in reports for finding in report.findings]


@at_once([[3, 3, 4], [4, 3, 3]])
def test_ranks_that_disagree_on_the_size(sizes):
    for report in processes(list(enumerate(sizes)), delays=(0.3, 0, 0)):
        assert "the ranks disagree on the job's size" in report.findings[0].message
        assert (report.ok, "raise the timeout" in str(report)) == (False, False)


def test_a_barrier_brings_a_late_rank_back_into_step():
    offer(card(1), card(2))
    store, barrier = dist.HashStore(), threading.Barrier(2)

    def rank(index):
        time.sleep(2 * index)
        first = accel.audit(device=index, store=store, rank=index, world_size=2, timeout=1)
        barrier.wait()
        return verdict(first), accel.audit(device=index, store=store, rank=index, world_size=2).ok

    assert in_threads(rank, 2) == [([("missing_rank", "error", [n])], True) for n in (1, 0)]


def test_a_store_that_lacks_a_method():
    class Etcd(dist.Store):
        set = get = check = add = wait = None

    store = Etcd()
    for given in (store, dist.PrefixStore("job", store)):
        with pytest.raises(TypeError, match="Etcd, which has no compare_set"):
            accel.audit(store=given, rank=0, world_size=2)


def test_a_waiting_rank_asks_less_often_in_a_larger_job():
    assert requests_a_second(world_size=10_000, seconds=2) < 25_000


@at_once([3.5, 3.6, 3.65, 3.7, 3.8, 3.9, 4.0, 4.1, 4.2])
def test_rank_0_right_at_the_deadline(moment):
    reports = processes([(0, 3), (1, 3), (2, 3)], delays=(moment, 0, 0))
    assert len({report.ok for report in reports}) == 1
    assert reports[1] == reports[2]
    assert reports[1].ok or verdict(reports[1])[0] == ("missing_rank", "error", [0])


@at_once(
    ["finished", "timed out", "killed", "killed without rank 0"], [[], [0], [1], [0, 1], [1, 2]]
)
def test_nothing_of_an_earlier_attempt_counts(before, absent_now):
    folder = tempfile.TemporaryDirectory()
    path = os.path.join(folder.name, "store")

    def attempt():
        offer(card(1, "Old"))
        absent = {"finished": [], "killed": [2]}.get(before, [0])
        if before.startswith("killed"):
            threading.Timer(0.5, os._exit, [0]).start()
        job([0, 0, 0], store=dist.FileStore(path), absent=absent, timeout=1)
        os._exit(0)

    def restart():
        offer(*(card(n, "New") for n in (1, 2, 3)))
        store = dist.FileStore(path)
        return job([0, 1, 2], store=store, absent=absent_now, delays={1: 0.3}, timeout=4)[0]

    if (child := os.fork()) == 0:
        attempt()
    assert os.waitpid(child, 0)[1] == 0
    report = in_fork(restart)
    assert verdict(report) == ([("missing_rank", "error", absent_now)] if absent_now else [])
    assert "Old" not in str(report) + report.to_json()


def test_malformed_records():
    faults = [
        lambda record: None,
        lambda record: b"\x80\x04cos\nsystem\n.",
        lambda record: "[" * 100_000,
        lambda record: "null",
        lambda record: record.update(rank=0),
        lambda record: record.update(device=None),
        lambda record: record.update(host=["a"]),
        lambda record: record["device"].update(uuid={}),
        lambda record: record.__delitem__("masks"),
        lambda record: record.update(visible=[{}]),
        lambda record: record.update(a_later_field=1),
    ]
    report = made_up(11, lambda rank, record: faults[rank](record))
    assert verdict(report) == [("query_failed", "error", list(range(1, 10)))]
    assert [record["rank"] for record in report.records] == [0, 10]


def test_mixed_software_names_the_minority():
    report = made_up(4, lambda rank, record: record.update(torch_version=f"2.{rank > 0:d}"))
    assert (report.ok, verdict(report)) == (True, [("mixed_software", "warning", [0])])


@pytest.mark.parametrize(
    ("odd", "differs"),
    [
        (None, False),
        ("CUDA 13.2", False),
        ("CUDA 12.2", True),
        ("595.58.03 for CUDA 13.2", True),
    ],
)
def test_drivers_are_compared_by_what_both_know(odd, differs):
    versions = [odd, "595.45.04 for CUDA 13.2", "CUDA 13.2", "595.45.04 for CUDA 13.2"]
    report = made_up(4, lambda rank, record: record.update(driver_version=versions[rank]))
    assert verdict(report) == [("mixed_driver", "warning", [0])] * differs
    text = f"driver {odd} on rank 0 (node-a), against driver 595.45.04 for CUDA 13.2 on 3 of 4"
    assert all(text in finding.message for finding in report.findings)


def test_the_summary_of_a_large_and_broken_job_fits_a_screen():
    def change(rank, record):
        record.update(node=f"host-{rank // 8}" * 30, torch_version=f"2.{rank % 99}")
        if rank % 7 == 0:
            record.update(status="failed", device=None, error=f"fault {rank}\n" * 50)
        else:
            device = card(rank // 2, f"Card {rank % 500} " * 30, "MIG-", PCI)
            record["device"].update(device.to_dict(), device="npu:0")

    report = made_up(300, change)
    lines = str(report).split("\n")
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 100
    assert all(f" {finding.kind}: " in str(report) for finding in report.findings)
    failed = [rank for f in report.findings if f.kind == "query_failed" for rank in f.ranks]
    assert sorted(failed) == list(range(0, 300, 7))


@pytest.mark.parametrize(("agent", "ranks"), [("False", [0]), ("True", [0, 2])])
def test_a_store_that_cannot_be_reached(agent, ranks):
    port = free_port()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = agent
    began = time.monotonic()
    report = accel.audit(rank=1, world_size=3, timeout=1)
    assert time.monotonic() - began < 2
    assert verdict(report) == [("missing_rank", "error", ranks)]
    assert f"127.0.0.1:{port}" in report.findings[0].message
    assert "could not be reached" in report.findings[0].message


@at_once([0, 1])
def test_a_name_that_never_resolves_is_blamed(rank):
    def resolver(*arguments):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    socket.getaddrinfo = resolver
    os.environ.update(MASTER_ADDR="gone.invalid", MASTER_PORT="29411")
    (finding,) = accel.audit(rank=rank, world_size=2, timeout=1).findings
    assert "'gone.invalid' has no address" in finding.message
    assert "MASTER_PORT" not in finding.message


@at_once(["::1", "[::1]"])
def test_an_ipv6_address_stands_in_brackets(address):
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port := free_port()))
    assert f" at [::1]:{port}," in accel.audit(rank=1, world_size=2, timeout=1).findings[0].message


@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL])
def test_a_store_that_freezes_or_dies(fate, tmp_path):
    port = free_port()
    code = f"import torch, time; s = torch.distributed.TCPStore('127.0.0.1', {port}, None, True)"
    code += "; import os; os.symlink(str(os.getpid()), 'pid'); time.sleep(60)"
    server = subprocess.Popen([python(), "-c", code], cwd=tmp_path)
    try:
        wait_for((tmp_path / "pid").is_symlink)
        store = dist.TCPStore("127.0.0.1", port, timeout=datetime.timedelta(seconds=300))
        threading.Timer(0.3, os.kill, [int(os.readlink(tmp_path / "pid")), fate]).start()
        began = time.monotonic()
        report = accel.audit(store=store, rank=1, world_size=2, timeout=1)
        assert time.monotonic() - began < 2.5
        assert verdict(report) == [("missing_rank", "error", [0])]
        assert "could not be reached" in report.findings[0].message
    finally:
        server.kill()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"require_name": "("}, ValueError, "require_name"),
        ({"require_name": b"H100"}, TypeError, "require_name"),
        ({"timeout": -1}, ValueError, "timeout"),
        ({"device": 1.0}, TypeError, "device"),
        ({"allow_shared": "no"}, TypeError, "allow_shared"),
        ({"devices_per_host": True}, TypeError, "devices_per_host"),
        ({"devices_per_host": -1}, ValueError, "devices_per_host"),
        ({"strict": 1}, TypeError, "strict"),
        ({"store": "tcp://"}, TypeError, "store"),
        ({"store": dist.HashStore()}, ValueError, "rank and world_size"),
        ({"rank": 2, "world_size": 2}, ValueError, "rank 2 is not in"),
        ({"rank": 0, "world_size": 2}, ValueError, "needs a store"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        accel.audit(**options)
