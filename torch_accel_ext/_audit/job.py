"""Finds this process's place in the job, and the job's store."""

from __future__ import annotations

import dataclasses
import datetime
import os
import socket
import time
from collections.abc import Callable

import torch.distributed as dist

from .deadline import Deadline

# A store that rank 0 hosts lasts for the process. A rank that is ahead may already have
# connected to it for the next audit, or for init_process_group, which shares it.
_hosted: dict[tuple[int, int], dist.Store] = {}


@dataclasses.dataclass(frozen=True)
class Job:
    rank: int
    world_size: int
    connect: Callable[[Deadline], dist.Store] | None = None  # None in a lone process.
    store_name: str = "the store"
    is_hosted_by_rank_0: bool = False


def locate(store: dist.Store | None, rank: int | None, world_size: int | None) -> Job:
    """What was passed, else the default process group, else torchrun's environment."""
    if store is not None and not isinstance(store, dist.Store):
        raise TypeError(f"store must be a torch.distributed.Store, not {type(store).__name__}")
    if dist.is_available() and dist.is_initialized():
        store = dist.distributed_c10d._get_default_store() if store is None else store
        rank = dist.get_rank() if rank is None else rank
        world_size = dist.get_world_size() if world_size is None else world_size
    rank = _number("rank", rank)
    world_size = _number("world_size", world_size)
    if (store is None and not rank and world_size is None) or (world_size == 1 and not rank):
        return Job(0, 1)
    if rank is None or world_size is None:
        raise ValueError("pass both rank and world_size, or set RANK and WORLD_SIZE")
    if not 0 <= rank < world_size:
        raise ValueError(f"rank {rank} is not in a job with world_size {world_size}")
    if store is not None:
        return Job(rank, world_size, lambda deadline: store)

    host, port = os.environ.get("MASTER_ADDR"), _number("master_port", None)
    if not host or port is None or not 0 < port < 2**16:
        raise ValueError(
            f"a job of {world_size} ranks needs a store: pass one, call init_process_group "
            "first, or set MASTER_ADDR and a valid MASTER_PORT, as torchrun does"
        )
    by_rank_0 = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    reach = _host if by_rank_0 and rank == 0 else _connect
    name = f"the store at {host}:{port}" + (", which rank 0 hosts," if by_rank_0 else "")
    return Job(rank, world_size, lambda deadline: reach(host, port, deadline), name, by_rank_0)


def _number(name: str, given: int | None) -> int | None:
    if given is not None:
        if isinstance(given, bool) or not isinstance(given, int):
            raise TypeError(f"{name} must be an int, not {given!r}")
        return given
    text = os.environ.get(name.upper())
    try:
        return int(text) if text else None
    except ValueError:
        raise ValueError(f"{name.upper()} must be a whole number, not {text!r}") from None


def _host(host: str, port: int, deadline: Deadline) -> dist.Store:
    key = os.getpid(), port
    if key not in _hosted:
        _hosted[key] = dist.TCPStore(
            host,
            port,
            is_master=True,
            timeout=datetime.timedelta(seconds=deadline.left()),
            wait_for_workers=False,
            multi_tenant=True,
            use_libuv=os.environ.get("USE_LIBUV", "1") == "1",  # As init_process_group does.
        )
    return _hosted[key]


def _connect(host: str, port: int, deadline: Deadline) -> dist.Store:
    # TCPStore's own retries overshoot their timeout and fill stderr, so knock first.
    while True:
        try:
            socket.create_connection((host, port), deadline.closing / 2).close()
            break
        except OSError:
            if time.monotonic() >= deadline.cutoff:
                raise
            deadline.sleep(0.05)
    timeout = datetime.timedelta(seconds=max(deadline.left(), 1))
    return dist.TCPStore(host, port, timeout=timeout, wait_for_workers=False)
