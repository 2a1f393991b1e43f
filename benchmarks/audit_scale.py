"""Times rank 0's whole audit() call for large jobs, through a real TCPStore on loopback.

The other ranks are not processes: their records are put into the store beforehand.
"""

import concurrent.futures
import json
import multiprocessing
import resource
import statistics
import time
import uuid
from collections.abc import Sequence

import torch
import torch.distributed as dist
from tabulate import tabulate

import torch_accel_ext as accel
from torch_accel_ext._audit.exchange import key

SIZES = (1_000, 10_000, 30_000, 100_000)
REPEATS = 3


def enter_ranks(store: dist.Store, records: Sequence[str | bytes]) -> None:
    """Write to a new store what ranks 1 and up would, once rank 0 has opened its round."""
    size = len(records) + 1
    for rank, record in enumerate(records, 1):
        store.set(key(size, "record", rank), record)  # type: ignore[arg-type]
    for name in ("arrivals", "read"):
        store.set(key(size, 1, name), "".join(f"{rank}," for rank in range(1, size)))


def gpu(rank: int) -> accel.DeviceProperties:
    identity = uuid.UUID(int=rank + 1)
    return accel.DeviceProperties(
        torch.device("cuda", rank % 8),
        "NVIDIA A100-SXM4-40GB" if rank % 997 == 1 else "NVIDIA H100 80GB HBM3",
        identity,
        f"GPU-{identity}",
        f"0000:{rank % 8:02x}:00.0",
        80 * 2**30,
        "sm_90",
    )


def measure(port: int, size: int) -> tuple[float, float]:
    """Seconds, and MiB of growth in peak memory, in a process that does nothing else."""
    accel.testing.simulate([gpu(0)])
    store = dist.TCPStore("127.0.0.1", port)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    began = time.perf_counter()
    report = accel.audit(store=store, rank=0, world_size=size)
    seconds = time.perf_counter() - began
    assert len(report.records) == size
    assert [finding.kind for finding in report.findings] == ["mixed_hardware"]
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) / 1024


def main() -> None:
    # A forked child's peak memory starts afresh, and the fork server is a small, clean parent.
    context = multiprocessing.get_context("forkserver")
    accel.testing.simulate([gpu(0)])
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
                runs.append(pool.submit(measure, store.port, size).result())
        seconds, mib = map(statistics.median, zip(*runs, strict=True))
        rows.append([size, seconds, seconds / size * 1e6, mib, mib / size * 1024])
    print(f"torch {torch.__version__}, {accel.get_device_name('cpu')}, median of {REPEATS}\n")
    headers = ["ranks", "seconds", "µs a rank", "MiB", "KiB a rank"]
    print(tabulate(rows, headers, "github", intfmt=",", floatfmt=("", ".2f", ".0f", ".0f", ".1f")))


if __name__ == "__main__":
    main()
