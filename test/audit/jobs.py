"""Jobs whose ranks are threads, on a plug-in whose cards the test chooses."""

import json
import socket
import threading
import time
import uuid
from pathlib import Path

import torch
import torch.distributed as dist

import torch_accel_ext as accel
from helpers import add_plugin, in_threads

PCI = "0000:2a:00.0"
# Its `host` and `machine` are those of the rank that this thread plays.
this_thread = threading.local()


def card(number=None, name="H100", prefix="GPU-", pci=None, **more):
    identity = None if number is None else uuid.UUID(int=number)
    vendor_id = f"{prefix}{identity}" if identity else None
    return accel.DeviceProperties(torch.device("cpu"), name, identity, vendor_id, pci, **more)


def offer(*devices):
    def describe(index):
        if isinstance(devices[index], Exception):
            raise devices[index]
        return devices[index]

    if not hasattr(torch, "npu"):
        add_plugin("npu")
        socket.gethostname = lambda: getattr(this_thread, "host", "node-a")
        read = Path.read_text
        Path.read_text = lambda path, *given, **named: (
            getattr(this_thread, "machine", "a")
            if path.name == "boot_id"
            else read(path, *given, **named)
        )
    accel.register_backend("npu", describe, count=devices.__len__)


def job(
    devices, *, store=None, hosts=None, machines=None, delays=(), absent=(), timeouts=(), **options
):
    """The report of each rank that takes part. Rank r describes devices[r]."""
    store = store or dist.HashStore()
    delays = dict(delays)

    def rank(index):
        if index in absent:
            return None
        this_thread.host = f"node-{hosts[index]}" if hosts else "node-a"
        this_thread.machine = (machines or hosts or "a" * len(devices))[index]
        time.sleep(delays.get(index, 0))
        own = {**options, "timeout": timeouts[index]} if timeouts else options
        return accel.audit(
            device=devices[index], store=store, rank=index, world_size=len(devices), **own
        )

    reports = [report for report in in_threads(rank, len(devices)) if report]
    assert all(report == reports[0] and str(report) == str(reports[0]) for report in reports)
    return reports


def made_up(size, change, **options):
    """Rank 0's report on a job in which each rank has one card of its own.

    The store calls `change(rank, record)` on each record. It may return what to store instead.
    """

    class Changing(dist.HashStore):
        def set(self, key, value):
            if value.startswith("{"):
                record = json.loads(value)
                record["device"] = as_json(card(record["rank"] + 1))
                record["visible"] = [record["device"]]
                value = change(record["rank"], record) or json.dumps(record)
            super().set(key, value)

    offer(card(1))
    return job([0] * size, store=Changing(), **options)[0]


def cluster(hosts, change=lambda host, record: None, ranks=2, cards=4, **options):
    """Rank 0's report on hosts gpu001 and up, or on those with the given numbers."""
    numbers = range(1, hosts + 1) if isinstance(hosts, int) else hosts

    def on_its_host(rank, record):
        host = numbers[rank // ranks]
        record["visible"] = [
            as_json(card(8 * host + i, pci=f"0000:4{i}:00.0", total_memory=80 * 2**30), i)
            for i in range(cards)
        ]
        record.update(device=record["visible"][rank % ranks], masks={}, machine_id=f"boot {host}")
        record.update(node=f"gpu{host:03}", host=f"gpu{host:03}.cluster.test")
        record.update(torch_version="2.16", runtime_version=None, nccl_version="2.32.3")
        record["driver_version"] = "595 for CUDA 13.2"
        change(host, record)

    return made_up(len(numbers) * ranks, on_its_host, **options)


def as_json(properties, index=0):
    return {**properties.to_dict(), "device": f"npu:{index}"}


def verdict(report):
    return [(finding.kind, finding.severity, list(finding.ranks)) for finding in report.findings]
