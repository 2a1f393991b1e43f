"""Real cards as torch reports them.

docs/cards.md has each card's source, and the comments here note the values from elsewhere. What
has no source is left out. XLA's descriptions are files that its authors may have edited.
"""

import copy
import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch

from ..._backends.xpu import reported_dtypes
from ..._properties import DeviceProperties

_K, _M = 2**10, 2**20

# Capability: threads and shared memory per multiprocessor, and shared memory per block (opt-in).
# These, the warp size and the registers are from NVIDIA's table by compute capability:
# https://github.com/NVIDIA/cccl/blob/004ad1986064aaa82892ed00d0dbda88b90fa6e6/libcudacxx/include/cuda/__device/arch_traits.h
_NVIDIA_LIMITS = {
    (7, 0): (2048, 96 * _K, 96 * _K),
    (7, 5): (1024, 64 * _K, 64 * _K),
    (8, 0): (2048, 164 * _K, 163 * _K),
    (8, 6): (1536, 100 * _K, 99 * _K),
    (8, 9): (1536, 100 * _K, 99 * _K),
    (9, 0): (2048, 228 * _K, 227 * _K),
    (10, 0): (2048, 228 * _K, 227 * _K),
    (10, 3): (2048, 228 * _K, 227 * _K),
    (12, 0): (1536, 100 * _K, 99 * _K),
    (12, 1): (1536, 100 * _K, 99 * _K),
}
# Architecture: capability, gcnArchName's suffix, warp size, shared memory per block, registers.
# The Instincts' limits for a block are from XLA's descriptions of the MI250, MI300X and MI350X:
# https://github.com/openxla/xla/blob/09e10b8fc26ad401a7ee0965895dc15c2b65e3d7/xla/backends/gpu/target_config/specs/mi300.txtpb
# https://github.com/openxla/xla/blob/99dd2a9ecbf82ca3b111f884cde7c03faf97bb8c/xla/backends/gpu/target_config/specs/mi350.txtpb
# Threads and registers of gfx90a and gfx950 are from kernels that Inductor generated, of which some
# give gfx90a 131072 registers. gfx1032's capability and threads are from hipInfo on an RX 6700 XT,
# and its other limits from rocminfo on an RX 6600M. The Radeons' opt-in limit is as in HIP's
# source, though some releases give 0. Shared memory per multiprocessor is left out: on an MI300X,
# HIP 6.4 gives the sum over all.
_AMD_LIMITS = {
    "gfx90a": ((9, 0), ":sramecc+:xnack-", 64, 64 * _K, 65536),
    "gfx942": ((9, 4), ":sramecc+:xnack-", 64, 64 * _K, 65536),
    "gfx950": ((9, 5), ":sramecc+:xnack-", 64, 160 * _K, 131072),
    "gfx1032": ((10, 3), "", 32, 64 * _K, None),
    "gfx1100": ((11, 0), "", 32, 64 * _K, None),
}
# What Intel's Max 1550 and Arc B580 have in common.
_INTEL_WITH_FP64 = {
    "max_num_sub_groups": 64,
    "sub_group_sizes": [16, 32],
    "has_fp64": True,
    "has_bfloat16_conversions": True,
    "has_subgroup_2d_block_io": True,
    "has_subgroup_matrix_multiply_accumulate": True,
    "has_subgroup_matrix_multiply_accumulate_tensor_float32": False,
}
# Name, memory, compute units and L2 cache.
_Basics = tuple[str, int, int, int]
# A card, and the attributes of torch's properties that it has no field for.
_Entry = tuple[DeviceProperties, dict[str, object]]


def _gpu(device: str, vendor: str, basics: _Basics, **more: Any) -> DeviceProperties:
    name, memory, units, cache = basics
    more.update(total_memory=memory, compute_units=units, l2_cache_size=cache)
    more.setdefault("is_integrated", False)  # Also where the source does not print it.
    return DeviceProperties(torch.device(device), name, vendor=vendor, **more)


def _nvidia(basics: _Basics, major: int, minor: int, **more: bool) -> _Entry:
    threads, shared, per_block = _NVIDIA_LIMITS[major, minor]
    kind = {"architecture": f"sm_{major}{minor}", "capability": (major, minor), "warp_size": 32}
    return _gpu("cuda", "nvidia", basics, shared_memory_per_block=per_block, **kind, **more), {
        "max_threads_per_block": 1024,
        "max_threads_per_multi_processor": threads,
        "regs_per_multiprocessor": 65536,
        "shared_memory_per_block": 48 * _K,  # Without opting in.
        "shared_memory_per_multiprocessor": shared,
        "xcc_count": None,  # torch's own answer on CUDA, and not an unknown.
    }


def _amd(basics: _Basics, architecture: str) -> _Entry:
    capability, suffix, warp_size, per_block, registers = _AMD_LIMITS[architecture]
    kind = {"architecture": architecture, "capability": capability, "warp_size": warp_size}
    return _gpu("cuda", "amd", basics, shared_memory_per_block=per_block, **kind), {
        "gcnArchName": architecture + suffix,
        "max_threads_per_block": 1024,
        "max_threads_per_multi_processor": 2048,
        "shared_memory_per_block_optin": per_block,
        **({"regs_per_multiprocessor": registers} if registers else {}),
    }


def _intel(basics: _Basics, units: int, per_block: int, **more: object) -> _Entry:
    """What is not an argument is the same in the captures of all cards."""
    fields = {
        **more,
        "platform_name": "Intel(R) oneAPI Unified Runtime over Level-Zero",
        "vendor": "Intel(R) Corporation",
        "type": "gpu",
        "max_compute_units": units,
        "gpu_eu_count": units,
        "max_work_group_size": 1024,
        "has_fp16": True,
        "has_atomic64": True,
    }
    dtypes = reported_dtypes(fields)
    gpu = _gpu("xpu", "intel", basics, shared_memory_per_block=per_block, reported_dtypes=dtypes)
    return gpu, fields


def _apple(name: str, cores: int) -> _Entry:
    return DeviceProperties(torch.device("mps"), name, vendor="apple", compute_units=cores), {}


# A Radeon's units are pairs of compute units. There is also a B300 with 158 units, a Max 1550 with
# 56 and an M3 Max with 30, and torch under WSL counts 64 on an A770. Intel's `driver_version` is
# the captured machine's. The Max 1550's, and its memory's clock and width, are from
# https://github.com/intel/torch-xpu-ops/issues/3888
_ENTRIES = {
    "T4": _nvidia(("Tesla T4", 15_843_721_216, 40, 4 * _M), 7, 5),
    "V100": _nvidia(("Tesla V100-SXM2-16GB", 16_935_682_048, 80, 6 * _M), 7, 0),
    "A10G": _nvidia(("NVIDIA A10G", 22587 * _M, 80, 6 * _M), 8, 6),
    "A100-40GB": _nvidia(("NVIDIA A100-SXM4-40GB", 42_298_834_944, 108, 40 * _M), 8, 0),
    "A100-80GB": _nvidia(("NVIDIA A100-SXM4-80GB", 85_100_068_864, 108, 40 * _M), 8, 0),
    "L4": _nvidia(("NVIDIA L4", 23_612_293_120, 58, 48 * _M), 8, 9),
    "L40S": _nvidia(("NVIDIA L40S", 47_576_711_168, 142, 96 * _M), 8, 9),
    "RTX3090": _nvidia(("NVIDIA GeForce RTX 3090", 25_447_170_048, 82, 6 * _M), 8, 6),
    "RTX4090": _nvidia(("NVIDIA GeForce RTX 4090", 25_250_627_584, 128, 72 * _M), 8, 9),
    "RTX5090": _nvidia(("NVIDIA GeForce RTX 5090", 33_680_457_728, 170, 96 * _M), 12, 0),
    "H100": _nvidia(("NVIDIA H100 80GB HBM3", 85_176_483_840, 132, 50 * _M), 9, 0),
    "H100-PCIe": _nvidia(("NVIDIA H100 PCIe", 84_942_979_072, 114, 50 * _M), 9, 0),
    "H200": _nvidia(("NVIDIA H200", 150_149_398_528, 132, 60 * _M), 9, 0),
    "B200": _nvidia(("NVIDIA B200", 191_502_876_672, 148, 132_644_864), 10, 0),
    "B300": _nvidia(("NVIDIA B300 SXM6 AC", 287_431_131_136, 148, 132_644_864), 10, 3),
    "GB10": _nvidia(("NVIDIA GB10", 122570 * _M, 48, 24 * _M), 12, 1, is_integrated=True),
    "MI250X": _amd(("AMD Instinct MI250X", 65520 * _M, 110, 8 * _M), "gfx90a"),
    "MI300X": _amd(("AMD Instinct MI300X", 196592 * _M, 304, 4 * _M), "gfx942"),
    "MI355X": _amd(("AMD Instinct MI355X", 309_220_868_096, 256, 4 * _M), "gfx950"),
    "RX6600": _amd(("AMD Radeon RX 6600", 8_573_157_376, 14, 2 * _M), "gfx1032"),
    "RX7900XTX": _amd(("Radeon RX 7900 XTX", 24560 * _M, 48, 6 * _M), "gfx1100"),
    "Max1550": _intel(
        ("Intel(R) Data Center GPU Max 1550", 68_702_699_520, 64, 192 * _M),
        units=512,
        per_block=128 * _K,
        device_id=0x0BD5,
        architecture=13136561920,
        version="12.60.7",
        driver_version="1.6.33578+51",
        memory_clock_rate=3200,
        memory_bus_width=64,
        **_INTEL_WITH_FP64,
    ),
    "ArcA770": _intel(
        ("Intel(R) Arc(TM) A770 Graphics", 16_225_243_136, 32, 16 * _M),
        units=512,
        per_block=64 * _K,
        device_id=0x56A0,
        version="12.55.8",
        driver_version="1.6.32567+18",
        memory_bus_width=64,
        max_num_sub_groups=128,
        sub_group_sizes=[8, 16, 32],
        has_fp64=False,
    ),
    "ArcB580": _intel(
        ("Intel(R) Arc(TM) B580 Graphics", 12_168_933_376, 20, 18 * _M),
        units=160,
        per_block=128 * _K,
        device_id=0xE20B,
        architecture=21479031808,
        version="20.1.0",
        driver_version="1.6.33578+13",
        **_INTEL_WITH_FP64,
    ),
    "M3Max": _apple("Apple M3 Max", 40),
}
# What torch.cuda gives for one card and not for its whole architecture. None is unknown.
# Clocks are in kHz. Those of the T4, V100, A100-80GB, H100-PCIe and RTX4090 are from deviceQuery,
# nvaccelinfo or the runtime, in course material and users' notes. `xcc_count` is the number of L2
# caches in XLA's descriptions, and for the RX7900XTX from a test of a trace decoder.
_OWN_NAMES = "clock_rate", "memory_clock_rate", "memory_bus_width", "xcc_count"
_OWN: dict[str, tuple[int | None, ...]] = {
    "T4": (1_590_000, 5_001_000, 256),
    "V100": (1_530_000, 877_000, 4096),
    "A100-40GB": (1_410_000, 1_215_000, 5120),
    "A100-80GB": (1_410_000, 1_593_000, 5120),
    "L4": (2_040_000, 6_251_000, 192),
    "L40S": (2_520_000, 9_001_000, 384),
    "RTX3090": (1_725_000, 9_751_000, 384),
    "RTX4090": (2_520_000, None, 384),
    "RTX5090": (2_550_000, 14_001_000, 512),
    "H100": (1_980_000, 2_619_000, 5120),
    "H100-PCIe": (1_755_000, 1_593_000, 5120),
    "H200": (1_980_000, 3_201_000, 6016),
    "GB10": (2_418_000, 8_533_000, 256),
    "MI250X": (1_700_000, None, None, 1),
    "MI300X": (2_100_000, 1_300_000, 8192, 8),
    "MI355X": (2_400_000, 2_000_000, 8192, 8),
    "RX6600": (2_750_000, 875_000, 128),
    "RX7900XTX": (2_526_000, 1_250_000, None, 1),
}

CARDS: Mapping[str, DeviceProperties] = MappingProxyType(
    {key: found for key, (found, _) in _ENTRIES.items()}
)


def torch_fields(device: DeviceProperties) -> dict[str, object]:
    """More attributes of torch's properties, if the catalogue has a card of this architecture.

    What differs between the cards of an architecture also needs the card's name.
    """

    def kind(gpu: DeviceProperties) -> object:
        return gpu.vendor, gpu.capability, gpu.architecture or gpu.name

    fields: dict[str, object] = {}
    for key, (found, shared) in _ENTRIES.items():
        if kind(found) == kind(device):
            fields |= copy.deepcopy(shared)
            if found.name == device.name and found.device.type == "cuda":
                own = zip(_OWN_NAMES, _OWN.get(key, ()), strict=False)
                fields |= {name: value for name, value in own if value is not None}
                return {**fields, "is_multi_gpu_board": 0}  # Only two sources print it.
    return fields


def card(key: str) -> DeviceProperties:
    """What this package reports on a real card, by its key in `CARDS` or its full name.

    Letter case, spaces and hyphens do not count.

    Raises:
        TypeError: The key is not a str.
        ValueError: No card has that key.
    """
    if not isinstance(key, str):
        raise TypeError(f"key must be a str, not {type(key).__name__}")
    for known, found in CARDS.items():
        if _bare(key) in (_bare(known), _bare(found.name)):
            return found
    raise ValueError(f"unknown card {key!r}: the keys are {', '.join(CARDS)}")


def _bare(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()
