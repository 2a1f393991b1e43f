"""Finds this process's place in the job, and the job's store."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import inspect
import os
import socket
import time
import zlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from .._properties import fits
from .._torch_private import default_store
from . import launchers
from .deadline import Deadline

# Set in a store that rank 0 has opened for the audit alone.
_WILL_CLOSE = "torch_accel_ext/audit/will_close"
# Below torchrun's 29500, Kubernetes' node ports and the ports that Linux hands out.
_PORTS = range(12000, 29000)


@dataclasses.dataclass(frozen=True)
class Job:
    """A rank's place, and its store: one that exists, or one at an address."""

    rank: int
    world_size: int
    place: launchers.Place | None
    store: dist.Store | None = None
    address: tuple[str, int] | None = None
    is_hosted_by_rank_0: bool = False
    # Whether the store is torchrun's, and so outlives rank 0.
    is_torchruns: bool = False
    # Keeps this job's keys apart from those of another that has the same port.
    prefix: str | None = None

    @property
    def connects_to_rank_0(self) -> bool:
        return self.is_hosted_by_rank_0 and self.rank != 0

    @property
    def store_name(self) -> str:
        place = " at {}:{}".format(*self.address) if self.address else ""
        return f"the store{place}" + (", which rank 0 hosts," if self.is_hosted_by_rank_0 else "")

    def connect(self, deadline: Deadline) -> dist.Store:
        """A store that rank 0 opens here closes with its last reference.

        It must not stay: a process group would share it, and leave keys there that break the next.
        """
        if self.store is not None:
            return self.store
        assert self.address is not None
        is_host = self.is_hosted_by_rank_0 and self.rank == 0
        # TCPStore's own retries overshoot their timeout and fill stderr, so try the port first.
        while (refusal := self._try_connect(deadline)) and not is_host:
            if time.monotonic() >= deadline.cutoff:
                raise refusal
            deadline.sleep(0.05)
        options: dict[str, Any] = {
            "timeout": datetime.timedelta(seconds=max(deadline.left(), 1)),
            "wait_for_workers": False,
            "multi_tenant": True,
            "use_libuv": os.environ.get("USE_LIBUV", "1") == "1",  # As init_process_group does.
        }
        store: dist.Store
        try:
            store = dist.TCPStore(*self.address, is_master=is_host, **options)
        except RuntimeError:
            if refusal or not is_host:
                raise
            # The port is another job's audit's, or that of a process which claims rank 0 too.
            store = dist.TCPStore(*self.address, **options)
        store = dist.PrefixStore(self.prefix, store) if self.prefix else store
        if refusal:
            store.set(_WILL_CLOSE, ".")
        return store

    def _try_connect(self, deadline: Deadline) -> OSError | None:
        assert self.address is not None
        try:
            socket.create_connection(self.address, deadline.closing / 2).close()
        except OSError as error:
            return error.with_traceback(None)
        return None

    @contextlib.contextmanager
    def wait_for_store_to_close(self, store: dist.Store, deadline: Deadline) -> Iterator[None]:
        """After the body, wait for a store that is about to close.

        Otherwise an init_process_group right after the audit could still connect to it.
        """
        if self.address and self.connects_to_rank_0 and store.check([_WILL_CLOSE]):
            with socket.create_connection(self.address, max(deadline.left(), 0.01)) as watch:
                yield
                watch.recv(1)
        else:
            yield


def locate(store: dist.Store | None, rank: int | None, world_size: int | None) -> Job:
    """What was passed, else the default process group, else what the launcher says."""
    if store is not None and not isinstance(store, dist.Store):
        raise TypeError(f"store must be a torch.distributed.Store, not {type(store).__name__}")
    for name, given in (("rank", rank), ("world_size", world_size)):
        if not (given is None or fits(given, int)):
            raise TypeError(f"{name} must be an int, not {given!r}")
    if dist.is_available() and dist.is_initialized():
        store = default_store() if store is None else store
        rank = dist.get_rank() if rank is None else rank
        world_size = dist.get_world_size() if world_size is None else world_size
    place = None
    try:
        place = launchers.find()
    except ValueError:
        if rank is None or world_size is None:
            raise
    if place and rank is None and world_size is None:
        rank, world_size = place.rank, place.size
    # What was passed in part goes with RANK or WORLD_SIZE, which a program's own spawner may set.
    rank = launchers.number("RANK") if rank is None else rank
    # A batch script often exports WORLD_SIZE for the steps that it will start.
    if world_size is None and (rank is not None or "SLURM_JOB_ID" not in os.environ):
        world_size = launchers.number("WORLD_SIZE")
    if place:
        rank = place.rank if rank is None else rank
        world_size = place.size if world_size is None else world_size
    if (store is None and not rank and world_size is None) or (world_size == 1 and not rank):
        return Job(0, 1, place)
    if rank is None or world_size is None:
        raise ValueError("pass both rank and world_size, or set RANK and WORLD_SIZE")
    if not 0 <= rank < world_size:
        raise ValueError(f"rank {rank} is not in a job with world_size {world_size}")
    if place and (place.rank, place.size) != (rank, world_size):
        place = place._replace(first_host=None, size=0)  # Its layout is not that of this group.
    if store is not None:
        _check_methods(store)
        return Job(rank, world_size, place, store)
    # With RANK, the ranks may be of several launches, and of release 0.1.
    prefix = place.job_id if place and place.size and "RANK" not in os.environ else None
    if place and place.is_id_a_guess and os.environ.get("MASTER_PORT"):
        prefix = None
    is_torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    address = _address(place, world_size)
    return Job(rank, world_size, place, None, address, not is_torchruns, is_torchruns, prefix)


def _address(place: launchers.Place | None, world_size: int) -> tuple[str, int]:
    host, port = os.environ.get("MASTER_ADDR", "").strip(), launchers.number("MASTER_PORT")
    if not host and place and place.first_host:
        host = place.first_host
        try:
            socket.getaddrinfo(host, None)
        except socket.gaierror as error:
            raise ValueError(
                f"rank 0's node {host!r} has no address here ({error.strerror}): set MASTER_ADDR"
            ) from None
    if port is None and place and place.job_id and place.launcher != "torchrun":
        port = _PORTS[zlib.crc32(os.fsencode(place.job_id)) % len(_PORTS)]
    if not host or port is None or not 0 < port < 2**16:
        raise ValueError(
            f"a job of {world_size} ranks needs a store, and the launcher does not say where: on "
            "every rank, set MASTER_ADDR to the host of rank 0 and MASTER_PORT to a free port there"
        )
    return host, port


def _check_methods(store: dist.Store) -> None:
    """A store written in Python may lack some, and torch would then fail an internal assertion."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    classes = type(store).__mro__[: type(store).__mro__.index(dist.Store)]
    constructors = [vars(kind).get("__init__") for kind in classes]
    if all(
        found is None or inspect.isfunction(found) for found in constructors
    ):  # No class is C++.
        needed = ("set", "get", "check", "compare_set")
        if lacking := [name for name in needed if not any(name in vars(k) for k in classes)]:
            raise TypeError(
                f"the audit cannot use this {type(store).__name__}, which has no "
                f"{' and no '.join(lacking)}: pass a TCPStore or a FileStore"
            )
