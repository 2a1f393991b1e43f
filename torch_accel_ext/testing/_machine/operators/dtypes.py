"""Where a card's dtypes differ from the CPU's. The names are c10's, as in torch's errors."""

from collections.abc import Sequence

import torch

from ...._properties import DeviceProperties
from ...._support.releases import RELEASE

_INTEGERS = "Byte", "Char", "Short", "Int", "Long"
_HALVES = "Half", "BFloat16"
_DOUBLES = "Double", "ComplexDouble"
_FP8 = "Float8_e4m3fn", "Float8_e5m2", "Float8_e4m3fnuz", "Float8_e5m2fnuz"
# The operators whose CUDA kernels take no integers, with the names that the errors give them.
_FLOATS_ONLY = {
    **dict.fromkeys(("mm", "addmm", "addbmm", "_addmm_activation"), "addmm_cuda"),
    **dict.fromkeys(("bmm", "baddbmm"), "baddbmm_cuda"),
    **dict.fromkeys(("dot", "vdot"), "dot"),
    "addmv": "addmv_impl_cuda",
    "_convolution": "slow_conv2d_cuda",
    "avg_pool2d": "avg_pool2d_out_cuda_frame",
    "avg_pool3d": "avg_pool3d_out_cuda",
    "max_pool2d_with_indices": "max_pool2d_with_indices_out_cuda_frame",
    "max_pool3d_with_indices": "max_pool3d_with_indices_out_frame",
    "upsample_bilinear2d": "upsample_bilinear2d_out_frame",
    "upsample_bicubic2d": "upsample_bicubic2d_out_frame",
}
# What a card's kernels take and the CPU's do not. It holds for each one's backward too.
_WIDENED = {
    **dict.fromkeys(("_fft_c2c", "_fft_c2r", "_fft_r2c"), (*_HALVES, "ComplexHalf")),
    **dict.fromkeys(("_upsample_bicubic2d_aa", "_upsample_bilinear2d_aa"), _HALVES),
    **dict.fromkeys(
        ("avg_pool3d", "multi_margin_loss", "_sample_dirichlet", "_standard_gamma"), _HALVES
    ),
    "histc": _INTEGERS,
}


def lacking(device_type: str, card: DeviceProperties) -> Sequence[str]:
    """Those that no operator may take or give on this card."""
    return _DOUBLES if device_type == "mps" or card.supports(torch.float64) is False else ()


def watched(device_type: str, op: str) -> Sequence[str]:
    """Those for which `check` is called when this operator gets them."""
    if op.startswith("_scaled_mm"):
        return _FP8
    return _INTEGERS if device_type == "cuda" and op.removesuffix("_") in _FLOATS_ONLY else ()


def widened(op: str, overload: str) -> Sequence[str]:
    """Not for the overloads, which write to an argument."""
    return () if overload else _WIDENED.get(op.removesuffix("_backward"), ())


def check(device_type: str, card: DeviceProperties, op: str, dtype: str) -> None:
    if dtype in _INTEGERS:
        kind = NotImplementedError if RELEASE >= (2, 8) else RuntimeError
        raise kind(f'"{_FLOATS_ONLY[op.removesuffix("_")]}" not implemented for {dtype!r}')
    if dtype in _DOUBLES and device_type == "mps":
        raise TypeError(
            "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support "
            "float64. Please use float32 instead."
        )
    if dtype in _DOUBLES:
        raise RuntimeError(f"Required aspect fp64 is not supported on the device ({card.name})")
    if card.supports(getattr(torch, dtype.lower())) is False:
        raise RuntimeError(
            "torch._scaled_mm is only supported on CUDA devices with compute capability >= 9.0 or "
            f"8.9, or ROCm MI300+. The {card.name} has no {dtype}"
        )
