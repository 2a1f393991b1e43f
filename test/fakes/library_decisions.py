"""Prints what unchanged libraries decide on each card. Arguments: "fake" or "driver", and the keys.

Each card gets a process, which imports the libraries only once the card is there.
"""

import contextlib
import json
import os
import sys

import torch
import torch._inductor.utils

import simulated_cuda
from helpers import in_fork
from torch_accel_ext.testing import card, fake_devices


def decisions():
    import accelerate
    from accelerate import utils
    from liger_kernel import utils as liger
    from torchtitan.tools import utils as titan

    kind = titan.device_type
    found = {
        "accelerate: device": accelerate.PartialState(cpu=True).default_device.type,
        "accelerate: ROCm": utils.is_rocm_available(),
        "accelerate: bf16": utils.is_bf16_available(),
        "torchtitan: device": kind,
        "torchtitan: attention": titan.get_cuda_flash_attention_impl(),
        "torchtitan: FP8": titan.has_cuda_capability(8, 9) or titan.has_rocm_capability(9, 4),
        "Liger: device": liger.infer_device(),
        "Liger: architecture": liger.infer_device_arch(),
    }
    if kind != "mps":
        found["torchtitan: TFLOPS"] = (
            titan.get_peak_flops(titan.device_module.get_device_name()) / 1e12
        )
        found["Liger: GiB"] = liger.get_total_gpu_memory()
        found["Inductor: big"] = torch._inductor.utils.is_big_gpu(0)
    if kind == "cuda":
        found["accelerate: FP8"] = utils.check_cuda_fp8_capability()
    return found


def on(how, key):
    if how == "driver":
        simulated_cuda.plug_in(simulated_cuda.as_gpu(card(key)))
    os.environ["PATH"] = "/nonexistent"  # nvidia-smi and lspci would describe the real machine.
    with fake_devices([card(key)], patch_torch=True) if how == "fake" else contextlib.nullcontext():
        return decisions()


if __name__ == "__main__":
    how, *keys = sys.argv[1:]
    found = {key: in_fork(lambda key=key: on(how, key)) for key in keys}
    print(json.dumps(found, default=repr))
