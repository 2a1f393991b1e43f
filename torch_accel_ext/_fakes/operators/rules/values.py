"""Dtypes and values that one side takes and the other does not."""

import re
from collections.abc import Collection
from typing import Any

import torch

from ...._properties import DeviceProperties
from ...runtime import refusals
from ...runtime.machine import Machine
from ..table import Call, Scope, explains, rule

_DOUBLES = torch.float64, torch.complex128


def lacking(device_type: str, card: DeviceProperties) -> Collection[torch.dtype]:
    """The dtypes that no operator may take or give on this card."""
    return _DOUBLES if device_type == "mps" or card.supports(torch.float64) is False else ()


def lack_of_doubles(device_type: str, card: DeviceProperties) -> Exception:
    if device_type == "mps":
        return TypeError(
            "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support "
            "float64. Please use float32 instead."
        )
    return RuntimeError(f"Required aspect fp64 is not supported on the device ({card.name})")


@explains("*", Scope.ANY)
def _what_only_a_card_knows(machine: Machine, op: str, words: str) -> Exception | None:
    if words == "ZeroDivisionError":
        return refusals.needs_real_device("integer division by zero", "A card raises no error")
    if "not implemented on the CPU" in words:
        return refusals.needs_real_device(f"a mode of {op}", words)
    # Many a library has these for the card alone, and nothing says which.
    if not op.startswith("aten::") and re.search("not implemented for '(Half|BFloat16)'", words):
        return refusals.needs_real_device(f"{op} in half precision", f"On the CPU, {words}")
    return None


@rule("nansum.default", Scope.ANY, dtypes=(torch.complex32, torch.complex64, torch.complex128))
def _of_complex_numbers(call: Call) -> Any:
    if not (data := call["self"]).is_complex():
        return call.run()
    return data.masked_fill(data.isnan(), 0).sum(call["dim"], call["keepdim"], dtype=call["dtype"])
