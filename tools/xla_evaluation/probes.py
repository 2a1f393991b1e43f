"""The rows of the evaluation. Each raises if PyTorch fails, and may return a remark."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset


def accelerator() -> str:
    return f"`{torch.accelerator.current_accelerator()}`"


def is_available() -> str:
    return f"`{torch.accelerator.is_available()}`"


def _backward(leaf_device: str, device: str) -> None:
    weight = torch.tensor([1.0, 2.0]).to(leaf_device).requires_grad_()
    moved = weight.to(device)
    (moved * moved).sum().backward()
    assert weight.grad is not None
    assert weight.grad.cpu().tolist() == [2.0, 4.0]


def backward() -> None:
    _backward("xla:0", "xla:0")


def backward_across_devices() -> None:
    _backward("cpu", "xla:0")
    _backward("xla:0", "xla:1")


def optimizer_step() -> None:
    """Adam, since SGD does not ask the accelerator whether a graph is being captured."""
    weight = torch.tensor([1.0, 2.0]).to("xla:0").requires_grad_()
    weight.grad = torch.tensor([1.0, -1.0]).to("xla:0")
    torch.optim.Adam([weight], lr=0.5).step()
    torch.testing.assert_close(weight.detach().cpu(), torch.tensor([0.5, 2.5]))


def pinned_memory() -> str | None:
    [[batch]] = DataLoader(TensorDataset(torch.ones(2)), batch_size=2, pin_memory=True)
    return None if batch.is_pinned() else "not pinned"


def non_blocking_copy() -> None:
    assert torch.ones(2).to("xla:0").to("cpu", non_blocking=True).tolist() == [1.0, 1.0]


def streams_and_events() -> None:
    stream, event = torch.Stream(torch.device("xla:0")), torch.Event("xla")
    event.record(stream)
    stream.synchronize()
    assert event.query()


def compiled() -> None:
    double = torch.compile(lambda x: x * 2, backend="eager", fullgraph=True)
    assert double(torch.ones(2).to("xla:0")).cpu().tolist() == [2.0, 2.0]


def process_group() -> None:
    dist.init_process_group(store=torch._C._distributed_c10d.HashStore(), rank=0, world_size=1)
    dist.barrier()
    dist.destroy_process_group()


def fork_rng() -> None:
    with torch.random.fork_rng():
        first = torch.rand(2)
    assert torch.equal(first, torch.rand(2))


PROBES: dict[str, Callable[[], str | None]] = {
    "`current_accelerator()`": accelerator,
    "`is_available()`": is_available,
    "backward": backward,
    "backward across devices": backward_across_devices,
    "optimizer step": optimizer_step,
    "pinned memory": pinned_memory,
    "non-blocking copy to the CPU": non_blocking_copy,
    "streams and events": streams_and_events,
    "`torch.compile`": compiled,
    "default process group": process_group,
    "`fork_rng`": fork_rng,
    "`empty_cache()`": torch.accelerator.empty_cache,
}
