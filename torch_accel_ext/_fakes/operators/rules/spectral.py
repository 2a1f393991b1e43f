"""cuFFT."""

from typing import Any

import torch

from ...._support.releases import RELEASE
from ..layouts import laid_out
from ..table import Call, Scope, require, rule

_TRANSFORMS = "_fft_c2c _fft_r2c _fft_c2r"


@rule(_TRANSFORMS, Scope.NVIDIA, dtypes=(torch.float16, torch.complex32))
def _powers_of_two(call: Call) -> Any:
    data = call["self"]
    sizes = [data.size(dim) for dim in call["dim"]]
    sizes[-1:] = [call["last_dim_size"]] if "last_dim_size" in call.arguments else sizes[-1:]
    if data.dtype in (torch.float16, torch.complex32) and any(size & size - 1 for size in sizes):
        raise RuntimeError(
            "cuFFT only supports dimensions whose sizes are powers of two when computing in half "
            f"precision, but got a signal size of{sizes}"
        )
    return call.run()


@rule("_fft_r2c.default", Scope.ANY, dtypes=(torch.bfloat16,))
def _bfloat16_in_float32(call: Call) -> Any:
    if call["self"].dtype != torch.bfloat16:
        return call.run()
    if call.device.type == "cuda":  # AMD's cards have the same check, in CuFFTPlanCache.h.
        require(RELEASE > (2, 11), "cuFFT doesn't support tensor of type: BFloat16")
    return call.run(self=call["self"].float())


@rule("_fft_c2r.default", Scope.CUDA)
def _transformed_dimensions_last(call: Call) -> Any:
    """It works on a contiguous copy, unless the transform is too large for one plan."""
    result, dims = call.run(), call["dim"]
    if len(dims) > 3 or dims[:2] == [0, 1]:
        return result
    return laid_out(result, [*(dim for dim in range(result.dim()) if dim not in dims), *dims])
