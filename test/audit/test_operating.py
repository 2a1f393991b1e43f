"""Counting cards, suspect nodes and comparing audits. The ranks are threads, on made-up hosts."""

import dataclasses
import json
import os
import re

import pytest
import torch
from expecttest import assert_expected_inline

import torch_accel_ext as accel
from helpers import ROOT, code_blocks, environment
from jobs import as_json, card, cluster, job, offer

CARDS = 4
FAILED = {"status": "failed", "error": "error 999", "fault": "error", "device": None, "visible": []}


def on(hosts, *changes):
    def change(host, record):
        for each in changes if host in hosts else ():
            record.update(each) if isinstance(each, dict) else each(record)

    return change


def lose_a_card(record):
    del record["visible"][-1]


def cards_become(indices=range(8), **fields):
    return lambda record: [
        c.update(fields) for i, c in enumerate(record["visible"]) if i in indices
    ]


def test_a_short_host_is_a_finding_only_if_asked_and_always_shows():
    report = cluster(3, on([2], lose_a_card), strict=True)
    assert_expected_inline(
        str(report),
        """\
Hardware audit of 6 ranks: ok
  gpu[001,003] (ranks 0-1,4-5): 4 x H100
  gpu002 (ranks 2-3): 3 x H100""",
    )
    report = cluster(3, on([2], lose_a_card), devices_per_host=CARDS)
    assert_expected_inline(
        str(report),
        """\
Hardware audit of 6 ranks: 1 error
  gpu[001,003] (ranks 0-1,4-5): 4 x H100
  gpu002 (ranks 2-3): 3 x H100
  suspect: gpu002 (it has 3 of 4 devices, and a host with its model has all)
error missing_device: only 3 of 4 devices per host on ranks 2-3 (gpu002). None is at 0000:43:00.0,
  where the other hosts have one.""",
    )
    assert report.findings[0].hosts == ("gpu002.cluster.test",)
    assert [len(host["cards"]) for host in report.hosts] == [4, 3, 4]
    assert report.to_dict()["rules"] == {
        "require_name": None,
        "allow_shared": False,
        "strict": False,
        "devices_per_host": 4,
    }


def test_ranks_that_see_a_card_each_are_counted_together():
    def change(host, record):
        record["visible"] = [record["device"]]
        record["masks"] = {"CUDA_VISIBLE_DEVICES": "0"}

    assert cluster(2, change, devices_per_host=2).findings == []


@pytest.mark.parametrize(
    ("odd", "by_default", "if_counted"),
    [
        ([card(4, "A100")], [], ["unexpected_device", "mixed_hardware"]),
        ([OSError("fell off the bus")], ["query_failed"], ["query_failed"]),
        ([], [], ["missing_device"]),
        ([card(4)], [], []),
    ],
)
def test_one_process_judges_every_card_of_its_host(odd, by_default, if_counted):
    offer(card(1), card(2), card(3), *odd)
    assert [f.kind for f in accel.audit(device=0, require_name="H100").findings] == by_default
    report = accel.audit(require_name="H100", devices_per_host=4)
    assert ([f.kind for f in report.findings], report.suspect_nodes) == (if_counted, ())
    assert re.search(r"node-a \(rank 0\): [34] x H100", str(report))
    assert "Error: OSError" not in str(report)


NAME = {"require_name": "H100"}


def test_a_node_name_that_was_inherited_or_is_not_unique():
    def inherited(host, record):
        on([3], FAILED)(host, record)
        record["node"] = "gpu001"

    def namesakes(host, record):
        on([3], FAILED)(host, record)
        record["node"] = record["host"] = "localhost"

    assert cluster(3, inherited).suspect_nodes == ("gpu003.cluster.test",)
    assert cluster(3, namesakes).suspect_nodes == ()


@pytest.mark.parametrize(
    ("hosts", "absent", "named"),
    [
        ("aabbcc", [2, 3], ("node-b",)),
        ("aabbcc", [0, 1], ("node-a",)),
        ("abcabc", [2], ("node-c",)),
        ("ccaabb", [2, 3, 4], ("node-a", "node-b")),
        ("aabbdd", [2], ()),  # The names are not Slurm's.
    ],
)
def test_a_silent_rank_is_found_in_any_layout_and_makes_no_suspect(hosts, absent, named):
    offer(*map(card, range(1, 7)))
    step = {"NUM_TASKS": 6, "NODELIST": "node-a,node-b,node-c", "TASKS_PER_NODE": "2(x3)"}
    os.environ.update(environment({f"SLURM_STEP_{name}": value for name, value in step.items()}))
    os.environ["SLURM_PROCID"] = "0"
    report = job(range(6), hosts=hosts, absent=absent, timeout=1)[0]
    assert (report.findings[0].hosts, report.suspect_nodes) == (named, ())


@pytest.mark.parametrize(
    ("variables", "node", "job_id"),
    [
        ({}, "node-a", None),
        ({"NODE_NAME": "k8s-7", "TORCHELASTIC_RUN_ID": "none"}, "k8s-7", None),
        ({"NODE_NAME": "k8s-7", "SLURMD_NODENAME": "gpu02", "SLURM_JOB_ID": 41}, "gpu02", "41"),
        ({"TORCHELASTIC_RUN_ID": "none", "SLURM_JOB_ID": 41, "SLURM_STEP_ID": 2}, "node-a", "41.2"),
        ({"TORCHELASTIC_RUN_ID": "run-9"}, "node-a", "run-9"),
    ],
)
def test_the_names_of_the_node_and_the_job(variables, node, job_id):
    offer(card(1))
    alone = {"RANK": 0, "WORLD_SIZE": 1} if "TORCHELASTIC_RUN_ID" in variables else {}
    os.environ.update(environment(variables | alone))
    report = accel.audit()
    assert (report.records[0]["node"], report.job_id) == (node, job_id)


def test_512_ranks_still_give_the_hosts_and_the_reason():
    odd = cards_become(name="NVIDIA A100-SXM4-80GB")
    change = on([9, 12, 30, 31, 44, 58], odd)
    report = cluster(64, change, ranks=8, cards=8, require_name="H100")
    assert_expected_inline(
        str(report),
        """\
Hardware audit of 512 ranks: 1 error, 1 warning
  gpu[001-008,010-011,013-029,032-043,045-057,059-064]: 8 x H100
  gpu[009,012,030-031,044,058]: 8 x NVIDIA A100-SXM4-80GB
error unexpected_device: NVIDIA A100-SXM4-80GB on ranks 64-71,88-95,232-247,344-351,... (48 in all)
  (gpu[009,012,030-031,044,058]) does not match the required name 'H100'.
warning mixed_hardware: NVIDIA A100-SXM4-80GB on ranks 64-71,88-95,232-247,344-351,... (48 in all)
  (gpu[009,012,030-031,044,058]), against H100 on 464 of 512 ranks: the slowest sets the pace.""",
    )


def test_long_names_that_form_no_range_are_all_shown():
    def name(host):
        return f"ip-10-{host}-17-201.us-west-2.compute.internal"

    def change(host, record):
        on(range(3, 9), FAILED)(host, record)
        record["node"] = name(host)

    summary = str(cluster(8, change))
    assert [host for host in range(3, 9) if name(host) not in summary] == []


def kinds(later, earlier):
    return [(c.kind, c.nodes, c.before, c.after) for c in later.diff(earlier)]


def dealt_anew(host, record):
    record["device"] = record["visible"][3 - record["rank"] % 2]
    record.update(machine_id=f"rebooted {host}", pid=1)


def test_a_replaced_host_and_a_swapped_card_are_two_changes():
    def today(host, record):
        dealt_anew(host, record)
        if host == 2:
            record["visible"][1].update(as_json(card(999, pci="0000:41:00.0"), 1))

    earlier, later = cluster(3), cluster([9, 2, 1], today)
    ids = card(2 * 8 + 1).vendor_id, card(999).vendor_id
    assert kinds(later, earlier) == [
        ("host_replaced", ("gpu003", "gpu009"), "gpu003", "gpu009"),
        ("card_replaced", ("gpu002",), *ids),
    ]
    assert all(isinstance(change, accel.Change) for change in later.diff(earlier))
    assert cluster([3, 1, 2], dealt_anew).diff(earlier) == []


@pytest.mark.parametrize(
    ("change", "kind", "before", "after"),
    [
        (cards_become(name="H200"), "model", "H100", "H200"),
        (cards_become(total_memory=40 * 2**30), "memory", "80 GiB", "40 GiB"),
        ({"torch_version": "2.17"}, "torch", "2.16", "2.17"),
        ({"driver_version": "CUDA 13.4"}, "driver", "595 for CUDA 13.2", "CUDA 13.4"),
        ({"nccl_version": "2.27.7"}, "nccl", "2.32.3", "2.27.7"),
        (cards_become(total_memory=79 * 2**30), None, None, None),
        ({"driver_version": "CUDA 13.2", "nccl_version": None}, None, None, None),
    ],
)
def test_changes_on_an_old_host_and_on_a_new_one(change, kind, before, after):
    found = kinds(cluster(3, on([2, 3], change)), cluster(2))
    assert found[:2] == [("world_size", (), "4", "6"), ("host_added", ("gpu003",), None, "gpu003")]
    assert found[2:] == [(kind, ("gpu002", "gpu003"), before, after)] * bool(kind)


def as_release_0_2_wrote(report):
    document = json.loads(report.to_json())
    template = json.loads((ROOT / "test/data/f5d0cd4/audit.json").read_text())
    document["records"] = [{k: r[k] for k in template["records"][0]} for r in document["records"]]
    return accel.AuditReport.from_dict({k: v for k, v in document.items() if k in template})


def test_a_lost_card_and_what_an_older_file_cannot_know():
    whole, short = cluster(2), cluster(2, on([2], lose_a_card))
    lost = card(2 * 8 + 3).vendor_id
    assert kinds(short, whole) == [("card_lost", ("gpu002",), lost, None)]
    assert kinds(whole, short) == [("card_added", ("gpu002",), None, lost)]
    assert [change.kind for change in cluster(2, on([2], FAILED)).diff(whole)] == ["card_lost"] * 4
    assert cluster(2, on([2], lose_a_card, {"visible_error": "TimeoutError"})).diff(whole) == []
    replaced = kinds(cluster([1, 9], on([9], lose_a_card)), whole)
    assert replaced[1:] == [("card_count", ("gpu009",), "4 cards", "3 cards")]
    assert cluster(2, on([2], {"node": "gpu002.other", "host": "gpu002.other"})).diff(whole) == []
    old = as_release_0_2_wrote(cluster(2, dealt_anew))
    assert (whole.diff(old), old.diff(whole), as_release_0_2_wrote(whole).diff(old)) == ([], [], [])
    assert kinds(short, old) == [("card_lost", ("gpu002",), lost, None)]


def test_an_older_file_has_no_suspects_and_shows_its_hosts():
    old = as_release_0_2_wrote(cluster(3, on([1, 3], cards_become(name="A100")), **NAME))
    assert old.suspect_nodes == ()
    assert "gpu[001,003].cluster.test (ranks 0-1,4-5): 2 x A100" in str(old)


def test_a_pod_that_has_moved_is_another_host():
    def pod(host, record):
        record["node"] = record["host"] = "train-0"

    moved = cluster([2], pod).diff(cluster([1], pod))
    assert [(change.kind, change.nodes) for change in moved] == [("host_replaced", ("train-0",))]


def test_a_report_is_not_changed_through_its_dict():
    report = cluster(2, on([2], FAILED))
    before, document = report.to_json(), report.to_dict()
    for part in (document["records"][0]["device"], document["hosts"][0]["cards"]):
        part.clear()
    for name in ("records", "rules", "suspect_reasons"):
        document[name].clear()
    assert report.to_json() == before


def test_cards_without_ids_are_compared_by_name():
    def audit(*names):
        with accel.testing.fake_devices(names):
            return accel.audit()

    earlier = audit("A", "B", "B")
    assert audit("B", "B", "A").diff(earlier) == []
    assert [change.kind for change in audit("B", "C").diff(earlier)] == ["card_lost", "model"]


def test_what_cannot_be_compared():
    report = accel.audit(device="cpu")
    with pytest.raises(TypeError, match="must be an AuditReport, not dict"):
        report.diff(report.to_dict())
    with pytest.raises(ValueError, match="the earlier report has no records"):
        report.diff(dataclasses.replace(report, records=[]))


def test_the_recipe_for_resuming(tmp_path):
    (recipe,) = code_blocks("operating.md")
    offer(card(1))
    torch.save({"audit": accel.audit()}, tmp_path / "checkpoint.pt")
    offer(card(1, "H200"))
    checkpoint, printed = torch.load(tmp_path / "checkpoint.pt"), []
    for _ in range(2):
        exec(recipe, {"accel": accel, "checkpoint": checkpoint, "print": printed.append})
    assert printed == ["since the checkpoint, H100 became H200 on node-a"]
