"""What a card refuses, in torch's words, and what only a real one can do."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ... import _native
from ..._backends.fake import Cards
from .._cards.catalogue import CARDS
from .operators import dtypes


class NeedsRealDeviceError(RuntimeError):
    """The program asks for something that no fake device can do, such as a CUDA graph."""

    __module__ = __name__.rsplit(".", 2)[0]


OUTLIVED = (
    "this tensor was on a fake device, and has outlived the fake_devices() block or simulate() "
    "call that made it. Move it to the CPU while its device exists"
)
_BASICS = "major", "minor", "multi_processor_count"  # Every card of the catalogue has them.
_KINDS = {"SparseCPU": "sparse", "SparseCsrCPU": "sparse", "QuantizedCPU": "quantized"}


def needs_real_device(thing: str) -> NeedsRealDeviceError:
    return NeedsRealDeviceError(f"a fake device cannot provide {thing}: that needs a real one")


def refuser(thing: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **options: object) -> NoReturn:
        raise needs_real_device(thing)

    return refuse


def needs_extension(*arguments: object, **options: object) -> NoReturn:
    how = "Unset TORCH_ACCEL_EXT_NATIVE, and run" if _native.MODE == "off" else "Run"
    raise RuntimeError(
        "a fake device needs the compiled extension for tensors, streams, events and generators. "
        f"{how} `torch-accel-ext build`"
    )


def unknown(name: str, field: str) -> str:
    keys = [key for key in CARDS if key.lower() == name.strip().lower()]
    keys += [key for key, card in CARDS.items() if card.name == name and field in _BASICS]
    advice = f'. A name alone has no properties: use card("{keys[0]}")' if keys else ""
    return f"the fake device {name!r} does not know its {field!r}{advice}"


def _runtime(device_type: str, cards: Cards) -> str:
    is_amds = device_type == "cuda" and any(card.vendor == "amd" for card in cards.installed)
    return "HIP" if is_amds else device_type.upper()


def bad_index(device_type: str, cards: Cards, index: object) -> Exception:
    count = len(cards)
    if device_type == "cuda":
        kind: type[Exception] = getattr(torch, "AcceleratorError", RuntimeError)
        return kind(
            f"{_runtime(device_type, cards)} error: invalid device ordinal\n"
            f"There is no device {index}: the number of fake devices is {count}"
        )
    if device_type in ("xpu", "mps"):
        return RuntimeError(
            f"The device index is out of range. It must be in [0, {count}), but got {index}."
        )
    return ValueError(f"no simulated device {index}: the number of simulated devices is {count}")


def _size(count: int) -> str:
    if count >= 2**60:
        return "more than 1EB memory"
    unit, name = (2**30, "GiB") if count >= 2**30 else (2**20, "MiB")
    return f"{count / unit:.2f} {name}"


def report(machine: Any, matter: str, device: torch.device, op: str, detail: str) -> None:
    """Raises the error for what the extension has met. `machine` is None if the type has none."""
    if machine is None:
        raise RuntimeError(f"there is no {device.type!r} device now: {OUTLIVED}")
    runtime = _runtime(machine.type, machine.cards)
    match matter:
        case "dtype":
            dtypes.check(device.type, machine.cards[device.index], op.partition("::")[2], detail)
        case "bad index":
            raise bad_index(machine.type, machine.cards, device.index)
        case "card memory":
            used = machine.in_use("allocated_bytes", device.index)
            capacity = machine.capacity(device.index)
            raise torch.OutOfMemoryError(
                f"{runtime.replace('MPS', 'MPS backend')} out of memory. Tried to allocate "
                f"{_size(int(detail))}. GPU {device.index} has a total capacity of "
                f"{_size(capacity)} of which {_size(max(capacity - used, 0))} is free."
            )
        case "host memory":
            raise NeedsRealDeviceError(
                f"the fake {device} has room for another {_size(int(detail))}, but this host, "
                "whose memory it uses, has not. To test running out of memory, a smaller card "
                'would do: dataclasses.replace(card("H100"), total_memory=2**30)'
            )
        case "forked":
            raise RuntimeError(
                f"{runtime} error: initialization error\nCannot re-initialize "
                f"{device.type.upper()} in forked subprocess: use the 'spawn' start method"
            )
        case "other machine":
            raise RuntimeError(f"this tensor is on the {device} of an outer fake_devices() block")
        case "real tensor" | "real generator":
            raise RuntimeError(
                f"a {matter} on {device} cannot be used inside fake_devices(patch_torch=True), "
                "whose devices are fake. Move it to the CPU before the block"
            )
        case "cpu only":
            raise NotImplementedError(
                f"Could not run {op!r} with arguments from the {device.type.upper()!r} backend."
            )
        case "no kernel" if detail in _KINDS:
            raise needs_real_device(f"{_KINDS[detail]} tensors ({op})")
        case "no kernel":
            raise needs_real_device(f"{op}, which has only a compiled GPU kernel")
