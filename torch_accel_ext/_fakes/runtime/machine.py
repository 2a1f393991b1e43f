"""The state of one block's devices: in the extension if there is one, and else in Python."""

import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..._backends.fake import Cards
from ..._properties import DeviceProperties
from . import host, native, refusals

_VENDORS = {"cuda": "nvidia", "xpu": "intel", "mps": "apple"}
# torch's memory statistics: those with a gauge for each pool, those with one, and the counters.
_POOLED = """allocation segment active inactive_split allocated_bytes reserved_bytes active_bytes
    inactive_split_bytes requested_bytes"""
_UNPOOLED = "oversize_allocations oversize_segments"
_COUNTERS = "num_alloc_retries num_ooms num_device_alloc num_device_free num_sync_all_streams"
OUTLIVED = (
    "this tensor was on a fake device, and has outlived the fake_devices() block or simulate() "
    "call that made it. Move it to the CPU while its device exists"
)
_NO_LIMIT = 2**62


class Machine:
    """Without the extension, devices can be selected and seeded, and no memory is ever in use."""

    def __init__(self, device_type: str, cards: Cards) -> None:
        self.type, self.cards = device_type, cards
        vendors = (card.vendor for card in cards.installed if card.vendor)
        self.vendor = next(vendors, _VENDORS.get(device_type))
        self.runtime = (
            "HIP" if (device_type, self.vendor) == ("cuda", "amd") else device_type.upper()
        )
        self.waits: list[Callable[[], object]] = []  # For work that threads do in the background.
        self.fractions = [1.0] * len(cards.installed)
        self.sync_debug_mode = 0
        self.warned_lines: set[int] = set()  # That own a race.
        self._started_in: int | None = None
        self._first, self._threads = 0, threading.local()
        self._generators: dict[int, torch.Generator] = {}

    def touch(self) -> None:
        """Note that the driver would have started, which no later fork survives."""
        if not self._started_in:
            self.cards.settle()
            self._show_cards()
            self._started_in = os.getpid()

    def _show_cards(self) -> None:
        pass

    def is_in_bad_fork(self) -> bool:
        return self._started_in not in (None, os.getpid())

    def resume(self) -> None:
        """Called in a fork, and whenever this becomes the innermost machine."""

    def device(self, index: int | None = None) -> torch.device:
        """The device with this index, which is checked. None and -1 mean the current one."""
        index = self.get_device() if index in (None, -1) else index
        if index not in range(len(self.cards)):
            raise self.bad_index(index)
        return torch.device(self.type, index)

    def runtime_error(self, words: str, detail: str) -> Exception:
        """`words` are the vendor's runtime's."""
        kind: type[Exception] = getattr(torch, "AcceleratorError", RuntimeError)
        return kind(f"{self.runtime} error: {words}\n{detail}")

    def bad_index(self, index: object) -> Exception:
        count = len(self.cards)
        if self.type == "cuda":
            detail = f"There is no device {index}: the number of fake devices is {count}"
            return self.runtime_error("invalid device ordinal", detail)
        if self.type in ("xpu", "mps"):
            return RuntimeError(
                f"The device index is out of range. It must be in [0, {count}), but got {index}."
            )
        return ValueError(
            f"no simulated device {index}: the number of simulated devices is {count}"
        )

    def synchronize(self, index: int | None = None) -> None:
        self.device(index)
        for wait in self.waits:
            wait()

    def set_sync_debug_mode(self, mode: int) -> None:
        self.sync_debug_mode = mode

    def is_capturing(self) -> bool:
        return False

    def get_device(self) -> int:
        return int(getattr(self._threads, "index", self._first))

    def set_device(self, index: int) -> None:
        self._threads.index = self.device(index).index

    def select_everywhere(self, index: int) -> None:
        self._first, self._threads = index, threading.local()

    def get_stream(self, index: int) -> int:
        return 0

    def set_stream(self, index: int, stream_id: int) -> None:
        self.set_device(index)

    def default_generator(self, index: int) -> torch.Generator:
        fresh = torch._C.Generator().manual_seed(torch.initial_seed())
        return self._generators.setdefault(self.device(index).index, fresh)

    def capacity(self, index: int) -> int:
        total = self.cards[index].total_memory
        return _NO_LIMIT if total is None else max(int(total * self.fractions[index]), 0)

    def set_fraction(self, fraction: float, index: int) -> None:
        self.fractions[self.device(index).index] = fraction

    def statistics(self, index: int) -> dict[str, Any]:
        """As torch's caching allocators give them."""
        self.device(index)
        gauge = dict.fromkeys(("current", "peak", "allocated", "freed"), 0)
        pools = dict.fromkeys(("all", "small_pool", "large_pool"), gauge)
        zeros = {_POOLED: pools, _UNPOOLED: gauge, _COUNTERS: 0, "max_split_size": -1}
        return {name: zero for names, zero in zeros.items() for name in names.split()}

    def card(self, index: int | None = None) -> DeviceProperties:
        return self.cards[self.device(index).index]

    def in_use(self, measure: str, index: int) -> int:
        return int(self.statistics(index)[measure]["all"]["current"])

    def memory_info(self, index: int) -> tuple[int, int]:
        card = self.card(index)
        if card.total_memory is None:
            raise refusals.unknown_property(card.name, "total_memory")
        return card.total_memory - self.in_use("reserved_bytes", index), card.total_memory

    def pin(self, address: int, size: int = 0) -> None:
        """A size of 0 undoes it."""

    def empty_cache(self) -> None:
        pass

    def reset_peaks(self, index: int) -> None:
        self.device(index)

    def reset_totals(self, index: int) -> None:
        self.device(index)


class NativeMachine(Machine):
    """Making one puts it on the extension's stack. `lacking` gives the dtypes that a card lacks."""

    def __init__(
        self,
        device_type: str,
        cards: Cards,
        lacking: Callable[[str, DeviceProperties], Iterable[torch.dtype]],
    ) -> None:
        super().__init__(device_type, cards)
        self._type, self._lacking = torch.device(device_type), lacking
        native.enter(
            self._type,
            slots=len(cards.installed),
            host_room=host.room(),
            seed=torch.initial_seed(),  # So that a seed from before the block counts.
            farewell=OUTLIVED,
        )
        self._show_cards()

    def _show_cards(self) -> None:
        specs = [
            native.CardSpec(capacity=self.capacity(index), lacking=self._lacking(self.type, card))
            for index, card in enumerate(self.cards)
        ]
        native.show_cards(self._type, specs)

    def resume(self) -> None:
        if self.is_in_bad_fork():
            native.break_runtime(self._type)

    def synchronize(self, index: int | None = None) -> None:
        super().synchronize(index)
        native.wait_for(self.device(index), None, native.Wait.SILENTLY, "synchronize")

    def catch_up(self) -> None:
        """As if so much time had passed that all work has ended."""
        for index in range(len(self.cards)):
            native.wait_for(self.device(index), None, native.Wait.PERHAPS, "")

    def set_sync_debug_mode(self, mode: int) -> None:
        super().set_sync_debug_mode(mode)
        native.announce_waits(self._type, mode != 0)

    def is_capturing(self) -> bool:
        return native.capture_on(native.current_stream(self._type)) is not None

    def get_device(self) -> int:
        return native.get_device(self._type)

    def set_device(self, index: int) -> None:
        native.set_device(self.device(index))

    def select_everywhere(self, index: int) -> None:
        native.select_everywhere(self.device(index))

    def get_stream(self, index: int) -> int:
        return native.current_stream(self.device(index)).stream_id

    def set_stream(self, index: int, stream_id: int) -> None:
        self.set_device(index)
        native.set_stream(self.device(index), stream_id)

    def default_generator(self, index: int) -> torch.Generator:
        return native.default_generator(self.device(index))

    def set_fraction(self, fraction: float, index: int) -> None:
        super().set_fraction(fraction, index)
        native.limit_memory(self.device(index), self.capacity(index))

    def statistics(self, index: int) -> dict[str, Any]:
        return super().statistics(index) | native.statistics(self.device(index))

    def pin(self, address: int, size: int = 0) -> None:
        native.pin(address, size)

    def empty_cache(self) -> None:
        native.empty_cache(self._type)

    def reset_peaks(self, index: int) -> None:
        native.reset_peaks(self.device(index))

    def reset_totals(self, index: int) -> None:
        native.reset_totals(self.device(index))


# The machines that hold tensors. The last of a type has that type's.
holders: list[NativeMachine] = []


def holder_of(device: Any) -> NativeMachine | None:
    device_type = None if device is None else torch.device(device).type
    return next((machine for machine in reversed(holders) if machine.type == device_type), None)


def machine_of(device: Any) -> NativeMachine:
    """For a device that is known to be a fake."""
    machine = holder_of(device)
    assert machine is not None
    return machine
