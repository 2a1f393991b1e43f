"""Times the audit of large jobs through a real TCPStore on loopback, and checks the targets."""

import concurrent.futures
import json
import multiprocessing
import resource
import statistics
import sys
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from tabulate import tabulate

import torch_accel_ext as accel
from torch_accel_ext._audit.exchange import key

SIZES = (1_000, 10_000, 30_000, 100_000)
LIVE_CLIENTS, CLIENT_PROCESSES = 1_000, 4
REPEATS = 5


def gpu(rank: int) -> accel.DeviceProperties:
    identity = uuid.UUID(int=rank + 1)
    name = "NVIDIA A100-SXM4-40GB" if rank % 997 == 1 else "NVIDIA H100 80GB HBM3"
    where = (
        torch.device("cuda", rank % 8),
        name,
        identity,
        f"GPU-{identity}",
        f"0000:{rank % 8:02x}:00.0",
    )
    sizes: tuple[Any, ...] = 132, 32, 227 * 2**10, 50 * 2**20, False
    return accel.DeviceProperties(*where, 80 * 2**30, "sm_90", "nvidia", (9, 0), *sizes)


def enter_ranks(store: dist.Store, records: Sequence[str | bytes]) -> None:
    """Write to a new store what ranks 1 and up would, once rank 0 has opened its round."""
    ranks = range(1, len(records) + 1)
    size = len(ranks) + 1
    for rank, record in zip(ranks, records, strict=True):
        store.set(key(size, "record", rank), record)  # type: ignore[arg-type]
    store.set(key(size, 1, "arrivals"), "".join(f"{r},{r}@node{r // 8}@1@0," for r in ranks))
    store.set(key(size, 1, "read"), "".join(f"{rank}," for rank in ranks))


def judge_stored(port: int, size: int) -> tuple[float, float, float]:
    """Seconds for rank 0's audit, MiB of growth in peak memory, and seconds to fetch and parse."""
    store = dist.TCPStore("127.0.0.1", port)
    with accel.testing.fake_devices([gpu(0)]):
        accel.audit()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        began = time.perf_counter()
        report = accel.audit(store=store, rank=0, world_size=size)
        seconds = time.perf_counter() - began
    mib = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) / 1024
    assert (len(report.records), [f.kind for f in report.findings]) == (size, ["mixed_hardware"])
    del report
    keys = [key(size, "record", rank) for rank in range(size)]
    began = time.perf_counter()
    parsed = [
        json.loads(v) for at in range(0, size, 256) for v in store.multi_get(keys[at : at + 256])
    ]
    assert len(parsed) == size
    return seconds, mib, time.perf_counter() - began


def stored_records() -> tuple[str, bool]:
    # A forked child's peak memory starts afresh, and the fork server is a small, clean parent.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    with accel.testing.fake_devices([gpu(0)]):
        (own,) = accel.audit().records
    rows = []
    for size in SIZES:
        records = [
            json.dumps({**own, "rank": r, "host": f"node{r // 8}", "device": gpu(r).to_dict()})
            for r in range(1, size)
        ]
        runs = []
        for _ in range(REPEATS):
            store = dist.TCPStore("127.0.0.1", 0, is_master=True)
            enter_ranks(store, records)
            store.num_keys()  # Returns once the server has taken in all of the above.
            with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
                runs.append(pool.submit(judge_stored, store.port, size).result())
        seconds, mib, fetching = map(statistics.median, zip(*runs, strict=True))
        rows.append(
            [size, seconds, fetching, seconds / fetching, seconds / size * 1e6, mib / size * 1024]
        )
    headers = ["ranks", "audit, s", "fetch and parse, s", "ratio", "µs a rank", "KiB a rank"]
    formats = "", ".2f", ".2f", ".1f", ".0f", ".1f"
    return tabulate(rows, headers, "github", intfmt=",", floatfmt=formats), rows[1][3] <= 2


def barrier(store: dist.Store, rank: int) -> None:
    if store.add("arrived", 1) == LIVE_CLIENTS:
        store.set("done", ".")
    store.wait(["done"])


def audit(store: dist.Store, rank: int) -> None:
    report = accel.audit(
        device=rank % 8, store=store, rank=rank, world_size=LIVE_CLIENTS, allow_shared=True
    )
    assert report.ok, report


def run_clients(
    port: int, ranks: range, work: Callable[[dist.Store, int], None], start: Any
) -> list[float]:
    """A thread and a connection for each rank. Returns when all began, were connected and ended."""
    connected = threading.Barrier(len(ranks), start.wait)

    def client(rank: int) -> tuple[float, float]:
        store = dist.TCPStore("127.0.0.1", port)
        connected.wait()
        ready = time.monotonic()
        work(store, rank)
        return ready, time.monotonic()

    with accel.testing.fake_devices(map(gpu, range(2, 10))):
        for index in range(8):
            accel.audit(device=index)
        start.wait()
        began = time.monotonic()
        with concurrent.futures.ThreadPoolExecutor(len(ranks)) as pool:
            ready, ended = zip(*pool.map(client, ranks), strict=True)
    return [began, min(ready), max(ended)]


def live_clients() -> tuple[str, bool]:
    context = multiprocessing.get_context("forkserver")
    seconds: dict[object, list[tuple[float, float]]] = {barrier: [], audit: []}
    with context.Manager() as manager, context.Pool(CLIENT_PROCESSES) as pool:
        for work in [barrier, audit] * REPEATS:
            store, start = (
                dist.TCPStore("127.0.0.1", 0, is_master=True),
                manager.Barrier(CLIENT_PROCESSES),
            )
            shares = [
                range(first, LIVE_CLIENTS, CLIENT_PROCESSES) for first in range(CLIENT_PROCESSES)
            ]
            times = pool.starmap(
                run_clients, [(store.port, ranks, work, start) for ranks in shares], 1
            )
            began, ready, ended = zip(*times, strict=True)
            seconds[work].append((max(ended) - min(began), max(ended) - min(ready)))
    theirs, ours = ([*map(statistics.median, zip(*runs, strict=True))] for runs in seconds.values())
    labels = "with connecting", "once connected"
    rows = [[label, a, b, a / b] for label, a, b in zip(labels, ours, theirs, strict=True)]
    headers = [f"{LIVE_CLIENTS:,} live clients", "audit, s", "barrier, s", "ratio"]
    return tabulate(rows, headers, "github", floatfmt=("", ".2f", ".2f", ".1f")), ours[
        0
    ] <= 3 * theirs[0]


def requests_a_second(world_size: int, seconds: float) -> float:
    """The load of a job whose ranks all wait as one does, over that time once it has entered."""
    moments = []

    def counted(name: str) -> Callable[..., object]:
        def method(self: dist.Store, *arguments: object) -> object:
            moments.append(time.monotonic())
            return getattr(dist.HashStore, name)(self, *arguments)

        return method

    names = "set get add check wait append compare_set multi_get".split()  # noqa: SIM905
    store = type("Counting", (dist.HashStore,), {name: counted(name) for name in names})()
    options = {
        "device": "cpu",
        "store": store,
        "rank": 1,
        "world_size": world_size,
        "timeout": 10 * seconds,
    }
    threading.Thread(target=accel.audit, kwargs=options, daemon=True).start()
    time.sleep(0.5)
    entered = len(moments)
    time.sleep(seconds)
    assert len(moments) > entered > 0
    return (len(moments) - entered) / seconds * world_size


def main() -> int:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print(f"torch {torch.__version__}, {accel.get_device_name('cpu')}, median of {REPEATS}\n")
    results = [stored_records(), live_clients()]
    load = requests_a_second(100_000, 100)
    results.append((f"100,000 waiting ranks: {load:,.0f} requests a second", load < 25_000))
    for text, is_met in results:
        print(f"{text}\ntarget {'met' if is_met else 'MISSED'}\n")
    return 0 if all(is_met for _, is_met in results) else 1


if __name__ == "__main__":
    sys.exit(main())
