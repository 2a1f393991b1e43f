"""Finds this process's place in the job, and the job's store."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import os
import socket
import time
from collections.abc import Iterator

import torch.distributed as dist

from .._torch_private import default_store
from .deadline import Deadline

# Set in a store that rank 0 has opened for the audit alone.
_WILL_CLOSE = "torch_accel_ext/audit/will_close"


@dataclasses.dataclass(frozen=True)
class Job:
    """A rank's place, and its store: one that exists, or one at an address."""

    rank: int
    world_size: int
    store: dist.Store | None = None
    address: tuple[str, int] | None = None
    is_hosted_by_rank_0: bool = False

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
        store = dist.TCPStore(
            *self.address,
            is_master=is_host,
            timeout=datetime.timedelta(seconds=max(deadline.left(), 1)),
            wait_for_workers=False,
            multi_tenant=True,
            use_libuv=os.environ.get("USE_LIBUV", "1") == "1",  # As init_process_group does.
        )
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
    """What was passed, else the default process group, else torchrun's environment."""
    if store is not None and not isinstance(store, dist.Store):
        raise TypeError(f"store must be a torch.distributed.Store, not {type(store).__name__}")
    if dist.is_available() and dist.is_initialized():
        store = default_store() if store is None else store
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
        return Job(rank, world_size, store)

    host, port = os.environ.get("MASTER_ADDR"), _number("master_port", None)
    if not host or port is None or not 0 < port < 2**16:
        raise ValueError(
            f"a job of {world_size} ranks needs a store: pass one, call init_process_group "
            "first, or set MASTER_ADDR and a valid MASTER_PORT, as torchrun does"
        )
    by_rank_0 = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    return Job(rank, world_size, None, (host, port), by_rank_0)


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
